"""Shows a run's progress: a live bar on a terminal, and plain lines anywhere else."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fastrl.config.settings import NONE
from fastrl.distributed.torchrun.collectives import is_follower
from fastrl.experiments import run_process
from fastrl.experiments.run_pool import Show
from fastrl.runs.progress import SECONDS_PER_FRAME, describe_progress
from fastrl.runs.run import Callback, Run

_SECONDS_PER_PLAIN_LINE = 2.0
_RUNS_SHOWN = 3


def _shortened(path: Path) -> Path:
    """From the working directory, if it lies in that."""
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path


def describe_preset(name: str | None) -> str:
    return "no preset" if name in (None, NONE) else f"the preset {name}"


def _record(summary: dict[str, Any], prefix: str) -> str:
    won, drawn, lost = (summary[f"{prefix}{name}_rate"] for name in ("win", "draw", "loss"))
    return f"{won:.1%} won, {drawn:.1%} drawn, {lost:.1%} lost"


class _Display(Callback):
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._latest: dict[str, float] = {}
        self._next_line, self._first_step = 0.0, 0
        self._ended = threading.Event()
        self._ticker: threading.Thread | None = None

    def on_replay(self, steps: int, total: int) -> None:
        status = f"replaying the environments: {steps:,} of {total:,} steps"
        self._bar.update(self._task, completed=steps, total=total, description=status)
        if self._bar.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_PER_PLAIN_LINE
            self._say(status)

    def on_start(self, run: Run) -> None:
        what = f"{run.algo} on {run.env} for {run.config.steps:,} steps in {_shortened(run.path)}"
        self._say(f"Resuming at step {run.steps:,}: {what}" if run.steps else f"Training {what}")
        if run.preset:
            self._say(f"Its settings begin from {describe_preset(run.preset)}.")
        self._first_step = run.steps
        self._bar.update(self._task, total=run.config.steps, description="training")
        self._ticker = threading.Thread(target=self._tick, args=[run], daemon=True)
        self._ticker.start()

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        self._latest.update(metrics)

    def close(self) -> None:
        self._ended.set()
        if self._ticker:
            self._ticker.join()

    def _tick(self, run: Run) -> None:
        """By the clock, since a slow run may go minutes between rows of metrics."""
        start, is_plain = time.monotonic(), self._bar.disable
        while not self._ended.wait(_SECONDS_PER_PLAIN_LINE if is_plain else SECONDS_PER_FRAME):
            status = describe_progress(
                run.steps,
                run.config.steps,
                self._latest,
                taken=run.steps - self._first_step,
                seconds=time.monotonic() - start,
            )
            self._bar.update(self._task, completed=run.steps, description=status)
            if is_plain:
                with suppress(OSError):  # The closing line meets the same error, and reports it.
                    self._say(status)

    def on_end(self, run: Run) -> None:
        self.close()
        summary = run.summary
        line = (
            f"Trained {summary['steps']:,} steps in {summary['train_seconds']:,.1f} s "
            f"({summary['steps_per_second']:,.0f} steps/s)"
        )
        if run.stopped_by:
            line += f", and stopped at the {run.stopped_by.replace('_', ' ')}"
        if summary["eval_return"] is not None:
            line += (
                f". Return {summary['eval_return']:,.1f} ± {summary['eval_return_std']:,.1f} "
                f"over {run.config.eval_episodes} episodes"
            )
        if "eval_win_rate" in summary:
            line += f" against a random player: {_record(summary, 'eval_')}"
        if "eval_snapshots_win_rate" in summary:
            line += f". Against its earlier policies: {_record(summary, 'eval_snapshots_')}"
        self._say(f"{line}.")

    def _say(self, line: str) -> None:
        self._bar.console.out(line, highlight=False)


class _ManyRuns:
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._next_line, self._said = time.monotonic() + _SECONDS_PER_PLAIN_LINE, ""

    def __call__(self, done: int, total: int, running: dict[str, run_process.Progress]) -> None:
        parts = [f"{done:,} of {total:,} done"]
        for name, (steps, latest) in itertools.islice(running.items(), _RUNS_SHOWN):
            status = f"{steps:,} steps" if steps else "starting"
            parts.append(
                f"{name}: {status}" + ("" if latest is None else f", return {latest:,.1f}")
            )
        parts += [f"{len(running) - _RUNS_SHOWN} more"] if len(running) > _RUNS_SHOWN else []
        line = " | ".join(parts)
        self._bar.update(self._task, completed=done, total=total, description=line)
        is_due = line != self._said and time.monotonic() >= self._next_line
        if self._bar.disable and running and is_due:
            self._next_line, self._said = time.monotonic() + _SECONDS_PER_PLAIN_LINE, line
            self._bar.console.out(line, highlight=False)


@contextmanager
def progress_display() -> Iterator[Callback]:
    with _bar() as bar, closing(_Display(bar)) as display:
        yield display


@contextmanager
def many_runs_display() -> Iterator[Show]:
    with _bar() as bar:
        yield _ManyRuns(bar)


@contextmanager
def _bar() -> Iterator[Progress]:
    console = Console()
    columns = SpinnerColumn(), BarColumn(None), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_interactive or is_follower(),  # Ranks share one terminal.
    )
    notices = run_process.Notices(partial(console.out, highlight=False))  # Above the bar.
    logger = logging.getLogger("fastrl")
    logger.addHandler(notices)
    if not bar.disable:
        bar.start()
    try:
        yield bar
    finally:
        if not bar.disable:
            bar.stop()
        logger.removeHandler(notices)
