import pytest

from fastrl import _core


@pytest.fixture(params=_core.simd_variants())
def each_variant(request):
    """Repeats a test on every build of the kernels that this CPU can run."""
    before = _core.simd_variant()
    _core.use_simd_variant(request.param)
    yield
    _core.use_simd_variant(before)


@pytest.fixture(
    params=[
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("longlong", "float16", "float32", "float64"),
    ]
)
def numeric_dtype(request):
    return request.param
