"""Keeps the threads of a cheap pool on the core of the thread that steps it.

A pool has a worker, and a thread that allocates each step's arrays. For an env whose step takes a
microsecond, waking them on another core, and fetching what they wrote there, is most of the cost.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastrl import _core

_OWN_NAME, _THREADS = Path("/proc/thread-self/comm"), Path("/proc/self/task")
_NICEST = 19
_numbers = itertools.count()


class NearbyThreads:
    """The caller itself is never pinned, so the system stays free to spread runs over the cores."""

    def __init__(self, *, lasts: bool) -> None:
        """A pool that `lasts` is made once for a whole run."""
        self._lasts = lasts
        self._ids: list[int] = []
        self._core = -1

    @contextmanager
    def adopting(self, workers: int) -> Iterator[None]:
        """Takes those that the block starts, in place of any others. The workers start last."""
        # A thread inherits its maker's name, which tells it from those that others start meanwhile.
        usual, name = _name_in(_OWN_NAME), f"pool {next(_numbers)}".encode()
        self._ids, self._core = [], -1
        _rename(name)
        try:
            yield
        finally:
            _rename(usual)
        self._ids = [
            int(each.parent.name) for each in _THREADS.glob("*/comm") if _name_in(each) == name
        ]
        for each in self._ids:
            with suppress(OSError):  # Waking them then does not interrupt the caller.
                os.sched_setscheduler(each, os.SCHED_BATCH, os.sched_param(0))
        # A pool that finds no arrays ready makes them itself, which is quicker than a switch to its
        # allocator. But on busy cores, closing then waits for the allocator's rare turn.
        for allocator in self._ids[:-workers] if self._lasts else ():
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, allocator, _NICEST)

    def follow(self) -> None:
        """Before the pool is sent a step."""
        if (core := _core.current_core()) != self._core:
            self._core = core
            for each in self._ids:
                with suppress(OSError):  # A sandbox may forbid it, which costs only time.
                    os.sched_setaffinity(each, [core])

    # Before that step is received. Were the caller to sleep, it would wake on an idle core.
    let_run = staticmethod(os.sched_yield)


def _name_in(path: Path) -> bytes:
    with suppress(OSError):  # The thread may have ended.
        return path.read_bytes().removesuffix(b"\n")
    return b""


def _rename(name: bytes) -> None:
    with suppress(OSError):
        _OWN_NAME.write_bytes(name)
