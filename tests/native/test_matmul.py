"""The native matrix product and convolutions, beside torch in float64."""

import itertools
from functools import partial

import pytest
import torch

from fastrl import _core
from fastrl.engine.capture import capture
from fastrl.engine.native.lowering import lower
from fastrl.engine.native.plan import Plan
from fastrl.engine.native.simplify import simplify
from fastrl.torch_state import torch_threads

pytestmark = pytest.mark.usefixtures("each_variant", "one_thread")

ACTIVATIONS = [lambda x: x, torch.tanh, torch.relu, torch.nn.functional.elu]
GUARD = 70
# Around the widths of vectors and panels, a tile's and a band's height, and a panel's depth.
SMALL = itertools.product([1, 2, 5, 7, 13, 33], [1, 3, 17], [1, 2, 4, 7, 8, 9, 16, 31, 32, 65])
SHAPES = [*SMALL, (97, 257, 150), (200, 4, 64), (203, 300, 1), (3, 515, 301), (600, 70, 3)]
SHAPES += [(64, 130, 17), (9, 1031, 2), (141, 259, 128), (128, 70, 128)]
PRECISIONS = pytest.mark.parametrize("bf16", [False, True])


def multiply(
    left, right, *, bias=None, activated=None, activation=0, bf16=False, parts=1, by_columns=False
):
    """Calls the kernel as a plan does, with a guard on each side of its result."""
    rows, depth, columns = *left.shape, right.shape[1]
    padded = torch.full((rows * columns + 2 * GUARD,), 7.0)
    out = padded[GUARD:-GUARD].fill_(torch.nan)
    out = out.view(columns, rows).T if by_columns else out.view(rows, columns)
    axes = [(out, 0, 1), (left, 0, 2), (right, 2, 1)]
    if bias is not None:
        axes.append((bias.expand(rows, columns), 0, 1))
    if activated is not None:
        axes.append((torch.empty_strided(out.shape, out.stride()).copy_(activated), 0, 1))
    memory, operands = [], []
    for number, (matrix, *own) in enumerate(axes):
        steps = dict(zip(own, matrix.stride(), strict=True))
        memory.append(torch.empty(0, dtype=torch.uint8).set_(matrix.untyped_storage()).numpy())
        steps = [steps.get(axis, 0) for axis in range(3)]
        operands.append((number, matrix.storage_offset(), "float32", steps, [0]))
    settings = parts, activation, bf16, bias is not None, activated is not None
    call = "matmul", (rows, columns, depth), settings, operands
    _core.Program(memory, 0, [([parts], parts, [call])]).stretch(0, 1)()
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
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_layer_and_its_gradients_agree_with_torch(activation, by_columns, normal):
    activate, product = ACTIVATIONS[activation], partial(multiply, by_columns=by_columns)
    for rows, inputs, outputs in SHAPES:
        before = normal(rows, inputs).double().requires_grad_()
        weight = (normal(outputs, inputs) / inputs**0.5).double().requires_grad_()
        bias, gradient = normal(outputs), normal(rows, outputs) / max(rows, outputs) ** 0.5
        features = activate(before)
        after = features @ weight.T + bias
        to_before, to_weight = torch.autograd.grad(after, [before, weight], gradient.double())

        x, w = features.detach().float(), weight.detach().float()
        assert_close(product(x, w.T, bias=bias, activation=activation), activate(after))
        assert_close(product(gradient, w, activated=x, activation=activation), to_before)
        assert_close(product(gradient.T, x), to_weight)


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
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_skipping_zeros_hides_no_nan(special, bf16, normal):
    left, right = normal(40, 64), normal(64, 128)
    left[:, 7] = left[3] = 0
    right[7, 100] = special
    for layout in left, left.T.contiguous().T:
        is_nan = multiply(layout, right, bf16=bf16).isnan()
        assert torch.equal(is_nan, (torch.arange(128) == 100).expand(40, -1))


