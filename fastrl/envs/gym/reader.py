"""Reads what one Gymnasium environment returns, in whatever form, into the rows of a batch."""

import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs.gym.factories import GymEnv
from fastrl.envs.simulator import MASK_INFO_KEYS, Cautions, Info
from fastrl.envs.spaces import describe, field_paths, holds_mask, leaves, with_mask
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import MASK_KEY, Array, Observations

_INT64 = np.dtype(np.int64)


class ObservationReader:
    """Knows where one environment keeps its fields and its mask, from its first observation."""

    def __init__(
        self,
        env: GymEnv,
        first_obs: Any,
        first_info: Mapping[str, Any],
        name: str,
        cautions: Cautions,
    ) -> None:
        self._name, self._cautions = name, cautions
        self._space = env.observation_space
        self.spec = describe(env.observation_space, env.action_space)
        self._paths = field_paths(env.observation_space)
        # The last is the dtype of a field of whole numbers, into which a value may not fit.
        self._fields = [
            (key, self._paths[key], field.shape, None if dtype.kind == "f" else dtype)
            for key, field in self.spec.fields.items()
            for dtype in [np.dtype(field.dtype)]
        ]

        self._mask_is_observed = holds_mask(env.observation_space)
        self._mask_info_key = self._mask_method = None
        if self.spec.choices:
            self._mask_info_key = next((k for k in MASK_INFO_KEYS if k in first_info), None)
            if env.has_wrapper_attr("action_masks"):
                self._mask_method = env.get_wrapper_attr("action_masks")
        self._is_masked = bool(self._mask_is_observed or self._mask_info_key or self._mask_method)
        if self._is_masked:
            self.spec = with_mask(self.spec, self._mask(first_obs, first_info, ended=False).size)

    @property
    def plain_shape(self) -> tuple[int, ...] | None:
        """If an array of this shape is a whole observation of floats, `write` only copies it."""
        _, _, shape, whole = self._fields[0]
        return None if self.spec.is_dict or self._is_masked or whole is not None else shape

    def write(
        self, out: Observations, row: int, obs: Any, info: Mapping[str, Any], ended: bool
    ) -> None:
        """Copies at once, because the environment may write its next observation over this one."""
        for key, path, shape, whole in self._fields:
            value = obs
            try:
                for part in path:
                    value = value[part]
            except (LookupError, TypeError):
                raise TrainingError(f"its observation lacks {key!r}, which its space has") from None
            if type(value) is int and not shape and whole is _INT64:  # As Discrete gives it.
                out[key][row] = value
                continue
            if getattr(value, "shape", None) != shape:
                value = _fitted(f"observation {key!r}", value, shape)
            if whole is None or getattr(value, "dtype", None) is whole:
                out[key][row] = value
            else:
                self._convert(key, value, out[key], row)
        if self._is_masked:
            masks = out[MASK_KEY]
            mask = self._mask(obs, info, ended)
            masks[row] = _fitted("action mask", mask, masks.shape[1:]) if mask.size else False

    def audit(
        self, out: Observations, row: int, obs: Any, info: Mapping[str, Any], ended: bool
    ) -> None:
        """After `write`, the checks that are too slow for every step."""
        for path, space in leaves(self._space):
            key = next((key for key, own in self._paths.items() if own == path), None)
            if key and isinstance(space, spaces.Box | spaces.MultiBinary):
                self._audit_bounds(key, out[key][row], space)
        if isinstance(self._space, spaces.Dict) and isinstance(obs, Mapping):
            for key in obs.keys() - self._space.spaces.keys():
                self._cautions.warn(
                    f"undeclared {key}",
                    f"{self._name} observes {key!r}, which its observation_space lacks, so the "
                    "policy does not get it. Add it to the space, or move it to info.",
                )
        if self._is_masked and not np.isin(self._given_mask(obs, info, ended), (0, 1)).all():
            self._cautions.warn(
                "mask",
                f"The action mask of {self._name} holds other values than 0 and 1, and all but 0 "
                "count as legal. Give True for a legal action and False for any other.",
            )

    def _audit_bounds(self, key: str, values: Array, space: Any) -> None:
        low, high = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        if (is_outside := (values < low) | (values > high)).any():
            self._cautions.warn(
                f"bounds {key}",
                f"{self._name} gave {np.asarray(values)[is_outside].flat[0]:g} in its observation "
                f"{key!r}, outside the bounds of its space. The policy gets it unclipped; if it "
                "is meant, widen the observation_space.",
            )

    def _convert(self, key: str, value: Any, rows: Array, row: int) -> None:
        """Writes whole numbers that came in another dtype, and warns if that changes them."""
        value = np.asarray(value)  # Assigning one of NumPy's scalars would raise on an overflow.
        rows[row] = value.astype(rows.dtype)
        if f"dtype {key}" not in self._cautions and (changed := rows[row] != value).any():
            given, seen = value[changed].flat[0], np.asarray(rows[row])[changed].flat[0]
            self._cautions.warn(
                f"dtype {key}",
                f"{self._name} gave {given:g} in its observation {key!r}, whose space holds "
                f"{rows.dtype}, so the policy sees {seen}. Return values that fit, or declare "
                "a Box of float32.",
            )

    def _mask(self, obs: Any, info: Mapping[str, Any], ended: bool) -> Array:
        return np.asarray(self._given_mask(obs, info, ended), bool).ravel()

    def _given_mask(self, obs: Any, info: Mapping[str, Any], ended: bool) -> Any:
        if self._mask_is_observed:
            mask = obs[MASK_KEY]
        elif self._mask_info_key:
            if self._mask_info_key not in info and not ended:
                raise TrainingError(f"its info lacks {self._mask_info_key!r}, which it had before")
            mask = info.get(self._mask_info_key, [])
        else:
            assert self._mask_method
            mask = self._mask_method()
        return self.spec.joined_mask(mask)


def flat_info(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of `info`, with the keys of nested dicts joined by dots."""
    for key, value in info.items():
        if isinstance(value, dict):
            yield from flat_info(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def kept_info(info: Mapping[Any, Any]) -> Info:
    """Flat, and safe from an environment that goes on to change its arrays and lists."""
    return {
        key: value.copy() if isinstance(value, np.ndarray | list) else value
        for key, value in flat_info(info)
    }


def portable_info(info: Mapping[str, Any]) -> Info:
    """Without the entries that cannot go to another process."""
    portable = {}
    for key, value in info.items():
        with suppress(Exception):
            pickle.dumps(value)
            portable[key] = value
    return portable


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
