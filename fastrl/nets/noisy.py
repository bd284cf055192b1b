"""Linear layers whose weights may carry learned, factorised noise (Fortunato et al. 2018)."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FIRST_STD = 0.5  # Over the root of a layer's inputs.

_factors: ContextVar[Tensor | None] = ContextVar("noise_factors", default=None)


class WeightNoise(nn.Module):
    """The standard deviations of a layer's weights. Its draws begin at column `first`."""

    def __init__(self, inputs: int, outputs: int, first: int) -> None:
        super().__init__()
        std = _FIRST_STD / inputs**0.5
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), std))
        self.bias_std = nn.Parameter(torch.full((outputs,), std))
        self.columns, self.sizes = slice(first, first + inputs + outputs), [inputs, outputs]

    def forward(self, features: Tensor, factors: Tensor) -> Tensor:
        """What the noise adds to the layer's output, without making any row's own weights."""
        own = factors[:, self.columns].view(len(factors), *[1] * (features.ndim - 2), -1)
        of_inputs, of_outputs = own.split(self.sizes, dim=-1)
        return of_outputs * linear(features * of_inputs, self.weight_std, self.bias_std)


class Dense(nn.Linear):
    """Uses its mean weights, unless it has `noise` and runs within `perturbed`."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.noise: WeightNoise | None = None

    def forward(self, features: Tensor) -> Tensor:
        mean = super().forward(features)
        if self.noise is None or (factors := _factors.get()) is None:
            return mean
        return mean + self.noise(features, factors).to(mean.dtype)


def make_noisy(modules: Iterable[nn.Module]) -> int:
    """Gives noise to the `Dense` layers within these, and says how many numbers a draw takes."""
    width = 0
    for layer in [each for module in modules for each in module.modules()]:
        if isinstance(layer, Dense):
            layer.noise = WeightNoise(layer.in_features, layer.out_features, width)
            width = layer.noise.columns.stop
    return width


@contextmanager
def perturbed(normal: Tensor | None) -> Iterator[None]:
    """`normal` is standard normal: a draw [1, width] for all rows, or [B, width] for each."""
    token = _factors.set(None if normal is None else normal.sign() * normal.abs().sqrt())
    try:
        yield
    finally:
        _factors.reset(token)
