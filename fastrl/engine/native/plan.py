"""A step as one native call: recorded, lowered to instructions, simplified and assembled."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrl.engine.capture import (
    Capture,
    CaptureError,
    capture,
    is_recording,
    require_on,
    restoring,
)
from fastrl.engine.native.assembly import Part, assemble
from fastrl.engine.views import leaves
from fastrl.torch_state import undoing_draws

logger = logging.getLogger(__name__)

_MOST_THREADS = 1024
_PROFILE_SECONDS = 0.2
_PROFILE_ROWS = 12
_address_of = Tensor.data_ptr


class Plan:
    """Does what `step` does, on torch's number of threads. Planning changes no tensor.

    With `keep_result`, each call refills `result` with what `step` returns. A caller that
    gives `private` vouches that nothing moves those tensors or the result, which saves checks.
    """

    def __init__(
        self,
        step: Callable[[], Any],
        name: str,
        *,
        keep_result: bool = False,
        private: list[Tensor] | None = None,
    ) -> None:
        self.name = name
        self._step = step
        began = time.perf_counter()
        captured = capture(step, keep_result=keep_result, keep_loops=True)
        self.result = captured.result
        trusted = () if private is None else leaves(Tensor, (private, self.result))
        self._private = {tensor.untyped_storage() for tensor in trusted}
        self._plan(captured, began)

    def run(self) -> None:
        if is_recording():  # It becomes part of the step that calls it.
            return self._step_into_result()
        if list(map(_address_of, self._anchors)) != self._addresses:  # `is_current`, less a call.
            self._follow_moves()
        for stage in self._stages:
            stage()
        return None

    __call__ = run

    def run_unchecked(self) -> None:
        """For a caller that has just seen `is_current`."""
        for stage in self._stages:
            stage()

    @property
    def is_current(self) -> bool:
        """A tensor's memory can move, as `share_memory_` and assigning to `.data` make it."""
        return list(map(_address_of, self._anchors)) == self._addresses

    def _follow_moves(self) -> None:
        if not self.is_current:
            began = time.perf_counter()
            self._plan(capture(self._step_into_result, keep_loops=True), began)

    def _step_into_result(self) -> None:
        fresh_result = self._step()
        for own, fresh in zip(
            *(leaves(Tensor, x) for x in (self.result, fresh_result)), strict=False
        ):
            own.copy_(fresh.detach())

    @torch.inference_mode(False)  # Or what it makes could not be written to outside that mode.
    def _plan(self, captured: Capture, began: float) -> None:
        require_on(torch.device("cpu"), captured)
        self._written = _written_tensors(captured)
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        self._assembly = assemble(captured.calls, threads)
        self._stages = self._assembly.stages
        lasting = {
            view.buffer: view.buffer.tensor for call in captured.calls for view in call.views
        }
        lasting |= zip(captured.buffers, captured.anchors, strict=True)
        self._anchors = [
            anchor
            for buffer, anchor in lasting.items()
            if anchor is not None
            and not buffer.is_constant
            and anchor.untyped_storage() not in self._private
        ]
        self._addresses = list(map(_address_of, self._anchors))
        self._seconds = time.perf_counter() - began
        level = logging.WARNING if os.environ.get("FASTRL_PROFILE") else logging.DEBUG
        if logger.isEnabledFor(level):
            self._stages = [partial(self._log_report, level), *self._stages]

    def _log_report(self, level: int) -> None:
        """At the first call. Until then a batch is zeros, which matmuls skip."""
        self._stages = self._assembly.stages
        logger.log(level, "%s", self.report())

    def touches(self, tensor: Tensor) -> bool:
        return any(each.untyped_storage() is tensor.untyped_storage() for each in self._anchors)

    def writes(self, tensor: Tensor) -> bool:
        return any(each.untyped_storage() is tensor.untyped_storage() for each in self._written)

    @property
    def fallbacks(self) -> Counter[str]:
        """How often each call hands each operation to torch."""
        firsts = (part.instructions[0] for part in self._assembly.parts)
        return Counter(first.source for first in firsts if first.calls_torch)

    def report(self) -> str:
        """What each part costs, and which are torch's. This times them, and undoes their work."""
        self._follow_moves()
        parts, seconds, counts = self._assembly.parts, Counter[str](), Counter[str]()
        for part, least in zip(parts, self._time_parts(), strict=True):
            seconds[_label(part)] += least  # type: ignore[assignment]
            counts[_label(part)] += 1
        total = sum(seconds.values())
        lines = [
            f"{self.name}: {total * 1e6:,.0f} µs in {len(parts)} parts, of which "
            f"{self.fallbacks.total()} call torch; {self._assembly.nbytes / 1e6:,.1f} MB; "
            f"planned in {self._seconds:.2f} s"
        ]
        for rank, (label, own) in enumerate(seconds.most_common()):
            if rank < _PROFILE_ROWS or label.startswith("torch"):
                lines.append(
                    f"{own * 1e6:12,.1f} µs {own / total:4.0%} {counts[label]:4} x {label}"
                )
        return "\n".join(lines)

    def _time_parts(self) -> list[float]:
        """The least of several calls, each with about half a microsecond of Python in it."""
        parts, deadline = self._assembly.parts, time.perf_counter() + _PROFILE_SECONDS
        least = [float("inf")] * len(parts)
        for rounds in itertools.count():
            if rounds > 1 and time.perf_counter() > deadline:
                break
            with restoring(self._written), undoing_draws():
                for n, part in enumerate(parts):
                    began = time.perf_counter()
                    part.run()
                    least[n] = min(least[n], time.perf_counter() - began)
        return least


def _label(part: Part) -> str:
    first = part.instructions[0]
    names = list(dict.fromkeys(each.source for each in part.instructions))
    names += [first.activation + "_backward" * first.is_backward] * (first.activation != "none")
    shapes = [
        view.shape for view in (first.reads[:2] if first.kernel == "matmul" else first.writes)
    ]
    shapes = [] if first.call and not first.calls_torch else shapes  # A scan's are only bytes.
    where = "torch " if first.calls_torch else "native"
    return f"{where} {', '.join(names)} {' '.join(str(list(shape)) for shape in shapes)}"


def _written_tensors(captured: Capture) -> list[Tensor]:
    """Refuses two storages over the same memory, of which the plan would know nothing."""
    written = {view.buffer for call in captured.calls for view in call.written}
    spans = [
        (buffer.tensor.data_ptr(), buffer.tensor.data_ptr() + buffer.nbytes, buffer in written)
        for buffer in captured.buffers
        if buffer.tensor is not None and buffer.nbytes
    ]
    reached = written_upto = 0
    for start, end, is_written in sorted(spans):
        if start < (reached if is_written else written_upto):
            raise CaptureError("it writes to a NumPy array that two separate tensors show")
        reached, written_upto = max(reached, end), max(written_upto, end * is_written)
    return [buffer.tensor for buffer in written if buffer.tensor is not None]
