"""Graphs that the built-in networks never make, compiled with native kernels and beside torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fastrl.engine import Compiler
from fastrl.engine.capture import capture
from fastrl.engine.rewrites import use_native_products
from fastrl.errors import UsageError
from fastrl.training.threads import torch_threads


class Convolutions(nn.Module):
    """Each has an input or a gradient that lies channels last with gaps, or an unusual weight."""

    def __init__(self):
        super().__init__()
        self.cropped, self.of_two_channels = nn.Conv2d(4, 5, 3, 2), nn.Conv2d(2, 5, 3)
        self.left, self.right = nn.Conv2d(4, 3, 3), nn.Conv2d(4, 6, 3, bias=False)
        self.joined, self.pooled = nn.Conv2d(9, 2, 1), nn.Conv2d(4, 5, 3)
        self.weight = nn.Parameter(torch.randn(5, 4, 3, 3) / 6)
        self.offset = nn.Parameter(torch.zeros(1, 4, 3, 3))

    def forward(self, images):
        x = images.contiguous(memory_format=torch.channels_last)
        parts = [
            self.cropped(x[:, :, 2:-2, 1:-1]),
            self.of_two_channels(x[:, 2:]),
            self.joined(torch.cat([self.left(x), self.right(x)], 1).tanh()),
            self.pooled(x).sum((2, 3)),
            functional.conv2d(x, self.weight + self.offset),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)


def gradient_update(network, inputs):
    parameters = dict(network.named_parameters())
    gradients = {name: torch.zeros_like(each) for name, each in parameters.items()}

    def update():
        pieces = torch.autograd.grad(network(inputs).square().mean(), list(parameters.values()))
        for gradient, piece in zip(gradients.values(), pieces, strict=True):
            gradient.copy_(piece)

    return update, gradients


@pytest.fixture(autouse=True)
def two_threads_and_no_fallback(caplog):
    torch.manual_seed(0)
    with torch_threads(2):
        yield
    assert not any("slower" in record.message for record in caplog.get_records("call"))


def test_convolutions_of_views_agree_with_torch():
    images = torch.randn(6, 4, 11, 12)
    update, gradients = gradient_update(Convolutions(), images)
    compiled = Compiler("aot")(update)
    for _ in range(2):
        images.normal_()
        compiled()
        native = {name: gradient.clone() for name, gradient in gradients.items()}
        update()
        torch.testing.assert_close(native, gradients, rtol=1e-4, atol=1e-5)


def test_an_elus_result_may_be_changed_in_place():
    class Residual(nn.Linear):
        def forward(self, x):
            return functional.elu(super().forward(x)).add_(x)

    update, _ = gradient_update(Residual(5, 5), torch.randn(9, 5))
    module = capture(update).graph
    use_native_products(module)
    target = torch.ops.aten.elu_backward.default
    (backward,) = module.graph.find_nodes(op="call_function", target=target)
    *_, is_result, argument = backward.args
    assert not is_result
    assert argument.target is not torch.ops.aten.elu.default


def test_dropout_draws_anew_in_every_call():
    """A replay of the kernels alone would repeat the first call's seed."""
    inputs, weight, out = torch.ones(8, 16), torch.eye(16), torch.zeros(8, 16)
    update = Compiler("aot")(lambda: out.copy_(functional.dropout(inputs @ weight)))
    masks = set()
    for _ in range(3):
        update()
        masks.add(tuple(out.flatten().tolist()))
    assert len(masks) == 3
    assert set().union(*masks) == {0, 2}


@pytest.mark.parametrize("kind", [ValueError, KeyError, AssertionError])
def test_any_failure_of_the_compiler_is_reported(kind, monkeypatch, tmp_path):
    def fail(*arguments):
        raise kind("no such view")

    monkeypatch.setenv("FASTRL_CACHE_DIR", str(tmp_path))
    for builder in "build_library", "build_package":
        monkeypatch.setattr(f"fastrl.engine.inductor.{builder}", fail)
    state = torch.zeros(2)
    with pytest.raises(UsageError, match="no such view"):
        Compiler("aot")(lambda: state.add_(1))
