"""The structure under prioritized replay, for sampling schemes of one's own."""

from typing import Any

import numpy as np

from fastrl import _replay
from fastrl.buffers.convert import as_count, as_indices, as_reals, require_one_each
from fastrl.buffers.memory import require_memory
from fastrl.spec import Array


class SumTree:
    """`capacity` non-negative values, all 0 at first, searchable by their running sum.

    Each index or mass costs O(log capacity). A call that raises leaves the tree as it was.
    Any threads may share a tree.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = as_count("capacity", capacity)
        require_memory(10 * self._capacity, f"a sum tree of capacity {self._capacity:,}")
        self._native = _replay.SumTree(self._capacity)

    def __len__(self) -> int:
        return self._capacity

    @property
    def total(self) -> float:
        return self._native.total()

    def __getitem__(self, indices: Any) -> Any:
        """The float64 values at an index or an array of them."""
        indices = as_indices("indices", indices)
        return self._native.get(indices).reshape(indices.shape)[()]

    def update(self, indices: Any, values: Any) -> None:
        """Sets a value for each index. Of duplicate indices the last wins."""
        indices, values = as_indices("indices", indices), as_reals("values", values)
        require_one_each("values", values, "indices", indices)
        self._native.update(indices, values)

    def find(self, masses: Any) -> Array:
        """For each mass, the first index at which the running sum exceeds it.

        A mass of `total` or more finds the last positive value. None finds a value of 0.
        """
        masses = as_reals("masses", masses)
        return self._native.find(masses, False).reshape(masses.shape)

    def sample(self, count: int, rng: "np.random.Generator | int | None" = None) -> Array:
        """Indices in proportion to their values: one from each of `count` shares of the total."""
        count = as_count("count", count)
        fractions = (np.arange(count) + np.random.default_rng(rng).random(count)) / count
        return self._native.find(fractions, True)

    def __getstate__(self) -> tuple[Array]:
        return (self[np.arange(self._capacity)],)

    def __setstate__(self, state: tuple[Array]) -> None:
        (values,) = state
        SumTree.__init__(self, len(values))
        self.update(np.arange(len(values)), values)
