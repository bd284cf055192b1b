"""The shape and dtype of each argument of `add`.

Native code takes arrays that match as they are, and calls `conform` for anything else.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastrl.buffers.convert import as_array, as_plain, as_rounded, refuse_tuple_of_arrays
from fastrl.spec import Array


@dataclass(frozen=True)
class Field:
    """An array, of which `shape` is one row's. Values are converted only where nothing is lost."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def conform(self, value: Any, rows: int) -> Array:
        """`value` as a plain array [rows, *shape], or [*shape] for a single row."""
        if value is None:
            raise ValueError(f"{self.name} is missing; expected shape {(rows, *self.shape)}")
        if isinstance(value, tuple):
            refuse_tuple_of_arrays(self.name, value)
        array = self._shaped(as_array(self.name, value), rows)
        if array.dtype != self.dtype:
            self._require_convertible(array, value)
            if array.dtype.kind == self.dtype.kind == "f" and array.itemsize > self.dtype.itemsize:
                return as_rounded(self.name, array, self.dtype)
        return as_plain(array, self.dtype)

    def _shaped(self, array: Array, rows: int) -> Array:
        if (rows == 1 and array.shape == self.shape) or array.shape == (rows, *self.shape):
            return array
        raise ValueError(
            f"{self.name} has shape {array.shape}; expected {(rows, *self.shape)}, "
            f"which is {rows} row{'s' * (rows != 1)} of shape {self.shape}"
        )

    def _require_convertible(self, array: Array, given: Any) -> None:
        kinds = array.dtype.kind + self.dtype.kind
        if kinds[0] in "iu" and kinds[1] in "biuf":
            # Integers are judged by value, since their width is mostly an accident.
            with np.errstate(all="ignore"):
                converted = array.astype(self.dtype)
                changed = (converted != array) | (converted.astype(array.dtype) != array)
            if changed.any():
                raise ValueError(
                    f"{self.name} holds {array[changed][0]}, which its dtype {self.dtype} cannot"
                )
        elif not (np.can_cast(array.dtype, self.dtype) or (kinds == "ff" and _is_literal(given))):
            raise TypeError(
                f"{self.name} has dtype {array.dtype}; expected {self.dtype}. "
                "Converting could change its values, so convert it yourself"
            )


class ScalarField(Field):
    """One number per row, which may come as a column [rows, 1]."""

    def _shaped(self, array: Array, rows: int) -> Array:
        return super()._shaped(array[:, 0] if array.shape == (rows, 1) else array, rows)


class RewardField(ScalarField):
    """Any real number, rounded to float32. Native code sees to it that it is finite."""

    def _require_convertible(self, array: Array, given: Any) -> None:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self.name} has dtype {array.dtype}; expected real numbers")


class FlagField(ScalarField):
    """True or false, also as 0 or 1 of any dtype."""

    def _require_convertible(self, array: Array, given: Any) -> None:
        if array.dtype.kind not in "iuf":
            raise TypeError(f"{self.name} has dtype {array.dtype}; expected bool, or 0 and 1")
        others = array[(array != 0) & (array != 1)]
        if others.size:
            raise ValueError(f"{self.name} holds {others[0]}; expected bool, or 0 and 1")


@dataclass(frozen=True)
class FieldDict:
    """A dict of arrays."""

    name: str
    fields: dict[str, Field]

    def conform(self, value: Any, rows: int) -> dict[str, Array]:
        value = {} if value is None else value
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{self.name} is a {type(value).__name__}; "
                f"expected a dict with the keys {list(self.fields)}"
            )
        if set(value.keys()) != self.fields.keys():
            raise ValueError(
                f"{self.name} has the keys {list(value.keys())}; expected {list(self.fields)}"
            )
        return {key: field.conform(value[key], rows) for key, field in self.fields.items()}


def _is_literal(value: Any) -> bool:
    """Whether these are Python's own numbers, which have no dtype to be faithful to."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (int, float, list, tuple)
