"""Trains runs in processes of their own, as many at once as the cores and GPUs allow."""

import logging
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeAlias

from fastrl.config.base import RunConfig
from fastrl.config.workers import WorkerSettings
from fastrl.cuda.sharing import Seat, most_runs_on
from fastrl.envs import runs_user_code
from fastrl.errors import TrainingError, UsageError
from fastrl.experiments.run_process import Ended, Evaluated, Notice, Progress, Train, packed, serve
from fastrl.processes import how_it_ended, start_child
from fastrl.runs.folder import RunFolder
from fastrl.runs.job import Job
from fastrl.runs.machine import GOMP_SPINCOUNT, usable_cores
from fastrl.training.signals import Signals

# Gets how many runs have ended, how many there are, and each running one's progress by its name.
Show: TypeAlias = Callable[[int, int, dict[str, Progress]], None]

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10.0
_MISTAKES_TO_GIVE_UP = 8
_TOLD_TO_STOP = [code for n in (signal.SIGTERM, signal.SIGHUP) for code in (-n, 128 + n)]

# Ctrl-C reaches the whole process group. Only the parent acts on it, and passes it on as SIGTERM.
_SIGNALS = """
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
"""

logger = logging.getLogger(__name__)


class HopelessError(UsageError):
    """No run could start, so the mistake lies in what they share."""


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    job: Job
    out: Path
    on_end: Callable[[Ended], None]  # Not called if a signal cuts the run off.
    reason_to_stop: Callable[[Evaluated], str | None] = lambda _: None


def with_fixed_threads(job: Job, threads: int | None = None) -> Job:
    """Torch's thread count changes rounding, so it must not follow from a share of the cores."""
    return job.changed(threads=job.config.threads or threads or 1)


