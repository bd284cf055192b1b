"""The device's side of a replay buffer.

The host's buffer takes the steps and decides on slots, links and shared frames. This copies what
changed to the device, which owns the random stream and the priorities, and draws the samples.
"""

import io

import torch
from torch import Tensor

from fastrl import _cuda, _replay
from fastrl.cuda import faults
from fastrl.cuda.devices import Device
from fastrl.cuda.storage import Table, Uplink, zeros

_SAVED_BYTES = 16  # `SavedState` of csrc/cuda/sampler.h: the random stream and the largest mass.
_RANDOM_BYTES = 8


class Mirror:
    """Takes its tensors on trust, and is not thread-safe: see fastrl/buffers/on_device.py."""

    def __init__(
        self,
        host: _replay.Buffer,
        device: Device,
        capacity: int,
        n_step: int,
        gamma: float,
        priorities: tuple[float, float] | None,
    ) -> None:
        self._host, self._device = host, device
        self._prioritized = priorities is not None
        self._half_sent = False
        layout = host.mirror_tables()
        # A step usually brings one new frame, and at most two whole observations.
        self._tables = [
            Table(device, nbytes, capacity, capacity * max(2 * depth, 1))
            for nbytes, depth, _ in layout
        ]
        self._item_bytes = [*(nbytes for nbytes, _, _ in layout), 0]
        self._saved = zeros(device, _SAVED_BYTES)
        self._fault = zeros(device, faults.FAULT.size)
        self._scratch = zeros(device, _cuda.SCRATCH_BYTES)
        self._nodes = zeros(device, _cuda.tree_nodes(capacity) if priorities else 0, torch.float64)
        self._claims = zeros(device, capacity if priorities else 0, torch.int32)
        self._uplink = Uplink(device, max(self._item_bytes), self._fault)
        self._kernels = _cuda.Replay(
            [table.describe() for table in self._tables],
            host.mirror_places(),
            self._saved.data_ptr(),
            self._fault.data_ptr(),
            self._scratch.data_ptr(),
            self._nodes.data_ptr() if priorities else 0,
            self._claims.data_ptr(),
            capacity,
            n_step,
            gamma,
            *(priorities or (1.0, 0.0)),
        )
        self.take_sampler()

    def catch_up(self) -> None:
        """Sends what the host has changed. If this is interrupted, the next call does it all."""
        for table, (_, _, used) in zip(self._tables, self._host.mirror_tables(), strict=True):
            table.reserve(used)
        self._half_sent, first = True, 0
        while True:
            sections, first, added = self._host.pack_changes(first, self._uplink.packet().numpy())
            if sections:
                number, count, _, items_offset = sections[-1]
                packet = self._uplink.send(items_offset + count * self._item_bytes[number])
                self._device.launch(self._kernels.apply, packet, sections, added)
            if not first:
                break
        self._host.forget_changes()
        self._half_sent = False

    def sample(self, batches: int, size: int, out: list[Tensor], beta: float | Tensor) -> None:
        """`out` is an array for each of the host's places, then reward, discount, weight, id."""
        if self._half_sent:
            self.catch_up()
        scalar = (beta.data_ptr(), 0.0) if isinstance(beta, Tensor) else (0, beta)
        addresses = [array.data_ptr() for array in out]
        self._device.launch(self._kernels.sample, batches, size, addresses, *scalar)

    def update_priorities(self, ids: Tensor, priorities: Tensor) -> None:
        if self._half_sent:
            self.catch_up()
        addresses = ids.data_ptr(), priorities.data_ptr()
        self._device.launch(self._kernels.update_priorities, *addresses, ids.numel())

    def check(self) -> None:
        """Waits for the device, and raises its fault, once."""
        if message := faults.describe(self._fault.cpu().numpy().tobytes()):
            self._fault.zero_()
            raise ValueError(message)

    def check_if_seen(self) -> None:
        """Like `check`, but only if a past transfer has shown that there is something to raise."""
        if self._uplink.saw_fault():
            self.check()

    def take_sampler(self) -> None:
        """Copies the random stream and the priorities from the host."""
        state = bytearray()
        self._host.save_sampler(state.extend)
        rest = torch.frombuffer(state, dtype=torch.uint8)
        for part in self._sampler_parts():
            part.copy_(rest[: len(part)])
            rest = rest[len(part) :]
        if self._prioritized:
            self._device.launch(self._kernels.sum_leaves)

    def return_sampler(self) -> None:
        """Waits for the device, and copies them back."""
        state = b"".join(part.cpu().numpy().tobytes() for part in self._sampler_parts())
        self._host.load_sampler(io.BytesIO(state).readinto)

    def _sampler_parts(self) -> list[Tensor]:
        if not self._prioritized:
            return [self._saved[:_RANDOM_BYTES]]
        return [self._saved, self._nodes.view(torch.uint8)[: 8 * self._host.size()]]
