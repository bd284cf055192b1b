"""What a buffer stores: declared by the user, seen in the first `add`, or read from a file."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastrl.buffers.convert import as_array, refuse_tuple_of_arrays
from fastrl.buffers.fields import Field, FieldDict, FlagField, RewardField

_PARTS = ("obs", "action", "extras", "next_extras")
_FLOAT32, _INT64, _BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.bool_)


@dataclass(frozen=True)
class Schema:
    obs: Field | FieldDict
    action: Field | FieldDict
    extras: Field | FieldDict
    next_extras: Field | FieldDict

    @classmethod
    def declared(cls, schema: Mapping[str, Any]) -> Self:
        """From `(shape, dtype)` pairs or things with both attributes, such as Gymnasium spaces."""
        if not isinstance(schema, Mapping):
            raise TypeError(f"schema is a {type(schema).__name__}; expected a dict")
        if not {"obs", "action"} <= schema.keys() <= set(_PARTS):
            raise ValueError(
                f"schema has the keys {list(schema)}; expected obs and action, "
                "and optionally extras and next_extras"
            )
        return cls(*(_part(name, schema.get(name), _declared_field) for name in _PARTS))

    @classmethod
    def inferred(cls, step: Mapping[str, Any], rows: int) -> Self:
        """From the arguments of an `add`. A scalar reward says that they have no row axis."""
        has_row_axis = as_array("reward", step["reward"]).ndim > 0 or rows != 1

        def field(name: str, value: Any) -> Field:
            refuse_tuple_of_arrays(name, value)
            array = as_array(name, value)
            if has_row_axis and array.shape[:1] != (rows,) and (array.ndim or rows != 1):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected a first axis of {rows}: "
                    "a row for each of num_envs, or of env_ids"
                )
            return _storable_field(name, array.shape[has_row_axis:], array.dtype)

        return cls(*(_part(name, step[name], field) for name in _PARTS))

    def declaration(self) -> dict[str, Any]:
        """What `declared` takes, in types that JSON has."""

        def declare(part: Field | FieldDict) -> Any:
            if isinstance(part, FieldDict):
                return {key: declare(field) for key, field in part.fields.items()}
            return [list(part.shape), part.dtype.str]

        return {name: declare(getattr(self, name)) for name in _PARTS}

    def arguments(self) -> dict[str, Field | FieldDict]:
        """Every argument of `add` and attribute of a batch."""
        next_obs = _part("next_obs", self.declaration()["obs"], _declared_field)
        parts = [self.obs, next_obs, self.action, self.extras, self.next_extras]
        parts += [RewardField("reward", (), _FLOAT32), Field("id", (), _INT64)]
        parts += [Field(name, (), _FLOAT32) for name in ("discount", "weight")]
        flags = "terminated", "truncated", "valid", "mask"
        parts += [FlagField(name, (), _BOOL) for name in flags]
        return {part.name: part for part in parts}

    @cached_property
    def unfit_for_tensors(self) -> Field | None:
        """A field of strings, times or long doubles, if there is one."""
        fields = (field for name in _PARTS for field in fields_of(getattr(self, name)).values())
        return next((field for field in fields if field.dtype.char in "SUmMgG"), None)

    def stack_depths(self, frame_stack: int | Mapping[str, int] | None) -> list[int]:
        """How many frames each field of the observation holds: 1 if it is no stack."""
        fields = fields_of(self.obs)
        if not isinstance(frame_stack, Mapping):
            frame_stack = {} if frame_stack is None else dict.fromkeys(fields, frame_stack)
        for key, depth in frame_stack.items():
            if key not in fields:
                keys = list(fields) if isinstance(self.obs, FieldDict) else "no keys"
                raise ValueError(f"frame_stack names {key!r}, but obs has {keys}")
            if depth > 1 and fields[key].shape[:1] != (depth,):
                raise ValueError(
                    f"{fields[key].name} has rows of shape {fields[key].shape}; "
                    f"frame_stack={depth} expects {depth} frames along their first axis"
                )
        return [frame_stack.get(key, 1) for key in fields]

    def transition_bytes(self, depths: list[int]) -> int:
        """What one step within an episode takes: its row, and one new frame of each field."""
        header, frame_ids, holder_counts = 16, 8 * sum(set(depths)), 4 * len(set(depths))
        observed = zip(fields_of(self.obs).values(), depths, strict=True)
        frames = sum(field.nbytes // depth for field, depth in observed)
        parts = (self.action, self.extras, self.next_extras)
        others = sum(field.nbytes for part in parts for field in fields_of(part).values())
        return header + frame_ids + holder_counts + frames + others


def fields_of(part: Field | FieldDict) -> dict[str, Field]:
    """A plain array counts as a dict whose one key is empty."""
    return part.fields if isinstance(part, FieldDict) else {"": part}


def _part(name: str, value: Any, field: Callable[[str, Any], Field]) -> Field | FieldDict:
    if name.endswith("extras"):
        value = {} if value is None else value
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a dict of arrays")
    elif value is None or (isinstance(value, Mapping) and not len(value.keys())):
        raise ValueError(f"{name} is missing or empty; expected an array or a dict of arrays")
    if not isinstance(value, Mapping):
        return field(name, value)
    for key, entry in value.items():
        if not isinstance(key, str) or isinstance(entry, Mapping):
            raise TypeError(f"{name}[{key!r}]: expected one level of arrays under string keys")
    return FieldDict(name, {key: field(f"{name}[{key!r}]", entry) for key, entry in value.items()})


def _declared_field(name: str, entry: Any) -> Field:
    try:
        shape, dtype = (entry.shape, entry.dtype) if hasattr(entry, "dtype") else entry
        shape = (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
        valid = all(isinstance(length, numbers.Integral) and int(length) >= 0 for length in shape)
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise TypeError(f"schema gives {entry!r} for {name}; expected (shape, dtype) or a space")
    return _storable_field(name, tuple(map(int, shape)), dtype)


def _storable_field(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Field:
    if dtype.kind not in "biufcmMSU" or dtype.itemsize == 0:
        raise TypeError(
            f"{name} has dtype {dtype}; expected numbers, times or strings of a fixed width"
        )
    return Field(name, shape, np.dtype(dtype.newbyteorder("=").str))
