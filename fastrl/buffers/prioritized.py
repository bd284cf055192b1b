"""Prioritized experience replay (Schaul et al. 2016), in its proportional form."""

from typing import TYPE_CHECKING, Any, Unpack

from fastrl.buffers.batch import Batch, SequenceBatch
from fastrl.buffers.convert import as_indices, as_number, as_reals, require_one_each
from fastrl.buffers.replay import ReplayBuffer
from fastrl.buffers.schema import Schema
from fastrl.buffers.settings import ReplayOptions

if TYPE_CHECKING:
    import torch


class PrioritizedReplayBuffer(ReplayBuffer):
    """A ReplayBuffer that draws in proportion to `(priority + eps) ** alpha`.

    New transitions get the largest priority seen so far, which is 1 at first.

    Args:
        alpha, eps: As in that formula. An alpha of 0 samples uniformly.
        capacity, **options: As for `ReplayBuffer`.

    Raises:
        ValueError: As `ReplayBuffer`.
    """

    _KIND = "PrioritizedReplayBuffer"
    _INDEX_BYTES = 10

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        eps: float = 1e-6,
        **options: Unpack[ReplayOptions],
    ) -> None:
        self._alpha = as_number("alpha", alpha)
        self._eps = as_number("eps", eps)
        super().__init__(capacity, **options)

    def sample(
        self,
        batch_size: int,
        *,
        beta: "float | torch.Tensor" = 0.4,
        batches: int | None = None,
        out: Batch | None = None,
        to: Any = None,
    ) -> Batch:
        """Stratified sampling: one transition from each of `batch_size` equal priority ranges.

        On a GPU, a CUDA graph can capture this call with `out=`, and `update_priorities`.

        Args:
            batch_size, batches, out, to: As for `ReplayBuffer.sample`.
            beta: The importance-sampling exponent, from 0 to 1. A CUDA graph freezes a float, but
                rereads a float32 tensor on its GPU at every replay.

        Returns:
            A `Batch`, whose `weight` is `probability ** -beta` divided by the batch's largest such
            weight.

        Raises:
            ValueError: If nothing can be drawn yet, or `out` has the wrong shapes.
        """
        if self._gpu is None or not hasattr(beta, "detach"):
            beta = as_number("beta", beta, 1)
        return self._sample(batch_size, batches, beta, out, to)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        beta: float = 0.4,
        out: SequenceBatch | None = None,
        to: Any = None,
    ) -> SequenceBatch:
        """Samples sequences. Each has the priority and weight of its first step, `id[:, 0]`.

        Args:
            batch_size, length, out, to: As for `ReplayBuffer.sample_sequences`.
            beta: As for `sample`.

        Returns:
            A `SequenceBatch`.

        Raises:
            ValueError: As `ReplayBuffer.sample_sequences`.
        """
        return self._sample_sequences(batch_size, length, as_number("beta", beta, 1), out, to)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Sets priorities. A call with a bad value writes nothing.

        Args:
            ids: A batch's `id`s. For duplicates the last priority wins. Transitions overwritten
                since sampling are ignored.
            priorities: One per id, usually the absolute TD error.

        Raises:
            ValueError: If a priority is negative or not finite. On a GPU, `check` or a later `add`
                raises this error.
        """
        if self._gpu is None:
            ids, priorities = as_indices("ids", ids), as_reals("priorities", priorities)
            require_one_each("priorities", priorities, "ids", ids)
        if self._native is None:
            raise ValueError("cannot update priorities: the buffer is empty")
        self._native.update_priorities(ids, priorities)

    def _own_settings(self) -> dict[str, Any]:
        return {"alpha": self._alpha, "eps": self._eps}

    def _native_options(self, schema: Schema) -> dict[str, Any]:
        return {"priorities": (self._alpha, self._eps)}
