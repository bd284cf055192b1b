"""Shows a run's progress: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fastrl.api import Callback, Run

_SECONDS_PER_FRAME = 0.25
_SECONDS_PER_PLAIN_LINE = 2.0


class _Display(Callback, logging.Handler):
    """Also shows the library's notices, such as that it is compiling."""

    def __init__(self, bar: Progress) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._latest: dict[str, float] = {}
        self._ended = threading.Event()
        self._ticker: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def on_start(self, run: Run) -> None:
        self._say(f"Training {run.algo} on {run.env} for {run.config.steps:,} steps in {run.path}")
        self._bar.update(self._task, total=run.config.steps, description="training")
        self._ticker = threading.Thread(target=self._tick, args=[run], daemon=True)
        self._ticker.start()

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        self._latest.update(metrics)

    def stop(self) -> None:
        self._ended.set()
        if self._ticker:
            self._ticker.join()

    def _tick(self, run: Run) -> None:
        """By the clock, since a slow run may go minutes between rows of metrics."""
        start, is_plain = time.monotonic(), self._bar.disable
        while not self._ended.wait(_SECONDS_PER_PLAIN_LINE if is_plain else _SECONDS_PER_FRAME):
            status = self._status(run.env_steps, run.config.steps, time.monotonic() - start)
            self._bar.update(self._task, completed=run.env_steps, description=status)
            if is_plain:
                with suppress(OSError):  # The closing line meets the same error, and reports it.
                    self._say(status)

    def _status(self, steps: int, total: int, seconds: float) -> str:
        latest = self._latest
        rate = latest.get("steps_per_second", steps / seconds)
        parts = [f"{steps:,} steps", f"{rate:,.0f} steps/s"]
        for label, name in ("return", "episode/return"), ("eval", "eval/return"):
            parts += [f"{label} {latest[name]:,.1f}"] if name in latest else []
        if steps:
            left = min(round(max(total - steps, 0) * seconds / steps), 10**9)
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        return "  ".join(parts)

    def on_end(self, run: Run) -> None:
        self.stop()
        summary = run.summary
        self._say(
            f"Trained {summary['env_steps']:,} steps in {summary['train_seconds']:,.1f} s "
            f"({summary['steps_per_second']:,.0f} steps/s). Return {summary['eval_return']:,.1f} "
            f"± {summary['eval_return_std']:,.1f} over {run.config.eval_episodes} episodes."
        )

    def _say(self, line: str) -> None:
        self._bar.console.out(line, highlight=False)


@contextmanager
def progress_display() -> Iterator[Callback]:
    console = Console()
    columns = SpinnerColumn(), BarColumn(None), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_interactive,
    )
    display, logger = _Display(bar), logging.getLogger("fastrl")
    logger.addHandler(display)
    if not bar.disable:
        bar.start()
    try:
        yield display
    finally:
        display.stop()
        if not bar.disable:
            bar.stop()
        logger.removeHandler(display)
