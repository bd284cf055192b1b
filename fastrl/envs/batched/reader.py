"""Checks what a batched env returns against its spaces, and copies it into arrays of our own."""

from typing import Any

import numpy as np

from fastrl.envs.batched.conventions import Convention, RawStep
from fastrl.envs.batched.infos import InfoTable, on_host
from fastrl.envs.simulator import MASK_INFO_KEYS, Cautions
from fastrl.envs.spaces import Path, describe, field_paths, holds_mask, with_mask
from fastrl.errors import TrainingError
from fastrl.spec import MASK_KEY, Array, Observations

_MASK_METHOD = "action_masks"


def fitted(what: str, values: Any, rows: int, shape: tuple[int, ...] = ()) -> Any:
    """An array or tensor as [rows, *shape]. It forgives axes of length 1, and nothing else."""
    given = tuple(values.shape)
    if given == (rows, *shape):
        return values
    if given[:1] != (rows,):
        raise TrainingError(
            f"its {what} has shape {given}, and needs a row for each of {rows:,} envs"
        )
    if [n for n in given[1:] if n != 1] != [n for n in shape if n != 1]:
        raise TrainingError(f"its {what} has rows of shape {given[1:]}, where {shape} is expected")
    return values.reshape(rows, *shape)


def part_at(obs: Any, path: Path, key: str) -> Any:
    try:
        for step in path:
            obs = obs[step]
    except (LookupError, TypeError):
        raise TrainingError(f"its observation lacks {key!r}, which its space has") from None
    return obs


class BatchReader:
    """Knows where the env keeps its fields and its mask, from its first observations."""

    def __init__(
        self, convention: Convention, num_envs: int, obs: Any, info: Any, cautions: Cautions
    ) -> None:
        self._convention, self._num_envs, self._cautions = convention, num_envs, cautions
        self._all = np.arange(num_envs)
        observed, acted = convention.spaces(obs)
        self.spec = describe(observed, acted)
        self.paths = field_paths(observed)
        self._mask_key: str | None = None
        self.has_mask_apart = False  # From the observation.
        if self.spec.choices and not holds_mask(observed):
            names = InfoTable(info, num_envs).names()
            self._mask_key = next((key for key in MASK_INFO_KEYS if key in names), None)
            self.has_mask_apart = bool(self._mask_key) or convention.has(_MASK_METHOD)
        if holds_mask(observed):
            self.paths[MASK_KEY] = (MASK_KEY,)
            self.spec = with_mask(self.spec, self._field(MASK_KEY, obs)[0].size)
        elif self.has_mask_apart:
            self.spec = with_mask(self.spec, self._masks(info, self._all).shape[1])
        self._blanks = self.spec.zeros()

    def column(self, what: str, values: Any, dtype: type) -> Array:
        """[N]."""
        return np.array(fitted(what, np.asarray(on_host(values)), self._num_envs), dtype)

    def observations(
        self, obs: Any, info: Any, fresh: tuple[Any, Array] | None = None
    ) -> Observations:
        """`fresh` has the info of the rows that have just been reset, and which those are."""
        batch = {key: self._own(key, self._field(key, obs), self._num_envs) for key in self.paths}
        if self.has_mask_apart:
            masks = batch[MASK_KEY] = np.zeros((self._num_envs, self._blanks[MASK_KEY].size), bool)
            sources = [(info, self._all)]
            if fresh and self._mask_key:
                sources = [(info, np.setdiff1d(self._all, fresh[1])), fresh]
            for source, rows in sources:
                if len(rows):
                    masks[rows] = self._own(MASK_KEY, self._masks(source, rows), len(rows))
        return batch

    def final_observations(self, step: RawStep, rows: Array) -> Observations:
        """Of those of these rows' fields that the env has kept."""
        given, final = step.final_obs, {}
        is_by_row = isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)
        if is_by_row and len(given) == self._num_envs:
            given = [given[row] for row in rows]
        if given is None or (is_by_row and any(each is None for each in given)):
            return {}
        for key in self.paths:
            if is_by_row:
                values = np.stack([self._field(key, each) for each in given])
            else:
                values = _of_rows(self._field(key, given), rows, self._num_envs)
            final[key] = self._own(key, values, len(rows), "final observation")
        if self._mask_key and step.final_info is not step.first_info:
            final[MASK_KEY] = self._own(MASK_KEY, self._masks(step.final_info, rows), len(rows))
        return final

    def _field(self, key: str, obs: Any) -> Array:
        part = part_at(obs, self.paths[key], key)
        if key == MASK_KEY and isinstance(part, dict | tuple):
            part = self.spec.joined_mask(part)
        return np.asarray(on_host(part))

    def _own(self, key: str, values: Array, rows: int, what: str = "observation") -> Array:
        blank = self._blanks[key]
        values = fitted(
            "action mask" if key == MASK_KEY else f"{what} {key!r}", values, rows, blank.shape
        )
        own = np.array(values, blank.dtype, order="C")
        if own.dtype != values.dtype and own.dtype.kind in "iu" and (own != values).any():
            self._cautions.warn(
                f"dtype {key}",
                f"The batched env gave {values[own != values].flat[0]:g} in its observation "
                f"{key!r}, whose space holds {own.dtype}. Return values that fit, or declare a Box "
                "of float32.",
            )
        return own

    def _masks(self, info: Any, rows: Array) -> Array:
        """[len(rows), K]. A row that has none allows nothing, which only a final state may."""
        if self._mask_key:
            masks = InfoTable(info, self._num_envs).values(self._mask_key, rows)
        else:
            masks = self._convention.call(_MASK_METHOD, ())
            masks = (
                on_host(masks[0]) if len(masks) == 1 and np.ndim(on_host(masks[0])) > 1 else masks
            )
        if isinstance(masks, list) or masks.dtype == object:
            none = np.zeros(sum(self.spec.choices.sizes if self.spec.choices else ()), bool)
            masks = np.stack(
                [none if each is None else self.spec.joined_mask(each) for each in masks]
            )
        return masks.reshape(len(masks), -1)


def _of_rows(values: Array, rows: Array, num_envs: int) -> Array:
    """Final observations may come for all envs, or only for those that ended."""
    return values[rows] if len(values) == num_envs else values