@PRECISIONS
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "filters", "window", "stride", "padding"),
    [
        ((3, 4, 44, 41), 32, (8, 8), 4, 0),
        ((7, 32, 20, 19), 64, (4, 4), 2, 0),
        ((5, 3, 9, 12), 7, (3, 2), (1, 2), (2, 1)),
        ((1, 96, 1, 1), 1, (1, 1), 1, 0),
        ((2, 5, 7, 7), 291, (2, 2), 3, 1),
        ((4, 3, 50), 6, (5,), 2, 2),
        ((15, 64, 9, 9), 128, (3, 3), 1, 0),
        ((3, 300, 4, 4), 16, (2, 2), 1, 0),
    ],
)
def test_a_convolution_and_its_gradients_agree_with_torch(
    shape, filters, window, stride, padding, threads, bf16, normal, shared_eagerly, monkeypatch
):
    monkeypatch.setattr("fastrl.engine.native.rules.dense.torch_has_faster_bf16", lambda: False)
    convolve = partial(getattr(torch, f"conv{len(window)}d"), stride=stride, padding=padding)
    weight = normal(filters, shape[1], *window)
    inputs = normal(*shape), weight / weight[0].numel() ** 0.5, normal(filters)
    if shape[1] > 5:  # Channels that are skipped: in all images, and in some.
        inputs[0][:, 2:13] = inputs[0][:-1, 20::3] = 0
    gradient = normal(*convolve(*inputs).shape)
    gradient /= max(gradient[:, 0].numel(), filters) ** 0.5

    def results(dtype):
        *operands, upstream = (each.to(dtype).detach() for each in given)
        out = convolve(*(each.requires_grad_() for each in operands))
        return [each.float() for each in (out, *torch.autograd.grad(out, operands, upstream))]

    dtype = torch.bfloat16 if bf16 else torch.float32
    given = [each.to(dtype) for each in (*inputs, gradient)]
    with torch_threads(threads):
        plan = Plan(lambda: results(dtype), "step", keep_result=True)
    plan()
    assert not plan.fallbacks
    for native, exact in zip(plan.result, results(torch.float64), strict=True):
        assert_close(native, exact)


@pytest.mark.parametrize("filters", [5, 32])
def test_skipping_channels_hides_no_nan(filters, normal):
    images, weight = normal(2, 32, 5, 5), normal(filters, 32, 2, 2)
    gradient = normal(2, filters, 4, 4)
    images[:, 7] = 0
    weight[3, 7, 1, 1] = gradient[1, 4, 2, 2] = torch.nan

    def step():
        out = torch.conv2d(images, own := weight.detach().requires_grad_())
        return out.detach(), *torch.autograd.grad(out, own, gradient)

    plan = Plan(step, "step", keep_result=True)
    plan()
    out, of_weight = (each.isnan() for each in plan.result)
    assert out[:, 3].all()
    assert of_weight[4].all()
    assert (out.sum(), of_weight.sum()) == (out[:, 3].numel(), of_weight[4].numel())


@pytest.mark.parametrize("is_overwritten", [False, True])
@pytest.mark.parametrize(("channels", "window"), [(4, 8), (3, 5), (1, 3)])
def test_a_convolution_reads_pixels_as_bytes_unless_they_change_meanwhile(
    channels, window, is_overwritten, normal
):
    original = (normal(3, 30, 27, channels).sigmoid() * 256).byte().movedim(-1, 1)
    pixels, weight = original.clone(), normal(9, channels, window, window) / window

    def step(dtype=torch.float32):
        images, filters = pixels.to(dtype) * (1 / 255), weight.to(dtype).detach().requires_grad_()
        if is_overwritten:
            pixels.zero_()
        out = torch.conv2d(images, filters, stride=2).tanh()
        return out.detach(), *torch.autograd.grad(out.mean(), filters)

    plan = Plan(step, "step", keep_result=True)
    pixels.copy_(original)
    plan()
    pixels.copy_(original)
    for native, exact in zip(plan.result, step(torch.float64), strict=True):
        assert_close(native, exact)

    def stored():
        sums.copy_(step()[1])

    sums = torch.empty_like(weight)
    _, instructions = simplify(lower(capture(stored).calls, threads=1))
    layers = [each for each in instructions if each.kernel in ("convolution", "filter_gradient")]
    expected = torch.float32 if is_overwritten else torch.uint8
    assert [each.reads[0].dtype for each in layers] == [expected] * 2
