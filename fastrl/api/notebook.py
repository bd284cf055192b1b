"""A live bar for a Jupyter notebook. It is plain HTML, so it needs no widgets."""

import html
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastrl.runs.progress import SECONDS_PER_FRAME, describe_progress
from fastrl.runs.run import Run


class NotebookBar:
    """Each cell that trains gets one. Outside a notebook it does nothing."""

    def __init__(self, run: Run, latest: Mapping[str, float]) -> None:
        self._run, self._latest = run, latest
        self._cell: int | None = None
        self._handle: Any = None
        self._first_step, self._seconds, self._drawn_at = run.steps, 0.0, 0.0

    @contextmanager
    def shown(self) -> Iterator[None]:
        ipython = sys.modules.get("IPython")
        shell: Any = ipython and ipython.get_ipython()
        if not hasattr(shell, "kernel"):
            yield
            return
        from IPython.display import display

        self._began = time.monotonic() - self._seconds
        if self._cell != shell.execution_count:
            self._cell = shell.execution_count
            self._handle = display(self._frame(), raw=True, display_id=True)
            shell.events.register("post_execute", self._last_frame)
        has_ended = threading.Event()
        ticker = threading.Thread(target=self._tick, args=[has_ended], daemon=True)
        ticker.start()
        try:
            yield
        finally:
            has_ended.set()
            ticker.join()
            self._seconds = time.monotonic() - self._began
            # A loop of short calls would send more frames than Jupyter lets through.
            if time.monotonic() - self._drawn_at >= SECONDS_PER_FRAME:
                self._draw()

    def _tick(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(SECONDS_PER_FRAME):
            self._seconds = time.monotonic() - self._began
            self._draw()

    def _last_frame(self) -> None:
        sys.modules["IPython"].get_ipython().events.unregister("post_execute", self._last_frame)
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._handle.update(self._frame(), raw=True)

    def _frame(self) -> dict[str, str]:
        steps, total = self._run.steps, self._run.config.steps
        taken = steps - self._first_step
        text = describe_progress(steps, total, self._latest, taken=taken, seconds=self._seconds)
        bar = f'<progress value="{steps}" max="{total}"></progress>'
        return {"text/html": f"{bar} <samp>{html.escape(text)}</samp>", "text/plain": text}
