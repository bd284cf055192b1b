"""Where a learner's tensors live, and how host arrays reach them.

On the host, an array and its tensor are the same memory and nothing is ever sent. On a GPU, all
transfers and updates are queued on one stream, so each sees the work that was queued before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.spec import Array

if TYPE_CHECKING:
    from fastrl.cuda.devices import Device, Wait

# What arithmetic between updates works on: an array on the host, where NumPy is quicker than torch,
# and a tensor on a GPU. mypy cannot tell that two operands are always of one kind.
Operand: TypeAlias = Any

_MOST_FOR_DATA = 0.6  # Of a GPU's free memory. The rest is for updates, and episodes' first frames.


def on_host(values: Array | Tensor) -> Array:
    """This waits for a GPU, if that is where they are."""
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


class Feed:
    """Write to `array`, then `send`, and an update finds the values in `tensor`."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.array)

    def send(self) -> None:
        """`array` may be changed again as soon as this returns."""


class Placement:
    """The host. `OnDevice` has the same methods for a GPU."""

    is_host = True
    device = torch.device("cpu")
    # Each records a CUDA graph that had to wait until its replay buffer held something.
    unrecorded: Sequence[Callable[[], object]] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def adopt(self, *modules: nn.Module) -> None:
        """Moves networks here, once all are made and before their optimizers are.

        They start on the host, so a seed gives the same first weights on every device.
        """
        for module in modules:
            parts = [part for part in module.modules() if isinstance(part, Placed)]
            kept = [(p, name, getattr(p, name)) for p in parts for name in p.host_buffers]
            module.to(self.device)
            for recurrent in module.modules():
                if isinstance(recurrent, nn.RNNBase) and not self.is_host:
                    # With cuDNN it would move the weights out of their optimizer's flat vector.
                    vars(recurrent)["flatten_parameters"] = _do_nothing
            for part in parts:
                part.place = self
            for part, name, buffer in kept:
                setattr(part, name, buffer)

    def feed(self, array: Array) -> Feed:
        return Feed(array)

    def tensor(self, array: Array) -> Tensor:
        """The array's present values, for a single use."""
        return torch.from_numpy(array)

    def write(self, tensor: Tensor, array: Array) -> None:
        tensor.numpy()[:] = array

    def read(self, tensor: Tensor) -> Array:
        """This waits for a GPU."""
        return tensor.numpy()

    def operand(self, values: Array | Tensor) -> Operand:
        return values if isinstance(values, np.ndarray) else values.numpy()

    def concatenate(self, operands: list[Operand]) -> Operand:
        return np.concatenate(operands)

    def check(self) -> None:
        """Makes the checks that were put off because they wait for a GPU."""

    def record_graphs(self) -> None:
        """Those that are `unrecorded`. No other thread may use the GPU meanwhile."""


def _do_nothing() -> None:
    pass


HOST = Placement()


class Placed(nn.Module):
    """A module that exchanges arrays with the host, and so must know where it has been moved."""

    place = HOST
    host_buffers: tuple[str, ...] = ()  # These stay behind.


class OnDevice(Placement):
    is_host = False

    def __init__(self, gpu: "Device", sharers: int = 1) -> None:
        """`sharers` counts the runs that use this GPU side by side."""
        self.gpu = gpu
        self.device = gpu.place
        self._sharers = sharers
        self.unrecorded: list[Callable[[], object]] = []
        self.deferred_checks: list[Callable[[], None]] = []

    def feed(self, array: Array) -> Feed:
        return _StagedFeed(array, self)

    def tensor(self, array: Array) -> Tensor:
        tensor = torch.empty(array.shape, dtype=_dtype_of(array), device=self.device)
        self.write(tensor, array)
        return tensor

    def write(self, tensor: Tensor, array: Array) -> None:
        # Torch's allocator does not hand out pinned memory again until its copy is done.
        stage = self.pinned_like(tensor)
        stage.numpy()[...] = array
        tensor.copy_(stage, non_blocking=True)

    def read(self, tensor: Tensor) -> Array:
        return self.read_later(tensor)()

    def read_later(self, tensor: Tensor) -> Callable[[], Array]:
        """Queues a copy, and gives a function that waits for only that."""
        stage = self.pinned_like(tensor).copy_(tensor, non_blocking=True)
        wait = self.gpu.mark()

        def result() -> Array:
            wait()
            return stage.numpy().copy()

        return result

    def pinned_like(self, tensor: Tensor) -> Tensor:
        return self.gpu.pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)

    def operand(self, values: Array | Tensor) -> Operand:
        return self.tensor(values) if isinstance(values, np.ndarray) else values

    def concatenate(self, operands: list[Operand]) -> Operand:
        return torch.cat(operands)

    def check(self) -> None:
        for check in self.deferred_checks:
            check()

    def record_graphs(self) -> None:
        while self.unrecorded:
            self.unrecorded.pop()()

    def room_for_data(self) -> float:
        """Bytes for a buffer or a rollout. Runs that start together all see the same free ones."""
        return _MOST_FOR_DATA * self.free_bytes() / self._sharers

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else math.inf


class _StagedFeed(Feed):
    """Two pinned stages: the host fills one while the other is on its way."""

    def __init__(self, array: Array, place: OnDevice) -> None:
        super().__init__(array)
        self._gpu = place.gpu
        self._tensor = torch.tensor(array).to(place.device)
        self._stages: list[tuple[Tensor, Wait]] = [
            (place.pinned_like(self._tensor), lambda: None) for _ in range(2)
        ]

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    def send(self) -> None:
        (stage, wait_until_free), other = self._stages
        wait_until_free()
        stage.numpy()[...] = self.array
        self._tensor.copy_(stage, non_blocking=True)
        self._stages = [other, (stage, self._gpu.mark())]


def _dtype_of(array: Array) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype
