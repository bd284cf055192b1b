"""Running statistics that a network carries with it."""

import numpy as np
import torch
from torch import Tensor, nn

from fastrl import _core
from fastrl.spec import Array

LIMIT = 10.0  # Standardised values are cut off at this many deviations.
_EPSILON = 1e-8


class Normalizer(nn.Module):
    """Standardises columns by all that `update` has seen. Only `update` changes it."""

    moments: Tensor
    mean: Tensor
    scale: Tensor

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
        count, mean, variance = moments
        if count[0] > 1:
            self.mean.numpy()[:] = mean
            self.scale.numpy()[:] = 1 / np.sqrt(variance + _EPSILON)
