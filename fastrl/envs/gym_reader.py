"""Reads what one Gymnasium environment returns, in whatever form, into the rows of a batch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastrl.envs.factories import GymEnv
from fastrl.envs.simulator import MASK_INFO_KEYS
from fastrl.envs.spaces import describe, field_paths, holds_mask, with_mask
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import MASK_KEY, Array, DiscreteActions, Observations


class ObservationReader:
    """Knows where one environment keeps its fields and its mask, from its first observation."""

    def __init__(self, env: GymEnv, first_obs: Any, first_info: Mapping[str, Any]) -> None:
        self.spec = describe(env.observation_space, env.action_space)
        paths = field_paths(env.observation_space)
        self._fields = [(key, paths[key], field.shape) for key, field in self.spec.fields.items()]

        self._mask_is_observed = holds_mask(env.observation_space)
        self._mask_info_key = self._mask_method = None
        if isinstance(self.spec.actions, DiscreteActions):
            self._mask_info_key = next((k for k in MASK_INFO_KEYS if k in first_info), None)
            if env.has_wrapper_attr("action_masks"):
                self._mask_method = env.get_wrapper_attr("action_masks")
        self._is_masked = bool(self._mask_is_observed or self._mask_info_key or self._mask_method)
        if self._is_masked:
            self.spec = with_mask(self.spec, self._mask(first_obs, first_info, ended=False).size)

    def write(
        self, out: Observations, row: int, obs: Any, info: Mapping[str, Any], ended: bool
    ) -> None:
        """Copies at once, because the environment may write its next observation over this one."""
        for key, path, shape in self._fields:
            value = obs
            try:
                for part in path:
                    value = value[part]
            except (LookupError, TypeError):
                raise TrainingError(f"its observation lacks {key!r}, which its space has") from None
            if getattr(value, "shape", None) != shape:
                value = _fitted(f"observation {key!r}", value, shape)
            out[key][row] = value
        if self._is_masked:
            masks = out[MASK_KEY]
            mask = self._mask(obs, info, ended)
            masks[row] = _fitted("action mask", mask, masks.shape[1:]) if mask.size else False

    def _mask(self, obs: Any, info: Mapping[str, Any], ended: bool) -> Array:
        if self._mask_is_observed:
            mask = obs[MASK_KEY]
        elif self._mask_info_key:
            if self._mask_info_key not in info and not ended:
                raise TrainingError(f"its info lacks {self._mask_info_key!r}, which it had before")
            mask = info.get(self._mask_info_key, ())
        else:
            assert self._mask_method
            mask = self._mask_method()
        if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]):  # One for each choice.
            mask = np.concatenate(mask)
        return np.asarray(mask, bool).ravel()


def flat_info(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of `info`, with the keys of nested dicts joined by dots."""
    for key, value in info.items():
        if isinstance(value, dict):
            yield from flat_info(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def info_number(key: str, value: Any) -> float:
    """One `info` value as a number: the mean of an array, and NaN for None."""
    if isinstance(value, float | int):
        return value
    try:
        values = np.asarray(value, float)
    except (TypeError, ValueError):
        raise UsageError(f"info[{key!r}] is {value!r}, and only numbers can be logged") from None
    return float(values.mean()) if values.size else math.nan


def _fitted(what: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Forgives axes of length 1 and nothing else: broadcasting would hide a mistake."""
    array = np.asarray(value)
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise TrainingError(f"its {what} has shape {array.shape}, where {shape} is expected")
    return array.reshape(shape)
