"""Checks a batch of actions and converts it for the environment. EnvPool dies of bad ones."""

from collections.abc import Callable

import numpy as np

from fastrl import _core
from fastrl.errors import TrainingError
from fastrl.spec import Actions, Array, BoxActions, DiscreteActions, MixedActions


class DiscreteConverter:
    """Indices counted from 0, [N, width] -> a new array, [N, *shape]."""

    def __init__(self, spec: DiscreteActions, blank: Array) -> None:
        self._spec = spec
        self._starts = np.array(spec.starts) if any(spec.starts) else None
        self._dtype, self._env_shape = blank.dtype, (-1, *blank.shape)
        self._width = spec.width
        self._low = np.zeros(spec.width)
        self._high = np.array(spec.sizes, np.float64) - 1

    def __call__(self, actions: Array, envs: Array) -> Array:
        actions = _checked(actions, (len(envs), self._width), "iu", "integers")
        bad = _core.first_out_of_range(actions, self._low, self._high)
        if bad >= 0:
            row, choice = divmod(bad, self._width)
            raise TrainingError(
                f"env {envs[row]} was given action {actions[row, choice]}, "
                f"outside 0 to {self._spec.sizes[choice] - 1}"
            )
        if self._starts is not None:
            actions = actions + self._starts
        return actions.astype(self._dtype).reshape(self._env_shape)


class BoxConverter:
    """Real numbers, [N, width] -> a new array within the bounds, [N, *shape]."""

    def __init__(self, spec: BoxActions, blank: Array) -> None:
        self._width = spec.width
        self._dtype, self._env_shape = blank.dtype, (-1, *blank.shape)
        # Finite even where the space is not, so that the cast cannot overflow.
        largest = np.finfo(self._dtype).max
        self._low, self._high = np.array([spec.low, spec.high], self._dtype).clip(-largest, largest)

    def __call__(self, actions: Array, envs: Array) -> Array:
        actions = _checked(actions, (len(envs), self._width), "fiu", "real numbers")
        bad = _core.first_non_finite(actions)
        if bad >= 0:
            row = bad // self._width
            raise TrainingError(f"env {envs[row]} was given a non-finite action, {actions[row]}")
        clipped: Array = np.minimum(np.maximum(actions, self._low), self._high)
        return clipped.astype(self._dtype, copy=False).reshape(self._env_shape)


class MixedConverter:
    """Indices and then real numbers, [N, width] -> a new array of float64, [N, width]."""

    def __init__(self, spec: MixedActions) -> None:
        self._spec = spec
        self._discrete = DiscreteConverter(spec.discrete, np.zeros(spec.discrete.shape, np.int64))
        self._box = BoxConverter(spec.box, np.zeros(spec.box.shape))

    def __call__(self, actions: Array, envs: Array) -> Array:
        actions = _checked(actions, (len(envs), self._spec.width), "fiu", "real numbers")
        with np.errstate(invalid="ignore"):  # A NaN becomes an index that is refused.
            indices, values = self._spec.split(actions)
        return np.hstack([self._discrete(indices, envs), self._box(values, envs)])


def converter_for(spec: Actions, blank: Array) -> Callable[[Array, Array], Array]:
    """`blank` is one action as the simulator takes it."""
    if isinstance(spec, MixedActions):
        return MixedConverter(spec)
    if isinstance(spec, DiscreteActions):
        return DiscreteConverter(spec, blank)
    return BoxConverter(spec, blank)


def _checked(actions: Array, shape: tuple[int, int], kinds: str, wanted: str) -> Array:
    actions = np.ascontiguousarray(actions)
    if actions.shape != shape or actions.dtype.kind not in kinds:
        raise TrainingError(
            f"actions must be {wanted} of shape {shape}, a row for each env; "
            f"got {actions.dtype} of shape {actions.shape}"
        )
    return actions
