"""Time-major storage for the latest steps of on-policy algorithms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl.buffers.convert import (
    as_count,
    as_numbers,
    as_rounded,
    refuse_tuple_of_arrays,
)
from fastrl.buffers.memory import require_memory
from fastrl.spec import Array


class RolloutBuffer:
    """`horizon` steps of `num_envs` environments, in arrays [T, N, ...] that are allocated once.

    Fields are named by the caller, and each is an array or a dict of arrays. `rollout[name]` is a
    field's storage. Not thread-safe.

    Args:
        horizon, num_envs: T and N.
        example: A dict like the keywords of one `add`, which sets the shapes and dtypes. By default
            the first `add` sets them.

    Attributes:
        full: Whether it holds `horizon` steps.

    Raises:
        MemoryError: If the arrays would not fit in memory.
    """

    def __init__(
        self, horizon: int, num_envs: int = 1, *, example: Mapping[str, Any] | None = None
    ) -> None:
        self.horizon = as_count("horizon", horizon)
        self.num_envs = as_count("num_envs", num_envs)
        self._steps = 0
        self._fields: dict[str, Any] = {} if example is None else self._allocate(example)

    def __len__(self) -> int:
        """Steps added since the last `clear`."""
        return self._steps

    @property
    def full(self) -> bool:
        return self._steps == self.horizon

    def add(self, **step: Any) -> None:
        """Appends one step.

        Args:
            **step: For each field, a row per environment.

        Raises:
            ValueError: If the buffer is full, or a field's name or shape differs from the buffer's.
            TypeError: If a value does not fit its field's dtype.
        """
        if self._steps == self.horizon:
            raise ValueError(f"the rollout already holds its {self.horizon} steps; call clear()")
        fields = self._fields or self._allocate(step)
        _write(fields, step, self._steps, "")
        self._fields = fields
        self._steps += 1

    def clear(self) -> None:
        """Starts the next rollout, in the same arrays."""
        self._steps = 0

    def mark_full(self) -> None:
        """Marks the buffer as full, for callers that write directly into its storage."""
        self._steps = self.horizon

    def __getitem__(self, name: str) -> Any:
        """A field's storage, [horizon, N, ...]. Only its first `len(self)` steps are current."""
        if name not in self._fields:
            raise KeyError(f"the rollout has no field {name!r}, only {list(self._fields)}")
        return self._fields[name]

    def flat(self, name: str) -> Any:
        """A field with its first two axes joined. Step t of env n is row t * N + n.

        Args:
            name: The field's name.

        Returns:
            A view of the storage, [horizon * N, ...].

        Raises:
            KeyError: If there is no such field.
        """
        return _merge_leading_axes(self[name])

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    def arrays(self) -> list[Array]:
        """The storage of every field, in one order for all rollouts that have the same fields."""
        return _leaves(self._fields)

    def minibatches(self, size: int, rng: np.random.Generator) -> Array:
        """Row indices for one shuffled pass over the stored steps, in equal-sized minibatches.

        Args:
            size: The maximum minibatch size. If the rows do not divide evenly, a few appear twice.
            rng: A NumPy generator.

        Returns:
            int64 [minibatches, rows], to index `flat`.

        Raises:
            ValueError: If the rollout is empty.
        """
        if not hasattr(rng, "permutation"):
            raise TypeError(f"rng is {rng!r}; expected a generator, from np.random.default_rng")
        total = self._steps * self.num_envs
        if total == 0:
            raise ValueError("the rollout is empty; call add() first")
        count = math.ceil(total / as_count("size", size))
        return np.resize(rng.permutation(total), (count, math.ceil(total / count)))

    def _allocate(self, example: Mapping[str, Any]) -> dict[str, Any]:
        rows = _as_rows(example, self.num_envs, "")
        step_bytes = sum(leaf.nbytes for leaf in _leaves(rows))
        require_memory(self.horizon * step_bytes, f"a rollout of {self.horizon:,} steps")
        return _zeros(rows, self.horizon)


def _as_field(name: str, value: Any) -> Array:
    refuse_tuple_of_arrays(name, value)
    return as_numbers(name, value)


def _as_rows(step: Mapping[str, Any], num_envs: int, prefix: str) -> dict[str, Any]:
    if not step:
        raise ValueError(f"{prefix.removesuffix('.') or 'a step'} has no fields")
    rows: dict[str, Any] = {}
    for key, value in step.items():
        if isinstance(value, Mapping):
            rows[key] = _as_rows(value, num_envs, f"{prefix}{key}.")
            continue
        array = _as_field(f"{prefix}{key}", value)
        if key == "reward" and array.dtype.kind != "f":  # A first reward of 0 is a real number too.
            array = array.astype(np.float32)
        if num_envs == 1 and array.shape[:1] != (1,):
            array = array[None]
        if array.shape[:1] != (num_envs,):
            raise ValueError(
                f"{prefix}{key} has shape {array.shape}; expected a row for each of {num_envs} envs"
            )
        rows[key] = array
    return rows


def _leaves(field: Any) -> list[Array]:
    if isinstance(field, dict):
        return [leaf for part in field.values() for leaf in _leaves(part)]
    return [field]


def _zeros(rows: Any, horizon: int) -> Any:
    if isinstance(rows, dict):
        return {key: _zeros(part, horizon) for key, part in rows.items()}
    return np.zeros((horizon, *rows.shape), rows.dtype)


def _merge_leading_axes(field: Any) -> Any:
    if isinstance(field, dict):
        return {key: _merge_leading_axes(part) for key, part in field.items()}
    return field.reshape(field.shape[0] * field.shape[1], *field.shape[2:])


def _write(fields: dict[str, Any], step: Any, time: int, prefix: str) -> None:
    if not isinstance(step, dict | Mapping) or step.keys() != fields.keys():
        came = list(step) if isinstance(step, Mapping) else type(step).__name__
        raise ValueError(
            f"{prefix.removesuffix('.') or 'add'} needs the fields {list(fields)}, not {came}"
        )
    for key, storage in fields.items():
        value = step[key]
        if type(storage) is dict:
            _write(storage, value, time, f"{prefix}{key}.")
        elif (
            type(value) is np.ndarray
            and value.dtype is storage.dtype
            and value.shape == storage.shape[1:]
        ):
            storage[time] = value
        else:
            storage[time] = _converted(f"{prefix}{key}", value, storage)


def _converted(name: str, value: Any, storage: Array) -> Array:
    array, shape = _as_field(name, value), storage.shape[1:]
    if shape not in (array.shape, (1, *array.shape)):
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    converted = as_rounded(name, array, storage.dtype)
    if storage.dtype.kind != "f" and not np.array_equal(converted, array):
        raise TypeError(f"{name} holds {array.dtype} values that its {storage.dtype} cannot keep")
    return converted
