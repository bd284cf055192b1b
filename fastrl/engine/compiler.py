"""Chooses how an update runs: planned for the native kernels, compiled by torch, or eagerly."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from fastrl.config.base import CPU_MODES, CompileMode
from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.engine.capture import Capture, CaptureError, capture, require_on, restoring
from fastrl.engine.inductor import InductorError, ahead_of_time, just_in_time
from fastrl.engine.internals import MissingInternalError
from fastrl.engine.native.plan import Plan
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.cuda.devices import Device
Update: TypeAlias = Callable[[], Any]
StepWrapper: TypeAlias = Callable[[Update], None]  # Calls the update, between kernels of fastrl's.

# Inductor takes about a minute for this many, and ever longer for each further one.
_MOST_CALLS_TO_FUSE = 1500

logger = logging.getLogger(__name__)


def unfused(captured: Capture) -> Update:
    """The recorded operations, one after another."""
    return partial(captured.graph, *captured.inputs)


class Graph:
    """Replays `work` as one CUDA graph. `compiled` is the part of it that torch runs.

    `compiled` holds its backward pass as plain operations, so autograd and its threads take no
    part in a capture.
    """

    def __init__(
        self,
        gpu: "Device",
        captured: Capture,
        compiled: Callable[[], Any],
        work: Callable[[], Any],
        on_failure: Callable[[Exception], None],
    ) -> None:
        """If recording fails and `on_failure` returns, `work` is called as it is."""
        self._gpu = gpu
        self._on_failure = on_failure
        # A graph knows only addresses. These keep its tensors alive.
        self._captured, self._compiled, self._work = captured, compiled, work
        self._replay: Callable[[], None] | None = None

    def record(self) -> Callable[[], None]:
        """Changes no tensor. The first call does this if nobody has."""
        try:
            self._replay = self._gpu.capture(self._work, warm_up=self._rehearse)
        except RuntimeError as error:
            self._on_failure(error)
            self._replay = self._work
        return self._replay

    def __call__(self) -> None:
        (self._replay or self.record())()

    def _rehearse(self) -> None:
        with restoring(self._captured.inputs):
            self._compiled()


class Compiler:
    """Compiles a run's updates in one mode.

    `auto` is `native` on the host and `jit` on a GPU where that works, else `off`.
    """

    def __init__(self, mode: CompileMode, place: Placement = HOST) -> None:
        if mode in CPU_MODES and not place.is_host:
            raise UsageError(f"compile {mode} is for the CPU; on a GPU use auto, jit or off")
        self.mode = ("native" if place.is_host else "jit") if mode == "auto" else mode
        self._may_fall_back = mode == "auto"
        self._place = place

    def __call__(self, update: Callable[[], None], wrapper: StepWrapper | None = None) -> Update:
        """A call that does what `update` does. Compiling itself changes no tensor.

        `update` must run the same operations on the same tensors each time: Python values and
        branches are fixed as they are now. `wrapper` is for a GPU, and joins the update's graph.
        """
        eager = partial(wrapper, update) if wrapper else update
        if self.mode == "off":
            return eager
        try:
            if self.mode == "native":
                return Plan(update, "The update")
            captured = capture(update)
            if isinstance(self._place, OnDevice):
                return self._as_graph(captured, self._place, wrapper)
            return ahead_of_time(captured) if self.mode == "aot" else just_in_time(captured)
        except (CaptureError, InductorError, MissingInternalError) as error:
            self._do_without("compiling", error)
            self.mode = "off"
            return eager

    def _as_graph(self, captured: Capture, place: OnDevice, wrapper: StepWrapper | None) -> Update:
        require_on(place.device, captured)
        compiled = self._fused_if_quick(captured)
        work = partial(wrapper, compiled) if wrapper else compiled
        on_failure = partial(self._do_without, "a CUDA graph")
        graph = Graph(place.gpu, captured, compiled, work, on_failure)
        if wrapper:  # That draws from a buffer, so it cannot be recorded while that is empty.
            place.unrecorded.append(graph.record)
        else:
            graph.record()
        return graph

    def _fused_if_quick(self, captured: Capture) -> Update:
        if self._may_fall_back and (count := len(captured.calls)) > _MOST_CALLS_TO_FUSE:
            logger.warning(
                "The update runs without fused kernels, because compiling its %s operations "
                "would take minutes; --compile jit does that.",
                f"{count:,}",
            )
            return unfused(captured)
        try:
            return just_in_time(captured)
        except InductorError as error:
            self._do_without("fused kernels", error)
            return unfused(captured)

    def _do_without(self, what: str, error: Exception) -> None:
        """A mode that was asked for by name never falls back."""
        if not self._may_fall_back:
            raise UsageError(
                f"the update cannot be compiled: {error}; use --compile off"
            ) from error
        logger.warning("The update runs without %s, which is slower, because %s.", what, error)
