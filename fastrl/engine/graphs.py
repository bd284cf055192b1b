"""Replays a compiled update, and the kernels around it, as one CUDA graph."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastrl.engine.capture import Capture, restoring

if TYPE_CHECKING:
    from fastrl.cuda.devices import Device


class Graph:
    """Calls `work`, of which `compiled` is the part that torch runs.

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
