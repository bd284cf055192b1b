"""The layers from which networks are put together."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from fastrl.config.base import Activation, Norm
from fastrl.errors import UsageError
from fastrl.nets.batch_norm import BatchNorm
from fastrl.nets.noisy import Dense
from fastrl.torch_state import PassingGenerator, current_generator, torch_threads

BlockNorm: TypeAlias = Norm | Literal["scale_free"]

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
MAX_WEIGHTS = 250_000_000
_CONVOLUTIONS = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # Channels, kernel size and stride.


def plain_batch_norm(width: int) -> nn.Module:
    """Unlike `BatchNorm`, it goes by the batch's own statistics in training mode."""
    return nn.BatchNorm1d(width, eps=1e-3, momentum=0.01)


_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": BatchNorm,
    "scale_free": plain_batch_norm,
}


class DenseBlock(Dense):
    """A linear layer, any normalisation, and the activation. [B, inputs] -> [B, outputs]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: Activation,
        norm: BlockNorm,
        *,
        adds_input: bool,
    ) -> None:
        with PassingGenerator():
            super().__init__(inputs, outputs, bias=norm != "scale_free")
        self.norm = None if norm == "none" else _NORMS[norm](outputs)
        self.activate = ACTIVATIONS[activation]()
        self.adds_input = adds_input

    def forward(self, features: Tensor) -> Tensor:
        mixed = super().forward(features)
        activated = self.activate(mixed if self.norm is None else self.norm(mixed.float()))
        return features + activated if self.adds_input else activated


def hidden_blocks(
    widths: Sequence[int],
    activation: Activation,
    norm: BlockNorm = "none",
    *,
    residual: bool = False,
) -> list[nn.Module]:
    """A block for each step from one of these widths to the next. The first is never residual."""
    _require_size(widths)
    return [
        DenseBlock(
            *pair, activation, norm, adds_input=residual and index > 0 and pair[0] == pair[1]
        )
        for index, pair in enumerate(itertools.pairwise(widths))
    ]


def dense(inputs: int, outputs: int) -> Dense:
    _require_size([inputs, outputs])
    with PassingGenerator():
        return Dense(inputs, outputs)


def _require_size(widths: Sequence[int]) -> None:
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    if weights > MAX_WEIGHTS:
        raise UsageError(
            f"layers of widths {list(widths)} have {weights:,} weights; "
            f"the limit is {MAX_WEIGHTS:,}"
        )


class ChannelNorm(nn.LayerNorm):
    """Normalises each pixel's channels. [B, C, H, W] -> [B, C, H, W]."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.float().movedim(1, -1)).movedim(-1, 1)


def nature_cnn(example: Tensor, *, has_norm: bool = False) -> nn.Sequential:
    """The encoder of Mnih et al. 2015. [B, C, H, W] -> [B, 512]."""
    layers, before = nn.Sequential(), example.shape[1]
    for channels, size, stride in _CONVOLUTIONS:
        with PassingGenerator():
            layers.append(nn.Conv2d(before, channels, size, stride))
        layers.extend([ChannelNorm(channels), nn.ReLU()] if has_norm else [nn.ReLU()])
        before = channels
    width = layers.append(nn.Flatten())(example).shape[1]
    if has_norm:
        return layers.extend(hidden_blocks([width, 512], "relu", "layer"))
    return layers.extend([dense(width, 512), nn.ReLU()])


@torch_threads(1)  # On more, the QR decomposition rounds differently, and so would the run.
def init_orthogonal(module: nn.Module, *, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain, generator=current_generator())
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def project_to_unit_norm(*modules: nn.Module) -> None:
    """Scales the weights that lead into each unit of their linear layers to a norm of 1."""
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, nn.Linear):
            layer.weight.mul_((layer.weight.square().sum(1, keepdim=True) + 1e-12).rsqrt())
