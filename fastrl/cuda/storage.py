"""The device memory of a replay buffer, and the pinned memory through which it is filled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.cuda.devices import Device, Wait
from fastrl.cuda.faults import FAULT

CHUNK_BYTES = 32 << 20
PACKET_BYTES = 8 << 20


def zeros(device: Device, length: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    try:
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(length, dtype=dtype, device=device.place)
    except torch.OutOfMemoryError:
        raise MemoryError(
            f"the replay buffer needs another {length * dtype.itemsize / 1e9:,.2f} GB on "
            f"{device.place}, which has no room; lower the capacity, or keep it on the CPU"
        ) from None


class Table:
    """`Table` of csrc/cuda/ring.h: rows or frames. Growing moves nothing, so graphs stay valid."""

    def __init__(self, device: Device, item_bytes: int, expected: int, most: int) -> None:
        self._device = device
        self._item_bytes = item_bytes
        chunk_items = min(CHUNK_BYTES // max(item_bytes, 1), expected // 16)
        self._chunk_bits = max(chunk_items, 1).bit_length() - 1
        self._chunks = zeros(device, self._chunks_for(most), torch.int64)  # Their addresses.
        self._num_chunks = 0
        self._blocks: list[Tensor] = []
        self.reserve(expected)

    def describe(self) -> tuple[int, int, int]:
        return self._chunks.data_ptr(), self._item_bytes, self._chunk_bits

    def reserve(self, items: int) -> None:
        first, end = self._num_chunks, self._chunks_for(items)
        if end <= first:
            return
        chunk_bytes = self._item_bytes << self._chunk_bits
        block = zeros(self._device, (end - first) * chunk_bytes)
        self._blocks.append(block)
        offsets = torch.arange(end - first, device=block.device) * chunk_bytes
        self._chunks[first:end] = block.data_ptr() + offsets
        self._num_chunks = end

    def _chunks_for(self, items: int) -> int:
        return -(-items >> self._chunk_bits)


@dataclass
class _Stage:
    packet: Tensor
    fault: Tensor  # As it was when the packet arrived.
    wait: Wait = lambda: None  # Until both copies are done.


class Uplink:
    """Two pinned packets: the host fills one while the other is on its way.

    Each transfer also brings the device's fault back, so the host learns of one without waiting.
    """

    def __init__(self, device: Device, largest_item: int, fault: Tensor) -> None:
        self._device = device
        self._fault = fault
        nbytes = PACKET_BYTES + largest_item
        self._arrived = zeros(device, nbytes)  # One is enough, as a stream keeps its order.
        with torch.inference_mode(False):
            self._next, self._last = (
                _Stage(device.pinned(nbytes), device.pinned(FAULT.size).zero_()) for _ in range(2)
            )

    def saw_fault(self) -> bool:
        """Whether the device held a fault at the last transfer but one."""
        self._next.wait()
        return any(self._next.fault.numpy().tobytes())

    def packet(self) -> Tensor:
        """Room for the host to fill."""
        self._next.wait()
        return self._next.packet

    def send(self, nbytes: int) -> int:
        """Queues a copy of the start of `packet()`, and gives its address on the device."""
        stage = self._next
        self._arrived[:nbytes].copy_(stage.packet[:nbytes], non_blocking=True)
        stage.fault.copy_(self._fault, non_blocking=True)
        stage.wait = self._device.mark()
        self._next, self._last = self._last, stage
        return self._arrived.data_ptr()
