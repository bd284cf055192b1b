"""The native matrix products, through the symbols that compiled updates call."""

import ctypes
import itertools
from functools import partial

import pytest
import torch

from fastrl import _core
from fastrl.training.threads import torch_threads

pytestmark = pytest.mark.usefixtures("each_variant", "one_thread")

ACTIVATIONS = [lambda x: x, torch.tanh, torch.relu, torch.nn.functional.elu]
GUARD = 70
# Around the widths of vectors and panels, a tile's and a band's height, and a panel's depth.
SMALL = itertools.product([1, 2, 5, 7, 13, 33], [1, 3, 17], [1, 2, 4, 7, 8, 9, 16, 31, 32, 65])
SHAPES = [*SMALL, (97, 257, 150), (200, 4, 64), (203, 300, 1), (3, 515, 301), (600, 70, 3)]
SHAPES += [(9, 1031, 2), (141, 259, 128), (128, 70, 128)]
PRECISIONS = pytest.mark.parametrize("bf16", [False, True])


def integers(*values):
    return (ctypes.c_int64 * len(values))(*values)


def address(tensor):
    return None if tensor is None else ctypes.c_void_p(tensor.data_ptr())


def multiply(left, right, *, bias=None, activated=None, activation=0, bf16=False, parts=1):
    rows, columns = len(left), right.shape[1]
    padded = torch.full((rows * columns + 2 * GUARD,), 7.0)
    out = padded[GUARD:-GUARD].view(rows, columns).fill_(torch.nan)
    for part in range(parts):
        ctypes.CDLL(_core.__file__).fastrl_product(
            integers(*left.shape, columns),
            *(address(left), integers(*left.stride()), address(right), integers(*right.stride())),
            *(address(bias), address(activated), activation, bf16, address(out), part, parts),
        )
    assert (padded[:GUARD] == 7).all()
    assert (padded[-GUARD:] == 7).all()
    return out


def rounded(tensor, bf16=True):
    return (tensor.bfloat16() if bf16 else tensor).double()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach().float(), rtol=1e-5, atol=2e-5)


@pytest.fixture
def one_thread():
    with torch_threads(1):
        yield


@pytest.fixture
def normal():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
def test_a_layer_and_its_gradients_agree_with_torch(activation, normal):
    activate = ACTIVATIONS[activation]
    for rows, inputs, outputs in SHAPES:
        before = normal(rows, inputs).double().requires_grad_()
        weight = (normal(outputs, inputs) / inputs**0.5).double().requires_grad_()
        bias, gradient = normal(outputs), normal(rows, outputs) / max(rows, outputs) ** 0.5
        features = activate(before)
        after = features @ weight.T + bias
        to_before, to_weight = torch.autograd.grad(after, [before, weight], gradient.double())

        x, w = features.detach().float(), weight.detach().float()
        assert_close(multiply(x, w.T, bias=bias, activation=activation), activate(after))
        assert_close(multiply(gradient, w, activated=x, activation=activation), to_before)
        assert_close(multiply(gradient.T, x), to_weight)


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
def test_bf16_rounds_the_two_matrices_and_nothing_else(activation, normal):
    activate = ACTIVATIONS[activation]
    for rows, inputs, outputs in SHAPES:
        before = normal(rows, inputs).double().requires_grad_()
        features = activate(before)
        x, w = features.detach().float(), normal(outputs, inputs) / inputs**0.5
        bias, gradient = normal(outputs), normal(rows, outputs) / max(rows, outputs) ** 0.5
        (to_before,) = torch.autograd.grad(features, before, rounded(gradient) @ rounded(w))

        after = multiply(x, w.T, bias=bias, activation=activation, bf16=True)
        assert_close(after, activate(rounded(x) @ rounded(w).T + bias))
        assert_close(
            multiply(gradient, w, activated=x, activation=activation, bf16=True), to_before
        )
        assert_close(multiply(gradient.T, x, bf16=True), rounded(gradient).T @ rounded(x))


@PRECISIONS
def test_any_strides(bf16, normal):
    def layouts(rows, columns):
        yield normal(rows, columns)
        yield normal(columns, rows).T
        yield normal(rows + 1, 2 * columns + 3)[1:, 3::2]
        yield normal(1, columns).expand(rows, columns)
        yield normal(rows, 1).expand(rows, columns)

    for rows, depth, columns in (19, 21, 35), (40, 9, 2), (1, 33, 64):
        for left, right in itertools.product(layouts(rows, depth), layouts(depth, columns)):
            assert_close(
                multiply(left, right, bf16=bf16), rounded(left, bf16) @ rounded(right, bf16)
            )


@PRECISIONS
@pytest.mark.parametrize("share", [0.5, 1])
def test_rows_and_columns_of_zeros(share, bf16, normal):
    for rows, depth, columns in (141, 259, 128), (37, 70, 65), (5, 64, 64):
        left, right = normal(rows, depth), normal(depth, columns) / depth**0.5
        left[normal(rows).sigmoid() <= share] = left[:, normal(depth).sigmoid() <= share] = 0
        left[-1, 1] = left[1, -1] = 2  # The last place that a search for them looks.
        bias = normal(columns)
        expected = (rounded(left, bf16) @ rounded(right, bf16) + bias).relu()
        for layout in left, left.T.contiguous().T:
            assert_close(multiply(layout, right, bias=bias, activation=2, bf16=bf16), expected)


@PRECISIONS
def test_sharing_the_work_changes_no_bit(bf16, normal):
    for rows, depth, columns in SHAPES[::7] + SHAPES[-8:]:
        left, right, bias = normal(rows, depth), normal(columns, depth).T, normal(columns)
        layer = partial(multiply, left, right, bias=bias, activation=1, bf16=bf16)
        for parts in 2, 3, 16:
            assert torch.equal(layer(parts=parts), layer())


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
@pytest.mark.parametrize("columns", [1, 21, 64])
@PRECISIONS
def test_a_nan_reaches_its_own_row_only(activation, columns, bf16, normal):
    left = normal(9, 19)
    left[4, 2] = torch.nan
    out = multiply(left, normal(columns, 19).T, activation=activation, bf16=bf16)
    assert torch.equal(out.isnan(), (torch.arange(9) == 4)[:, None].expand_as(out))


@PRECISIONS
@pytest.mark.parametrize(
    ("shape", "filters", "window", "stride"),
    [
        ((3, 4, 44, 41), 32, 8, 4),
        ((7, 32, 20, 19), 64, 4, 2),
        ((5, 3, 9, 12), 7, 3, 1),
        ((1, 96, 1, 1), 1, 1, 1),  # The bias's row is alone in its band.
        ((2, 5, 7, 7), 291, 2, 3),
    ],
)
def test_a_convolutions_gradients_agree_with_torch(shape, filters, window, stride, bf16, normal):
    batch, channels, height, width = shape
    dtype = torch.bfloat16 if bf16 else torch.float32
    layer = torch.nn.Conv2d(channels, filters, window, stride, dtype=torch.float64)
    images = normal(*shape).to(dtype)
    result = layer(images.double())
    gradient = (normal(*result.shape) / result[:, 0].numel() ** 0.5).to(dtype)
    to_weight, to_bias = torch.autograd.grad(result, [layer.weight, layer.bias], gradient.double())
    expected = torch.cat([to_weight.permute(2, 3, 1, 0).flatten(0, 2), to_bias[None]])

    sizes = integers(batch, height, width, channels, filters, window, stride)
    images, gradient = (each.permute(0, 2, 3, 1).contiguous() for each in (images, gradient))
    for parts in 1, 3:
        out = torch.full((parts + 1, *expected.shape), torch.nan)
        for part in range(parts):
            ctypes.CDLL(_core.__file__).fastrl_filter_gradient(
                sizes, address(images), address(gradient), bf16, address(out), part, parts
            )
        assert_close(out[:-1].sum(0), expected)
        assert out[-1].isnan().all()