def runs_at_once(config: RunConfig, cores: int) -> int:
    learner = config.threads or 1
    envs = max(config.env_threads or learner, config.env_workers or 0)
    if isinstance(config, WorkerSettings) and config.workers and not config.ray_address:
        envs = envs * config.workers + learner
    return max(1, cores // (learner + envs if config.collect == "async" else max(learner, envs)))


class _RunProcess:
    """The parent's side of a process that trains one run at a time."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.task: Task | None = None
        self.progress = Progress(0, None)
        self._is_stopping = self._is_new = False
        self.line, theirs = Pipe()
        with theirs:
            env, numbers = {"GOMP_SPINCOUNT": GOMP_SPINCOUNT, **os.environ}, [os.getpid(), *seat]
            self.process = start_child(serve, [theirs.fileno()], numbers, prelude=_SIGNALS, env=env)

    def start(self, task: Task, order: bytes) -> None:
        self.task, self.progress, self._is_stopping = task, Progress(0, None), False
        self._is_new = not RunFolder(task.out).config.exists()
        with suppress(OSError):  # Its death is reported when it is next heard from.
            self.line.send(order)

    def has_made_folder(self, task: Task) -> bool:
        return self._is_new and RunFolder(task.out).config.exists()

    def stop(self, reason: str) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            with suppress(OSError):
                self.line.send(reason)

    def hear(self) -> object:
        """Its next message, if any. A process that it forked may keep a dead one's line open."""
        has_exited = self.process.poll() is not None
        with suppress(EOFError, OSError):
            if self.line.poll():
                return self.line.recv()
            if not has_exited:
                return None
        self.close()
        if (code := self.process.returncode) in _TOLD_TO_STOP:
            return Ended("its process was told to stop", is_outside=True)
        return Ended(f"its process {how_it_ended(code)}")

    def close(self, seconds: float | None = _EXIT_SECONDS) -> None:
        self.line.close()
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self.process.wait()


class RunPool:
    """`job` is what the runs share, and its time limit is for all of them together."""

    def __init__(self, train: Train, job: Job, total: int, done: int, show: Show | None) -> None:
        config = job.config
        self._train, self._show = train, show
        self._total, self._done = total, done
        self._deadline = job.created + (config.time_limit or math.inf)
        limits = total - done, runs_at_once(config, usable_cores()), most_runs_on(config.device)
        self._at_once = max(1, int(min(limits)))
        # In sync, the number of EnvPool's threads changes no result.
        has_share = config.collect == "sync" and config.env_threads is None
        self._share: dict[str, Any] = (
            {"env_threads": usable_cores() // self._at_once} if has_share else {}
        )
        # The user's code may keep state, which one run must not inherit from another.
        has_code = job.has_encoder or job.goal_reward or job.callbacks
        names = job.run_spec.env, config.eval_env or ""
        self._may_reuse = not (has_code or any(map(runs_user_code, names)))
        self._workers: list[_RunProcess] = []
        self._is_continued, self._has_started = done > 0, False
        # Until some run has started, a mistake may be everyone's, and is not held against its run.
        self._untold: list[tuple[Ended, Callable[[Ended], None]]] = []

    def run(self, tasks: Iterator[Task], *, parting: str) -> None:
        """Takes each task only when it can start. `parting` is said after a signal."""
        with Signals(lambda: None) as signals:
            signals.stand_by()
            try:
                while not signals.received and self._start_more(tasks):
                    wait([worker.line for worker in self._busy()], _POLL_SECONDS)
                    for worker in self._busy():
                        while worker.task and not signals.received and (news := worker.hear()):
                            self._take(worker, worker.task, news)
                    if self._show:
                        running = {t.task.name: t.progress for t in self._workers if t.task}
                        self._show(self._done, self._total, running)
            finally:
                self._close()
        if signals.received:
            logger.warning(parting)
            signals.raise_received()
        if self._is_hopeless():
            raise HopelessError(self._untold[0][0].failure)
        self._tell()

    def end(self, ended: Ended, on_end: Callable[[Ended], None]) -> None:
        """One more run is over, or could not even become a task."""
        self._done += 1
        self._untold.append((ended, on_end))
        if self._has_started or not ended.is_mistake:
            self._tell()

    def _tell(self) -> None:
        self._has_started = True
        while self._untold:
            ended, on_end = self._untold.pop(0)
            on_end(ended)

    def _is_hopeless(self) -> bool:
        """Where an earlier process got further, only if several runs met the very same mistake."""
        failures = [ended.failure for ended, _ in self._untold]
        is_shared = len(failures) > 1 and len(set(failures)) == 1
        return is_shared if self._is_continued else bool(failures)

    def _busy(self) -> list[_RunProcess]:
        return [worker for worker in self._workers if worker.task]

    def _start_more(self, tasks: Iterator[Task]) -> bool:
        """Whether any run is under way."""
        if time.perf_counter() >= self._deadline:
            for worker in self._busy():
                worker.stop("time_limit")
        elif len(self._untold) < _MISTAKES_TO_GIVE_UP or not self._is_hopeless():
            while len(self._busy()) < self._at_once and (task := next(tasks, None)):
                self._start(task)
        return bool(self._busy())

    def _start(self, task: Task) -> None:
        order = packed(self._train, task.job.changed(**self._share), task.out)
        worker = next((each for each in self._workers if not each.task), None)
        if worker is None:
            free = set(range(self._at_once)) - {each.seat.number for each in self._workers}
            self._workers.append(worker := _RunProcess(Seat(min(free), self._at_once)))
        worker.start(task, order)

    def _take(self, worker: _RunProcess, task: Task, news: object) -> None:
        match news:
            case Progress():
                worker.progress = news
                self._tell()
            case Notice(text):
                logger.warning("%s: %s", task.name, text)
            case Evaluated() if reason := task.reason_to_stop(news):
                worker.stop(reason)
            case Ended(is_lost=True):
                raise TrainingError(news.failure)
            case Ended():
                worker.task = None
                if not self._may_reuse or worker.line.closed:
                    worker.close()
                    self._workers.remove(worker)
                self._has_started |= worker.has_made_folder(task)
                self.end(news, task.on_end)

    def _close(self) -> None:
        """All are told before any is waited for, so that they save side by side."""
        for worker in self._workers:
            worker.line.close()
            if worker.task:
                worker.process.terminate()
        for worker in self._workers:
            worker.close(None if worker.task else _EXIT_SECONDS)  # Saving may take long.
