import pytest


@pytest.fixture(
    params=[
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("longlong", "float16", "float32", "float64"),
    ]
)
def numeric_dtype(request):
    return request.param
