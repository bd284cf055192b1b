"""Checks a batch of actions and converts it for the environment. EnvPool dies of bad ones."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fastrl import _core
from fastrl.errors import TrainingError
from fastrl.spec import Actions, Array, BoxActions, DiscreteActions, MixedActions


class _Converter:
    """Sound actions take one native call. Python only says what is wrong with the others."""

    def __init__(
        self, low: Array, high: Array, starts: Sequence[int] | None, wide: Array, dtype: DTypeLike
    ) -> None:
        """`wide` is one action, in a dtype of 32 or 64 bits that is then cast to `dtype`."""
        self._convert = _core.action_converter(low.tolist(), high.tolist(), starts, wide)
        self._narrow = None if wide.dtype == dtype else dtype

    def __call__(self, actions: Array, envs: Array) -> Array:
        converted = self._convert(actions, len(envs))
        if converted is None:
            converted = self._convert(self._require_sound(actions, envs), len(envs))
            assert converted is not None
        return converted if self._narrow is None else converted.astype(self._narrow)

    def _require_sound(self, actions: Array, envs: Array) -> Array:
        """Gives them as a plain, contiguous array."""
        raise NotImplementedError


class DiscreteConverter(_Converter):
    """Indices counted from 0, [N, width] -> a new array, [N, *shape]."""

    def __init__(self, spec: DiscreteActions, blank: Array) -> None:
        self._spec = spec
        self._low, self._high = np.zeros(spec.width), np.array(spec.sizes, np.float64) - 1
        wide = blank if blank.dtype == np.int32 else blank.astype(np.int64)
        super().__init__(self._low, self._high, spec.starts, wide, blank.dtype)

    def _require_sound(self, actions: Array, envs: Array) -> Array:
        actions = _checked(actions, (len(envs), self._spec.width), "iu", "integers")
        bad = _core.first_out_of_range(actions, self._low, self._high)
        if bad >= 0:
            row, choice = divmod(bad, self._spec.width)
            raise TrainingError(
                f"env {envs[row]} was given action {actions[row, choice]}, "
                f"outside 0 to {self._spec.sizes[choice] - 1}"
            )
        return actions


class BoxConverter(_Converter):
    """Real numbers, [N, width] -> a new array within the bounds, [N, *shape]."""

    def __init__(self, spec: BoxActions, blank: Array) -> None:
        self._width = spec.width
        # Finite even where the space is not, so that the cast cannot overflow.
        largest = np.finfo(blank.dtype).max
        low, high = np.array([spec.low, spec.high], blank.dtype).clip(-largest, largest)
        wide = blank if blank.dtype == np.float32 else blank.astype(np.float64)
        super().__init__(low, high, None, wide, blank.dtype)

    def _require_sound(self, actions: Array, envs: Array) -> Array:
        actions = _checked(actions, (len(envs), self._width), "fiu", "real numbers")
        bad = _core.first_non_finite(actions)
        if bad >= 0:
            row = bad // self._width
            raise TrainingError(f"env {envs[row]} was given a non-finite action, {actions[row]}")
        return actions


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
