"""From what callers pass to what native code takes, or to an error that names the argument."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from fastrl.spec import Array

LARGEST_COUNT = 2**31 - 1

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def as_count(name: str, value: Any) -> int:
    """A positive integer. Whole floats such as 1e6 pass too."""
    if type(value) is int and 0 < value <= LARGEST_COUNT:
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected a positive integer")
    if not 0 < operator.index(value) <= LARGEST_COUNT:
        raise ValueError(f"{name} is {value}; expected an integer from 1 to {LARGEST_COUNT:,}")
    return operator.index(value)


def as_number(name: str, value: Any, largest: float = math.inf) -> float:
    """A finite number from 0 to `largest`."""
    if type(value) is float and 0 <= value < largest:
        return value
    try:
        finite = math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} is {value!r}; expected a number") from None
    if not (finite and 0 <= value <= largest):
        bounds = ">= 0" if largest == math.inf else f"from 0 to {largest:g}"
        raise ValueError(f"{name} is {value}; expected a finite number {bounds}")
    return float(value)


def as_array(name: str, value: Any) -> Array:
    """An array, list, scalar or tensor as an array of plain data, with no copy where possible."""
    try:
        if type(value) is not np.ndarray and hasattr(value, "detach"):
            value = value.detach().cpu()
            if value.is_floating_point() and value.element_size() < 4:
                value = value.half() if str(value.dtype) == "torch.float16" else value.float()
            return value.numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # The last is torch's.
        raise ValueError(f"{name} is not one array: {error}") from None
    if array.dtype.kind == "O":
        raise TypeError(f"{name} is a {type(value).__name__} of objects; expected numbers")
    return array


def refuse_tuple_of_arrays(name: str, value: Any) -> None:
    """A vector env's Tuple space gives an array per part, which NumPy would take for the rows."""
    if not isinstance(value, tuple):
        return
    for part in value:
        refuse_tuple_of_arrays(name, part)
        if getattr(part, "ndim", 0):
            raise TypeError(
                f"{name} is a tuple of arrays, which could be its rows or the parts of a Tuple "
                "space; pass parts as a dict or as np.stack(parts, axis=1), and rows as one array"
            )


def as_rounded(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """In another dtype, unless a finite value would become infinite there."""
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return array.astype(dtype, order="C")
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        largest = finite[np.abs(finite).argmax()]
        raise ValueError(f"{name} holds {largest}, which overflows its dtype {dtype}") from None


def as_plain(array: Array, dtype: np.dtype[Any]) -> Array:
    """Contiguous, aligned and of this dtype."""
    return array.astype(dtype, order="C", copy=not array.flags.aligned)


def as_indices(name: str, value: Any) -> Array:
    """Plain int64, in the shape given."""
    if type(value) is np.ndarray and value.dtype is _INT64 and value.flags.carray:
        return value
    array = as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers")
    return as_plain(array, _INT64)


def as_reals(name: str, value: Any) -> Array:
    """Plain float32 or float64, in the shape given."""
    if type(value) is np.ndarray and value.dtype is _FLOAT32 and value.flags.carray:
        return value
    return as_plain(as_numbers(name, value), _FLOAT64)


def as_numbers(name: str, value: Any) -> Array:
    """Bools, integers or floats, in the dtype given."""
    array = as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers")
    return array


def require_one_each(name: str, values: Any, indices_name: str, indices: Any) -> None:
    """Accepts the shape of `indices` or their flat length, also with a last axis of 1."""
    if values.shape == indices.shape:
        return
    shape, size = tuple(indices.shape), math.prod(indices.shape)
    if values.shape not in ((*shape, 1), (size,), (size, 1)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected {shape}, like {indices_name}"
        )
