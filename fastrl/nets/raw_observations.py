"""Checks the observations and state that a user hands a policy, and puts them in its form."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl.errors import UsageError
from fastrl.spec import MASK_KEY, SOLE_KEY, Array, EnvSpec, FieldSpec, Observations


def to_batch(
    spec: EnvSpec, obs: Any, mask: Any, *, needs_mask: bool = True
) -> tuple[Observations, bool]:
    """The batch, and whether `obs` was a single observation without a batch axis."""
    try:
        return _to_batch(spec, obs, mask, needs_mask)
    except UsageError as error:
        if isinstance(obs, tuple) and len(obs) in (2, 5) and isinstance(obs[-1], Mapping):
            call = "obs, info = env.reset()" if len(obs) == 2 else "obs, *_ = env.step(action)"
            raise UsageError(
                f"the policy takes an observation, and this seems to be all that the env returned "
                f"with it; unpack that first, as in `{call}` ({error})"
            ) from None
        raise


def _to_batch(spec: EnvSpec, obs: Any, mask: Any, needs_mask: bool) -> tuple[Observations, bool]:
    given = _flatten(obs) if spec.is_dict else {SOLE_KEY: obs}
    if mask is not None:
        if not spec.masked:
            raise UsageError("mask was given, but this policy was trained without action masks")
        given[MASK_KEY] = mask
    shapes = {key: spec.shape_of(key) for key in spec.fields}
    if spec.choices and spec.masked and needs_mask:
        shapes[MASK_KEY] = (sum(spec.choices.sizes),)
        if isinstance(given.get(MASK_KEY), Mapping | tuple) and spec.action_parts:
            given[MASK_KEY] = spec.joined_mask(given[MASK_KEY])
    if missing := [key for key in shapes if key not in given]:
        raise UsageError(f"the policy needs {list(shapes)}, but was not given {missing}")

    arrays = {key: _to_array(key, given[key]) for key in shapes}
    first = next(iter(shapes))
    single = arrays[first].ndim <= len(shapes[first])
    rows = () if single else arrays[first].shape[:1]
    if rows == (0,):
        raise UsageError("the batch of observations is empty")
    batch = {}
    for key, shape in shapes.items():
        if arrays[key].shape != (*rows, *shape):
            history = f" (the last {spec.history}, oldest first)" if spec.history > 1 else ""
            raise UsageError(
                f"{key} has shape {arrays[key].shape}; the policy expects {shape}{history}, "
                "with one batch axis in front of every key or of none"
            )
        values = arrays[key].reshape(-1, *shape)
        field = spec.fields.get(key)
        batch[key] = _checked_field(key, values, field) if field else _checked_mask(values, spec)
    return batch, single


def to_actions(spec: EnvSpec, action: Any, rows: int, *, is_single: bool) -> Array:
    """From actions as the env takes them to [rows, width], still in its units."""
    flat = np.zeros((rows, spec.actions.width))
    for part in spec.parts_or_whole():
        try:
            values = _to_array("action", part.of(action))
        except (LookupError, TypeError):
            raise UsageError(f"action lacks the part {part.path} of the action space") from None
        if values.shape != (shape := (*(() if is_single else (rows,)), *part.actions.shape)):
            raise UsageError(f"action has shape {values.shape}; for this obs it must have {shape}")
        flat[:, part.columns] = values.reshape(rows, -1)
    if choices := spec.choices:
        index = flat[:, : choices.width] - choices.starts
        if ((index < 0) | (index >= choices.sizes) | (index % 1 != 0)).any():
            raise UsageError(f"action is outside its {choices.sizes} values from {choices.starts}")
    return flat


def to_state(state: Any, reset: Any, rows: int, size: int, *, owner: str) -> Array:
    """float32 [rows, size], with zeros where `reset` is true. Errors name the state's `owner`."""
    values = _to_array("state", state)
    if values.shape not in ((rows, size), (size,) if rows == 1 else None):
        raise UsageError(
            f"state has shape {values.shape}; for {rows} observations the {owner} expects "
            f"{(rows, size)}, as `{owner}.initial_state({rows})` has"
        )
    starts = _to_array("reset", False if reset is None else reset)
    if starts.shape not in ((), (rows,)) or not np.isin(starts, (0, 1)).all():
        raise UsageError(
            f"reset must be true or false, once or for each of the {rows} observations, "
            f"not {reprlib.repr(reset)}"
        )
    return np.where(starts.reshape(-1, 1), 0, values.reshape(rows, size)).astype(np.float32)


def _flatten(obs: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(obs, Mapping | tuple):
        return {prefix.removesuffix("."): obs}
    parts = obs.items() if isinstance(obs, Mapping) else enumerate(obs)
    # A tuple may be a Tuple space's parts, or just one field's numbers.
    flat = {prefix.removesuffix("."): obs}
    for key, part in parts:
        flat |= _flatten(part, f"{prefix}{key}.")
    return flat


def _to_array(key: str, values: Any) -> Array:
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError as error:
        raise UsageError(f"{key} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{key} must be numbers, not {type(values).__name__} of {array.dtype}")
    if not np.isfinite(array).all():
        raise UsageError(f"{key} holds a NaN or an infinity")
    return array


def _checked_field(key: str, values: Array, field: FieldSpec) -> Array:
    if field.kind == "vector":
        return values.astype(np.float32, order="C")
    converted = values.astype(field.dtype, order="C")
    if values.dtype != converted.dtype and not np.array_equal(converted, values):
        raise UsageError(f"{key} must hold whole numbers that fit {field.dtype}, as the env gives")
    if field.kind == "category":
        index = converted.reshape(-1, len(field.sizes)) - field.starts
        if ((index < 0) | (index >= field.sizes)).any():
            raise UsageError(f"{key} is outside its {field.sizes} values from {field.starts}")
    return converted


def _checked_mask(values: Array, spec: EnvSpec) -> Array:
    assert spec.choices
    mask = values.astype(bool, order="C")
    empty = ~np.logical_or.reduceat(mask, spec.choices.offsets, axis=1).all(axis=1)
    if empty.any():
        raise UsageError(f"the mask of observation {empty.argmax()} allows no action")
    return mask
