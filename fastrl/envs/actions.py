"""Checks a batch of actions and converts it for the environment. EnvPool dies of bad ones."""

import numpy as np

from fastrl import _core
from fastrl.errors import TrainingError
from fastrl.spec import Array, BoxActions, DiscreteActions


class DiscreteConverter:
    """Indices counted from 0, [N, width] -> a new array, [N, *shape]."""

    def __init__(self, spec: DiscreteActions, num_envs: int) -> None:
        self._spec = spec
        self._shape = (num_envs, spec.width)
        self._low = np.zeros(spec.width)
        self._high = np.array(spec.sizes, np.float64) - 1

    def __call__(self, actions: Array) -> Array:
        actions = _checked(actions, self._shape, "iu", "integers")
        bad = _core.first_out_of_range(actions, self._low, self._high)
        if bad >= 0:
            env, choice = divmod(bad, self._spec.width)
            raise TrainingError(
                f"env {env} was given action {actions[env, choice]}, "
                f"outside 0 to {self._spec.sizes[choice] - 1}"
            )
        return self._spec.to_env(actions)


class BoxConverter:
    """Real numbers, [N, width] -> a new array within the bounds, [N, *shape]."""

    def __init__(self, spec: BoxActions, num_envs: int) -> None:
        self._shape = (num_envs, spec.width)
        self._env_shape = (num_envs, *spec.shape)
        self._dtype = np.dtype(spec.dtype)
        # Finite even where the space is not, so that the cast cannot overflow.
        largest = np.finfo(self._dtype).max
        self._low, self._high = np.array([spec.low, spec.high], self._dtype).clip(-largest, largest)

    def __call__(self, actions: Array) -> Array:
        actions = _checked(actions, self._shape, "fiu", "real numbers")
        bad = _core.first_non_finite(actions)
        if bad >= 0:
            env = bad // self._shape[1]
            raise TrainingError(f"env {env} was given a non-finite action, {actions[env]}")
        clipped: Array = np.minimum(np.maximum(actions, self._low), self._high)
        return clipped.astype(self._dtype, copy=False).reshape(self._env_shape)


def _checked(actions: Array, shape: tuple[int, int], kinds: str, wanted: str) -> Array:
    actions = np.ascontiguousarray(actions)
    if actions.shape != shape or actions.dtype.kind not in kinds:
        raise TrainingError(
            f"actions must be {wanted} of shape {shape}, a row for each env; "
            f"got {actions.dtype} of shape {actions.shape}"
        )
    return actions
