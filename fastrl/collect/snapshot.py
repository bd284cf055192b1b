"""A copy of the policy that stands still while the learner changes the original."""

import copy

import torch

from fastrl.collect.host_copy import acts_on_host, tensors_of
from fastrl.cuda.placement import HOST
from fastrl.nets.policy import Policy


class Snapshot:
    """The learner's thread publishes, and the actor's catches up between two batches."""

    def __init__(self, original: Policy) -> None:
        self.policy = copy.deepcopy(original)
        if acts_on_host(original):
            HOST.adopt(self.policy)
        self._sources, self._own = tensors_of(original), tensors_of(self.policy)
        self._published: tuple[int, list[torch.Tensor]] = -1, []
        self.version = -1

    @property
    def is_current(self) -> bool:
        return self.version == self._published[0]

    def publish(self) -> None:
        """Offers the original's weights and statistics as the next version, counted from 0."""
        pairs = zip(self._sources, self._own, strict=True)
        copies = [source.to(own.device, copy=True) for source, own in pairs]
        self._published = self._published[0] + 1, copies

    def catch_up(self) -> None:
        version, tensors = self._published
        if version != self.version:
            for own, tensor in zip(self._own, tensors, strict=True):
                own.copy_(tensor)
            self.version = version
