"""From the actions that learners work with to those that the environment takes."""

import numpy as np

from fastrl import _core
from fastrl.spec import Actions, Array, BoxActions, DiscreteActions, MixedActions


class ActionMapping:
    """Stretches -1..1 over each bounded dimension of a Box, and leaves the others as they are."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._stretch: tuple[Array, Array] | None = None
        box = actions.box if isinstance(actions, MixedActions) else actions
        if isinstance(box, BoxActions):
            bounded, choices = box.bounded(), np.ones(actions.width - box.width)
            low = np.concatenate([-choices, np.where(bounded, box.low, -1)])
            high = np.concatenate([choices, np.where(bounded, box.high, 1)])
            if (low != -1).any() or (high != 1).any():
                self._stretch = (low + high) / 2, (high - low) / 2

    def in_env_units(self, actions: Array) -> Array:
        """[N, width] as `Envs.step` takes them, which clips and casts by itself."""
        if self._stretch is None:
            return actions
        return _core.stretch(np.ascontiguousarray(actions), *self._stretch)

    def from_env(self, actions: Array) -> Array:
        """[N, *shape] -> [N, width]: the inverse of `to_env`."""
        rows = self._actions.from_env(actions)
        if isinstance(self._actions, DiscreteActions):
            return rows
        if self._stretch is not None:
            centre, half_range = self._stretch
            rows = (rows - centre) / np.where(half_range, half_range, 1)
        return rows.astype(np.float32)

    def offset_and_slope(self) -> tuple[Array, Array]:
        """Of `in_env_units` for a Box. It is affine, so two points give it."""
        zero, one = (self.in_env_units(np.full(self._actions.width, x)) for x in (0.0, 1.0))
        return zero, one - zero

    def moments(self, mean: Array, std: Array) -> tuple[Array, Array]:
        """Those of the real numbers alone, [N, width] -> [N, *shape] in the env's units."""
        box = self._actions.box if isinstance(self._actions, MixedActions) else self._actions
        if self._stretch is not None:
            centre, half_range = (each[-box.width :] for each in self._stretch)
            mean, std = centre + half_range * mean, half_range * std
        shape = len(mean), *box.shape
        return mean.astype(np.float32).reshape(shape), std.astype(np.float32).reshape(shape)

    @property
    def log_stretch(self) -> float:
        """By how much a log-density is lower in the environment's units."""
        half_range = np.ones(1) if self._stretch is None else self._stretch[1]
        return float(np.log(half_range[half_range > 0]).sum())

    def to_env(self, actions: Array) -> Array:
        """[N, width] -> [N, *shape], as a Gymnasium or EnvPool environment accepts them."""
        return self._actions.to_env(self.in_env_units(actions))
