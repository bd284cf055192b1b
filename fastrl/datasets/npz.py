"""Reads an .npz file with D4RL's names: a row for each step, and no spaces."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl.datasets.checks import column, shaped
from fastrl.datasets.dataset import Dataset
from fastrl.envs.spaces import MAX_INTEGER_CHOICES, describe, with_mask
from fastrl.errors import UsageError
from fastrl.spec import MASK_KEY, SOLE_KEY, Array, EnvSpec, Observations

_LOG_PROBS = "infos/action_log_probs"


def read_npz(path: Path, spec: EnvSpec | None) -> Dataset:
    """Without a spec, one is worked out from the values."""
    with path.open("rb") as opened, np.lib.npyio.NpzFile(opened, allow_pickle=False) as file:
        return _read(_Table(file), spec)


class _Table:
    def __init__(self, file: Mapping[str, Array]) -> None:
        self._file = file
        self.names = list(file)
        self.rows = len(np.atleast_1d(self._stored("actions")))

    def __getitem__(self, name: str) -> Array:
        return column(name, self._stored(name), self.rows, f"its {self.rows:,} actions")

    def flags(self, name: str) -> Array:
        return shaped(name, self[name], (), bool)

    def _stored(self, name: str) -> Array:
        if name not in self.names:
            raise UsageError(f"it has no {name}, only {', '.join(self.names) or 'nothing'}")
        try:
            return self._file[name]
        except ValueError as error:
            raise UsageError(f"{name} is not a plain array of numbers: {error}") from error


def _read(table: _Table, spec: EnvSpec | None) -> Dataset:
    names = _observation_names(table.names)
    obs = {key: table[name] for key, name in names.items()}
    action, reward, terminated = table["actions"], table["rewards"], table.flags("terminals")
    is_last = terminated | (table.flags("timeouts") if "timeouts" in table.names else False)
    is_last[-1:] = True
    if any(name.startswith("next_observations") for name in table.names):
        following = {key: table[f"next_{name}"] for key, name in names.items()}
        is_kept = np.ones(table.rows, bool)
        for key, values in obs.items():
            if following[key].shape != values.shape:
                raise UsageError(
                    f"next_{names[key]} has shape {following[key].shape}, "
                    f"and {names[key]} {values.shape}"
                )
            is_last[:-1] |= _differ(following[key][:-1], values[1:])
    else:
        # What a terminal step led to is never valued. After a timeout it would be, so the last
        # step only lends its observation to the one before.
        following, is_kept = obs, terminated | ~is_last
    if not is_kept.any():
        raise UsageError("it holds no step whose next observation is known")

    (ends,) = is_last.nonzero()
    steps = np.diff(is_kept.cumsum()[ends], prepend=0)
    ends = ends[steps > 0]
    places = is_kept.cumsum()[ends]
    obs = {key: np.insert(obs[key][is_kept], places, following[key][ends], 0) for key in obs}
    log_prob = None
    if _LOG_PROBS in table.names:
        log_prob = shaped(_LOG_PROBS, table[_LOG_PROBS], (), np.float32)[is_kept]
    return Dataset(
        spec=spec or _inferred(obs, action),
        lengths=steps[steps > 0],
        obs=obs,
        action=action[is_kept],
        reward=reward[is_kept],
        terminated=terminated[is_kept],
        log_prob=log_prob,
    )


def _differ(one: Array, other: Array) -> Array:
    """For each row. One of the two may have been saved with more digits."""
    if one.dtype.kind == other.dtype.kind == "f":
        coarser = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        one, other = (each.astype(coarser, copy=False) for each in (one, other))
    return (one != other).any(tuple(range(1, one.ndim)))


def _observation_names(stored: list[str]) -> dict[str, str]:
    """For each key of an observation, the array that holds it."""
    parts = [name for name in stored if name.startswith("observations/")]
    names = {name.partition("/")[2].replace("/", "."): name for name in parts}
    mask = {MASK_KEY: MASK_KEY} if MASK_KEY in stored else {}
    return (names or {SOLE_KEY: "observations"}) | mask


def _inferred(obs: Observations, action: Array) -> EnvSpec:
    parts: list[tuple[str, Space[Any]]] = [
        (key, spaces.Box(0, 1, values.shape[1:], values.dtype.type))
        for key, values in obs.items()
        if key != MASK_KEY
    ]
    observed = parts[0][1] if [key for key, _ in parts] == [SOLE_KEY] else spaces.Dict(parts)
    mask_size = obs[MASK_KEY][0].size if MASK_KEY in obs else None
    spec = describe(observed, _action_space(action, mask_size))
    return spec if mask_size is None else with_mask(spec, mask_size)


def _action_space(action: Array, mask_size: int | None) -> Space[Any]:
    if action.dtype.kind == "f":
        action = shaped("actions", action, action.shape[1:] or (1,), np.float32)
        return spaces.Box(np.minimum(action.min(0), -1), np.maximum(action.max(0), 1))
    sizes = action.max(0).astype(float).clip(min=0) + 1
    if sizes.max() > MAX_INTEGER_CHOICES and mask_size is None:
        raise UsageError(f"its whole-number actions go up to {action.max():,}; name their env")
    if sizes.size == 1:
        return spaces.Discrete(mask_size or int(sizes.item()))
    return spaces.MultiDiscrete(sizes.astype(np.int64))
