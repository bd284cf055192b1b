"""Carries a learner's weights to whoever acts with them: the host, a thread or another process."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fastrl.cuda.placement import HOST, Operand, Placement
from fastrl.nets.critic import CriticMemory
from fastrl.nets.policy import Policy


def tensors_of(*modules: nn.Module) -> list[Tensor]:
    return [
        each.detach() for module in modules for each in (*module.parameters(), *module.buffers())
    ]


class Weights:
    """Tensors that travel as one vector of bytes, which is an operand of `via`."""

    def __init__(self, tensors: Iterable[Tensor], via: Placement = HOST) -> None:
        # With the widest dtypes first, each tensor's bytes are aligned.
        ordered = sorted(tensors, key=lambda tensor: -tensor.element_size())
        sizes = [tensor.nbytes for tensor in ordered]
        # From these, copies into pinned memory queue up behind an update, and need one wait.
        self._gpus = {tensor.device for tensor in ordered if tensor.is_cuda and via.is_host}
        staging = torch.empty(
            sum(sizes), dtype=torch.uint8, device=via.device, pin_memory=bool(self._gpus)
        )
        self._via, self._bytes = via, via.operand(staging)
        self._pairs = [
            (tensor.detach(), piece.view(tensor.dtype).view(tensor.shape))
            for tensor, piece in zip(ordered, staging.split(sizes), strict=True)
            if tensor.numel()
        ]

    def pack(self) -> Operand:
        """A copy of their present values. This waits for a GPU's queued updates."""
        for tensor, staged in self._pairs:
            staged.copy_(tensor, non_blocking=bool(self._gpus))
        for gpu in self._gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return self._via.concatenate([self._bytes])

    def load(self, packed: Operand) -> None:
        self._bytes[:] = packed
        for tensor, staged in self._pairs:
            tensor.copy_(staged)


class PolicyCopy:
    """`policy` follows the original's weights and statistics, version by version, as do `critics`.

    It is the original itself, unless it must be on the host and that is not, or it is
    `concurrent`: then the learner's thread publishes, and the actor's catches up between batches.
    """

    def __init__(
        self,
        original: Policy,
        critics: CriticMemory | None = None,
        *,
        on_host: bool = True,
        concurrent: bool = False,
    ) -> None:
        place = HOST if on_host else original.place
        originals = original, critics or CriticMemory()
        (self.policy, self.critics), self.version = originals, -1
        if concurrent or place is not original.place:
            self.policy, self.critics = copy.deepcopy(originals)
            place.adopt(self.policy, self.critics)
        self._source, self._own = (
            Weights([] if self.policy is original else tensors_of(*each), place)
            for each in (originals, (self.policy, self.critics))
        )
        self._published: tuple[int, Operand] = -1, None

    @property
    def is_current(self) -> bool:
        return self.version == self._published[0]

    def publish(self) -> None:
        """Offers the original's present weights as the next version, counted from 0."""
        self._published = self._published[0] + 1, self._source.pack()

    def catch_up(self) -> None:
        version, packed = self._published
        if version != self.version:
            self._own.load(packed)
            self.version = version

    def refresh(self) -> None:
        self.publish()
        self.catch_up()
