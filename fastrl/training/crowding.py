"""Keeps torch's idle threads from spinning while a run has to share its cores.

They spin for milliseconds, which is quickest on free cores. On shared ones, each run's threads wait
for others that the spinning keeps off the cores, and all slow down many times over. GNU OpenMP has
no call to change that, but it stops spinning while it has more threads than there are cores.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastrl.torch_state import in_spare_thread, openmp_function

# Shares of the time for which a thread is ready to run, and has no core.
_CROWDED, _CALM = 0.35, 0.1
_SECONDS_TO_NOTICE, _SECONDS_TO_CALM_DOWN = 0.2, 5.0


@contextmanager
def sparing_crowded_cores(threads: int) -> Iterator[None]:
    """For a block in which the calling thread gives torch this many."""
    if threads == 1:
        yield
        return
    watch = _Watch()
    thread = threading.Thread(target=watch.run, name="fastrl-crowding", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watch.is_over.set()
        thread.join()


class _Watch:
    """Over the thread that makes it."""

    def __init__(self) -> None:
        self.is_over = threading.Event()
        self._statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")

    def run(self) -> None:
        with suppress(OSError):  # The system keeps no such statistics.
            while not self.is_over.is_set():
                if self._share_waited(_SECONDS_TO_NOTICE) > _CROWDED:
                    in_spare_thread(self._hold_idle_team)

    def _hold_idle_team(self) -> None:
        """A team's threads sleep after its work, until the thread that started it ends."""
        if start_team := openmp_function("GOMP_parallel"):
            no_work = ctypes.CDLL(None).getpid
            start_team(no_work, None, len(os.sched_getaffinity(0)) + 1, 0)
        with suppress(OSError):
            while self._share_waited(_SECONDS_TO_CALM_DOWN) > _CALM:
                pass

    def _share_waited(self, seconds: float) -> float:
        """Over the coming seconds; 0 as soon as the watch is over."""
        began, before = time.monotonic_ns(), self._nanoseconds_waited()
        if self.is_over.wait(seconds):
            return 0
        return (self._nanoseconds_waited() - before) / (time.monotonic_ns() - began)

    def _nanoseconds_waited(self) -> int:
        return int(self._statistics.read_text().split()[1])
