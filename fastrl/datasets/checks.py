"""Checks what a file holds against a spec, and converts it. Callers add the file's name."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from fastrl.datasets.dataset import Dataset
from fastrl.errors import UsageError
from fastrl.spec import (
    MASK_KEY,
    SOLE_KEY,
    Actions,
    Array,
    BoxActions,
    DiscreteActions,
    EnvSpec,
    FieldSpec,
    MixedActions,
)

logger = logging.getLogger(__name__)


def column(name: str, values: Any, rows: int, reason: str) -> Array:
    """Finite numbers with this many rows. `reason` says why that many."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must hold numbers, not {array.dtype}")
    if array.shape[:1] != (rows,):
        raise UsageError(f"{name} has shape {array.shape}, but {reason} need {rows:,} rows")
    if array.dtype.kind == "f":
        _require(np.isfinite(array), array, f"{name} must be finite")
    return array


def shaped(
    name: str, values: Array, shape: tuple[int, ...], dtype: Any, lengths: Array | None = None
) -> Array:
    """[rows, *shape] in this dtype. Axes of length 1 are forgiven. `lengths` are its episodes'."""
    if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise UsageError(f"{name} has rows of shape {values.shape[1:]}, where {shape} is needed")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, order="C", copy=False)
    if converted.dtype != values.dtype:
        fits = np.isfinite(converted) if converted.dtype.kind == "f" else converted == values
        _require(fits, values, f"{name} must hold values that fit {converted.dtype}", lengths)
    return converted.reshape(len(values), *shape)


def conformed(raw: Dataset, spec: EnvSpec) -> Dataset:
    """The same episodes in the form of `spec`, which may be an environment's and not their own."""
    if (keys := raw.obs.keys() - {MASK_KEY}) != spec.fields.keys():
        raise UsageError(
            f"its observations have the parts {sorted(keys)}, and the env's {sorted(spec.fields)}"
        )
    if (MASK_KEY in raw.obs) != spec.masked:
        has, lacks = ("the env", "the dataset") if spec.masked else ("the dataset", "the env")
        raise UsageError(f"{has} has an {MASK_KEY}, and {lacks} has none")
    obs, steps, frames = {}, raw.lengths, raw.lengths + 1
    for key, field in spec.fields.items():
        name = "observations" if key == SOLE_KEY else f"observations/{key}"
        obs[key] = shaped(name, raw.obs[key], field.shape, field.dtype, frames)
        if field.kind == "category":
            _indices(name, obs[key], field, frames)

    actions = spec.actions
    action = shaped("actions", raw.action, actions.shape, actions.dtype, steps)
    if isinstance(actions, BoxActions):
        action = _within_bounds(action, actions)
    elif isinstance(actions, MixedActions):
        chosen, values = np.hsplit(action, [actions.discrete.width])
        shaped("actions", chosen, actions.discrete.shape, np.int64, steps)  # Refuses fractions.
        action = np.hstack([chosen, _within_bounds(values, actions.box)])
    if choices := spec.choices:
        chosen = action.reshape(len(action), -1)[:, : choices.width]
        index = _indices("actions", chosen.reshape(-1, *choices.shape), choices, steps)
        if choices.masked:
            shape = (sum(choices.sizes),)
            masks = obs[MASK_KEY] = shaped(MASK_KEY, raw.obs[MASK_KEY], shape, bool, frames)
            rows = np.arange(len(raw)) + raw.episode
            is_legal = masks[rows[:, None], index + choices.offsets]
            _require(is_legal, action, f"actions must be allowed by {MASK_KEY}", steps)
    reward = shaped("rewards", raw.reward, (), np.float32, steps)
    return replace(raw, spec=spec, obs=obs, action=action, reward=reward)


def require_same_spaces(declared: EnvSpec, env: EnvSpec) -> None:
    """What the values alone would not show. Dtypes may differ."""
    ours, theirs = (
        "; ".join(f"{list(part.path)}: {_described(part.actions)}" for part in spec.action_parts)
        or _described(spec.actions)
        for spec in (declared, env)
    )
    if ours != theirs:
        raise UsageError(f"its actions are {ours}, and the env's {theirs}")
    for key, field in declared.fields.items():
        other = env.fields.get(key, field)
        if (field.kind, field.sizes, field.starts) != (other.kind, other.sizes, other.starts):
            raise UsageError(f"its observation {key!r} is a {field}, and the env's a {other}")


def _described(actions: Actions) -> str:
    assert not isinstance(actions, MixedActions)
    if isinstance(actions, DiscreteActions):
        return f"discrete, of sizes {list(actions.sizes)} counted from {list(actions.starts)}"
    low, high = (", ".join(f"{x:.6g}" for x in bound) for bound in (actions.low, actions.high))
    return f"continuous, from [{low}] to [{high}]"


def _indices(
    name: str, values: Array, choices: FieldSpec | DiscreteActions, lengths: Array
) -> Array:
    starts, sizes = choices.starts, choices.sizes
    index = values.reshape(len(values), -1).astype(np.int64) - starts
    rule = f"{name} must be among {list(sizes)} values counted from {list(starts)}"
    _require((index >= 0) & (index < sizes), values, rule, lengths)
    return index


def _within_bounds(action: Array, actions: BoxActions) -> Array:
    clipped = actions.to_env(action.reshape(len(action), -1))
    if beyond := np.count_nonzero(~np.isclose(clipped, action, atol=1e-4)):
        logger.warning(f"{beyond:,} values of the actions were beyond their bounds, and are cut.")
    return clipped


def _require(is_fine: Array, values: Array, rule: str, lengths: Array | None = None) -> None:
    if is_fine.all():
        return
    row = int(is_fine.reshape(len(values), -1).all(1).argmin())
    place = f"row {row:,}"
    if lengths is not None:
        episode = int(np.searchsorted(lengths.cumsum(), row, "right"))
        place = f"step {row - lengths[:episode].sum():,} of episode {episode:,}"
    raise UsageError(f"{rule}, but {place} is {np.array2string(values[row], threshold=20)}")
