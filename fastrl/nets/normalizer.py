"""Running statistics that a network carries with it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import _core
from fastrl.cuda.placement import Placed
from fastrl.spec import Array

LIMIT = 10.0  # Standardised values are cut off at this many deviations.
_EPSILON = 1e-8


class Normalizer(Placed):
    """Standardises columns by all that `update` has seen. Only `update` changes it."""

    moments: Tensor
    mean: Tensor
    scale: Tensor
    host_buffers: tuple[str, ...] = ("moments",)

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, columns, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-LIMIT, LIMIT)

    def update(self, values: Array, valid: Array | None = None) -> None:
        """Takes in the valid rows of [B, columns]."""
        moments = self.moments.numpy()
        _core.update_moments(moments, values, valid)
        self._follow(moments)

    def copy_from(self, other: "Normalizer") -> None:
        self._follow(self.moments.copy_(other.moments).numpy())

    def _follow(self, moments: Array) -> None:
        count, mean, variance = moments
        if count[0] > 1:
            self.place.write(self.mean, mean)
            self.place.write(self.scale, 1 / np.sqrt(variance + _EPSILON))


class TensorNormalizer(Normalizer):
    """For values that arise on a GPU, which it takes in without waiting for them."""

    host_buffers = ()

    def update(self, values: Any, valid: Any = None) -> None:
        count, mean, variance = self.moments  # Views, which show the new values below.
        valid = valid.unsqueeze(1)
        shift = torch.where(valid, values.double() - mean, 0.0)
        total = count + valid.sum()
        moved = shift.sum(0) / total.clamp(min=1)
        spread = (count * variance + shift.square().sum(0)) / total.clamp(min=1) - moved.square()
        self.moments.copy_(torch.stack([total, mean + moved, spread.clamp(min=0)]))
        self.mean.copy_(torch.where(count > 1, mean, 0.0))
        self.scale.copy_(torch.where(count > 1, (variance + _EPSILON).rsqrt(), 1.0))
