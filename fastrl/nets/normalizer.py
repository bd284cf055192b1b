"""Running statistics that a network carries with it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import _core
from fastrl.cuda.placement import Operand, Placed
from fastrl.spec import Array

LIMIT = 10.0  # Standardised values are cut off at this many standard deviations.
EPSILON = 1e-8
_ROWS_AT_ONCE = 4096  # Each is widened to float64, and a rollout's would fill a GPU.
_LEAST_WEIGHT = 1e-5  # Of a batch in a running mean, above float32's rounding.


def standardised(values: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return ((values - mean) * scale).clamp(-LIMIT, LIMIT)


class Normalizer(Placed):
    """Standardises columns by all that `update` has seen. Acting does not change it."""

    moments: Tensor
    mean: Tensor
    scale: Tensor
    host_buffers: tuple[str, ...] = ("moments",)
    # For statistics that processes have in common: from a batch's moments to all that are merged.
    exchange: Callable[[Tensor], Iterable[Tensor]] | None = None
    eps = EPSILON
    _is_held = False

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, columns, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))

    def forward(self, values: Tensor) -> Tensor:
        return standardised(values, self.mean, self.scale)

    def update(self, values: Operand, valid: Operand = None) -> None:
        """Takes in the valid rows of [B, columns]."""
        if self._is_held:
            return
        if self.exchange is None and self.place.is_host and type(values) is np.ndarray:
            moments, mean, scale = self._arrays  # Off-policy runs come here at every step.
            _core.update_moments(moments, values, valid)
            _core.follow_moments(moments, self.eps, mean, scale)
            return
        is_apart = type(values) is Tensor and "moments" in self.host_buffers
        if self.exchange is None and not is_apart:
            self._accumulate(self.moments, values, valid)
            self._follow()
            return
        if is_apart:  # Only their moments come to the host.
            batch = torch.zeros_like(self.moments, device=values.device)
            for rows in zip(values.split(_ROWS_AT_ONCE), valid.split(_ROWS_AT_ONCE), strict=True):
                _accumulate_tensors(batch, *rows)
            batch = batch.cpu()
        else:
            batch = torch.zeros_like(self.moments)
            self._accumulate(batch, values, valid)
        for each in self.exchange(batch) if self.exchange else [batch]:
            self.merge(each)

    @cached_property
    def _arrays(self) -> tuple[Array, Array, Array]:
        """The buffers' own memory, on the host."""
        return self.moments.numpy(), self.mean.numpy(), self.scale.numpy()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has buffers of its own, and so must not take the views of these."""
        return {name: value for name, value in super().__getstate__().items() if name != "_arrays"}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Within this, `update` does nothing."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def merge(self, moments: Tensor) -> None:
        """Takes in the rows that other moments describe (Chan et al. 1979)."""
        count, mean, variance = self.moments
        more, their_mean, their_variance = moments.to(self.moments.device)
        weight, gap = more / (count + more).clamp(min=1), their_mean - mean
        spread = (1 - weight) * (variance + weight * gap.square()) + weight * their_variance
        self.moments.copy_(torch.stack([count + more, mean + weight * gap, spread]))
        self._follow()

    def _accumulate(self, moments: Tensor, values: Operand, valid: Operand) -> None:
        _core.update_moments(moments.numpy(), values, valid)

    def _follow(self) -> None:
        moments = self.moments.numpy()
        if moments[0, 0] > 1:
            mean, scale = np.empty((2, moments.shape[1]), np.float32)
            _core.follow_moments(moments, self.eps, mean, scale)
            self.place.write(self.mean, mean)
            self.place.write(self.scale, scale)


class TensorNormalizer(Normalizer):
    """For values that arise on a GPU, which it takes in without waiting for them."""

    host_buffers = ()

    def _accumulate(self, moments: Tensor, values: Operand, valid: Operand) -> None:
        _accumulate_tensors(moments, values, valid)

    def _follow(self) -> None:
        count, mean, variance = self.moments
        self.mean.copy_(torch.where(count > 1, mean, 0.0))
        self.scale.copy_(torch.where(count > 1, (variance + self.eps).rsqrt(), 1.0))


def _accumulate_tensors(moments: Tensor, values: Tensor, valid: Tensor) -> None:
    count, mean, variance = moments
    valid = valid.unsqueeze(1)
    shift = torch.where(valid, values.double() - mean, 0.0)
    total = count + valid.sum()
    moved = shift.sum(0) / total.clamp(min=1)
    spread = (count * variance + shift.square().sum(0)) / total.clamp(min=1) - moved.square()
    moments.copy_(torch.stack([total, mean + moved, spread.clamp(min=0)]))


def discounted_sums(
    reward: Array, ended: Array, open_sums: Array, gamma: float, valid: Array | None = None
) -> tuple[Array, Array]:
    """Each episode's discounted rewards so far [T, N], and the next rollout's `open_sums` [N]."""
    sums = np.empty_like(reward)
    discounts = np.float32(gamma) * ~ended
    for time, keep in enumerate(discounts if valid is None else np.where(valid, discounts, 1)):
        sums[time] = open_sums + reward[time]
        open_sums = sums[time] * keep
    return sums, open_sums


class RewardScaler:
    """Divides rewards by the running standard deviation of their discounted sums."""

    saved = ("normalizer",)
    saved_with_episodes = ("open_sums",)

    def __init__(self, num_envs: int, gamma: float, *, is_on: bool = True) -> None:
        self.is_on = is_on
        self.open_sums = np.zeros(num_envs, np.float32)  # Of the episodes that have not ended.
        self._gamma = gamma
        self.normalizer = Normalizer(1)

    def update(self, reward: Array, ended: Array, valid: Array) -> None:
        """[T, N] each."""
        sums, self.open_sums = discounted_sums(reward, ended, self.open_sums, self._gamma, valid)
        self.normalizer.update(sums.reshape(-1, 1), valid.ravel())

    def __call__(self, reward: Operand) -> Operand:
        if not self.is_on:
            return reward
        return (reward * self.normalizer.scale.item()).clip(-LIMIT, LIMIT)


class BatchRewardScaler:
    """Rescales a replay batch's rewards in place, as the first part of each gradient step.

    Replay keeps the env's own, so old transitions and new ones always have one scale. Rewards of 0
    are left out of the mean square, or a rare reward would become huge.
    """

    saved = ("_mean_square", "_batches", "scale")

    def __init__(self, reward: Tensor) -> None:
        self._reward = reward
        self._mean_square, self._batches = reward.new_zeros(()), reward.new_zeros(())
        self.scale = reward.new_ones(())

    def rescale(self) -> None:
        reward, mean_square = self._reward, self._mean_square
        paid = (reward != 0).float().sum()
        has_any = paid.clamp(max=1)
        self._batches.add_(has_any)
        weight = has_any * (1 / self._batches.clamp(min=1)).clamp(min=_LEAST_WEIGHT)
        mean_square.add_(weight * (reward.square().sum() / paid.clamp(min=1) - mean_square))
        self.scale.copy_(torch.where(mean_square > 0, 1 / mean_square.sqrt(), 1.0))
        reward.mul_(self.scale)
