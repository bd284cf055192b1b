"""Reads a batch's `info`, be it one dict of columns or a dict for each row."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastrl.envs.batched.conventions import is_tensor
from fastrl.envs.gym.reader import flat_info, info_number, kept_info
from fastrl.envs.simulator import Info
from fastrl.spec import Array

# They belong to the convention, and say nothing of the user's.
_OWN_KEYS = {"final_obs", "final_observation", "final_info", "terminal_observation"}


def on_host(value: Any) -> Any:
    """A CPU's tensor and the array share their memory."""
    if not is_tensor(value):
        return value
    value = value.detach().cpu()
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()


def columns_of(info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each key with dots, its values, and Gymnasium's mask of the rows that have one, or None."""
    for key, values in info.items():
        is_mask = str(key).startswith("_") and (key[1:] in info or key == "_elapsed_steps")
        if isinstance(values, Mapping) and key not in _OWN_KEYS:
            yield from columns_of(values, f"{prefix}{key}.")
        elif not is_mask and key not in _OWN_KEYS:
            yield f"{prefix}{key}", values, info.get(f"_{key}")


class InfoTable:
    """A value that has no row for each env, as Isaac Lab's logs have not, counts for them all."""

    def __init__(self, info: Any, num_envs: int) -> None:
        self._num_envs = num_envs
        self._by_row = None if isinstance(info, Mapping) else info
        columns = columns_of(info) if self._by_row is None else ()
        self._columns = {key: (values, mask) for key, values, mask in columns}

    def names(self) -> list[str]:
        if self._by_row is None:
            return list(self._columns)
        return list({key: None for row in self.rows(np.arange(self._num_envs)) for key in row})

    def rows(self, rows: Array) -> list[Info]:
        """Copies, with dots in nested keys."""
        if self._by_row is not None:
            given = (kept_info(self._by_row[row] or {}) for row in rows)
            return [{key: each[key] for key in each if key not in _OWN_KEYS} for each in given]
        infos: list[Info] = [{} for _ in rows]
        for key in self._columns:
            for info, value in zip(infos, self.values(key, rows), strict=True):
                if value is not None:
                    info[key] = value
        return infos

    def values(self, key: str, rows: Array) -> Any:
        """An array of copies, or a list that has None where a row lacks the key."""
        if self._by_row is not None:
            return [dict(flat_info(self._by_row[row] or {})).get(key) for row in rows]
        values, mask = map(on_host, self._columns.get(key, (None, None)))
        if isinstance(values, list) and len(values) == self._num_envs:
            taken: Any = [copy.copy(on_host(values[row])) for row in rows]
        elif isinstance(values, np.ndarray) and values.shape[:1] == (self._num_envs,):
            taken = values[rows]
        else:
            return [values.copy()[()] if isinstance(values, np.ndarray) else values] * len(rows)
        if mask is None or (has := np.asarray(mask)[rows]).all():
            return taken
        return [value if is_given else None for value, is_given in zip(taken, has, strict=True)]

    def numbers(self, key: str, rows: Array) -> Array:
        """NaN where a row lacks the key."""
        if self._by_row is None and key not in self._columns:
            return np.full(len(rows), math.nan)
        values = self.values(key, rows)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size:
            return values.reshape(len(rows), -1).mean(1, dtype=float)
        return np.array([info_number(key, value) for value in values], float)
