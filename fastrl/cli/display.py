"""Shows a run's progress: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fastrl.api import Callback, Evaluation, Run

_SECONDS_PER_PLAIN_LINE = 2.0


class _Display(Callback, logging.Handler):
    """Also shows the library's notices, such as that it is compiling."""

    def __init__(self, bar: Progress) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._returns: dict[str, str] = {}
        self._last_line = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def on_start(self, run: Run) -> None:
        self._say(f"Training {run.algo} on {run.env} for {run.config.steps:,} steps in {run.path}")
        self._bar.update(self._task, total=run.config.steps, description="training")

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self._returns["eval"] = f"{evaluation.mean_return:,.1f}"

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        if "episode/return" in metrics:
            self._returns["return"] = f"{metrics['episode/return']:,.1f}"
        steps, total = run.env_steps, run.config.steps
        left = round(max(total - steps, 0) * metrics["train_seconds"] / max(steps, 1))
        status = "  ".join(
            [
                f"{steps:,} steps",
                f"{metrics['steps_per_second']:,.0f} steps/s",
                *[f"{name} {value}" for name, value in self._returns.items()],
                f"{datetime.timedelta(seconds=min(left, 10**9))} left",
            ]
        )
        self._bar.update(self._task, completed=steps, description=status)
        if self._bar.disable and time.monotonic() - self._last_line >= _SECONDS_PER_PLAIN_LINE:
            self._last_line = time.monotonic()
            self._say(status)

    def on_end(self, run: Run) -> None:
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
        if not bar.disable:
            bar.stop()
        logger.removeHandler(display)
