"""The structure under prioritized replay, for sampling schemes of one's own."""

from typing import Any

import numpy as np

from fastrl import _replay
from fastrl.buffers.convert import as_count, as_indices, as_reals, require_one_each
from fastrl.buffers.memory import require_memory
from fastrl.spec import Array


class SumTree:
    """`capacity` non-negative values, all 0 at first, searchable by their prefix sums.

    Each lookup or update costs O(log capacity). A call that raises leaves the tree unchanged.
    Thread-safe.

    Args:
        capacity: The number of values.

    Attributes:
        total: The sum of all values.

    Raises:
        MemoryError: If the tree would not fit in memory.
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
        """Sets a value for each index. Of duplicate indices the last wins.

        Args:
            indices, values: Arrays of one length.

        Raises:
            ValueError: If a value is negative or not finite.
            IndexError: If an index is out of range.
        """
        indices, values = as_indices("indices", indices), as_reals("values", values)
        require_one_each("values", values, "indices", indices)
        self._native.update(indices, values)

    def find(self, masses: Any) -> Array:
        """Searches the prefix sums. It never returns an index whose value is 0.

        Args:
            masses: The prefix sums to look up. A mass of `total` or more finds the last positive
                value.

        Returns:
            For each mass, the first index whose prefix sum exceeds it.

        Raises:
            ValueError: If all values are 0.
        """
        masses = as_reals("masses", masses)
        return self._native.find(masses, False).reshape(masses.shape)

    def sample(self, count: int, rng: "np.random.Generator | int | None" = None) -> Array:
        """Draws indices in proportion to their values, stratified over equal shares of the total.

        Args:
            count: The number of indices.
            rng: A NumPy generator, or a seed.

        Returns:
            The indices.

        Raises:
            ValueError: If all values are 0.
        """
        count = as_count("count", count)
        fractions = (np.arange(count) + np.random.default_rng(rng).random(count)) / count
        return self._native.find(fractions, True)

    def __getstate__(self) -> tuple[Array]:
        return (self[np.arange(self._capacity)],)

    def __setstate__(self, state: tuple[Array]) -> None:
        (values,) = state
        SumTree.__init__(self, len(values))
        self.update(np.arange(len(values)), values)
