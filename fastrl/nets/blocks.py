"""The layers from which networks are put together."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from fastrl.config.base import Activation, Norm
from fastrl.errors import UsageError
from fastrl.nets.batch_norm import BatchNorm
from fastrl.torch_state import PassingGenerator, current_generator, torch_threads

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
NORMS = {"layer": nn.LayerNorm, "batch": BatchNorm}
MAX_WEIGHTS = 250_000_000


class DenseBlock(nn.Linear):
    """A linear layer, any normalisation, and the activation. [B, inputs] -> [B, outputs]."""

    def __init__(
        self, inputs: int, outputs: int, activation: Activation, norm: Norm, *, adds_input: bool
    ) -> None:
        with PassingGenerator():
            super().__init__(inputs, outputs)
        self.norm = None if norm == "none" else NORMS[norm](outputs)
        self.activate = ACTIVATIONS[activation]()
        self.adds_input = adds_input

    def forward(self, features: Tensor) -> Tensor:
        mixed = super().forward(features)
        activated = self.activate(mixed if self.norm is None else self.norm(mixed.float()))
        return features + activated if self.adds_input else activated


def hidden_blocks(
    widths: Sequence[int], activation: Activation, norm: Norm = "none", *, residual: bool = False
) -> list[nn.Module]:
    """A block for each step from one of these widths to the next. The first is never residual."""
    _require_size(widths)
    return [
        DenseBlock(
            *pair, activation, norm, adds_input=residual and index > 0 and pair[0] == pair[1]
        )
        for index, pair in enumerate(itertools.pairwise(widths))
    ]


def dense(inputs: int, outputs: int) -> nn.Linear:
    _require_size([inputs, outputs])
    with PassingGenerator():
        return nn.Linear(inputs, outputs)


def _require_size(widths: Sequence[int]) -> None:
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    if weights > MAX_WEIGHTS:
        raise UsageError(
            f"layers of widths {list(widths)} have {weights:,} weights; "
            f"the limit is {MAX_WEIGHTS:,}"
        )


def nature_cnn(example: Tensor) -> nn.Sequential:
    """The encoder of Mnih et al. 2015. [B, C, H, W] -> [B, 512]."""
    with PassingGenerator():
        convolutions = nn.Sequential(
            nn.Conv2d(example.shape[1], 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.ReLU(),
            nn.Flatten(),
        )
    return convolutions.extend([dense(convolutions(example).shape[1], 512), nn.ReLU()])


@torch_threads(1)  # On more, the QR decomposition rounds differently, and so would the run.
def init_orthogonal(module: nn.Module, *, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain, generator=current_generator())
            nn.init.zeros_(layer.bias)
