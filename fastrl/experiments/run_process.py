"""The program of a process that trains runs for another, and what the two say to each other."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec

from fastrl.collect.evaluation import Evaluation
from fastrl.config.registry import ALGORITHMS
from fastrl.cuda import sharing
from fastrl.envs.names import bare_id
from fastrl.errors import TrainingError, UsageError
from fastrl.processes import exit_with_parent
from fastrl.runs.folder import BusyError, FolderLostError, is_full_disk
from fastrl.runs.job import Job
from fastrl.runs.run import Callback, Run
from fastrl.user_code import pickled, unpickled, user_traceback

Train: TypeAlias = Callable[[Job, Path], Run]

_SECONDS_PER_REPORT = 0.25


class Order(NamedTuple):
    train: Train
    job: Job
    out: Path
    registered: EnvSpec | None  # The user's script may be what registered the env.


class Progress(NamedTuple):
    steps: int
    episode_return: float | None


class Evaluated(NamedTuple):
    steps: int
    mean_return: float


class Notice(NamedTuple):
    text: str


class Ended(NamedTuple):
    failure: str | None = None
    is_mistake: bool = False  # The failure was a UsageError.
    is_outside: bool = False  # It came from outside, as a full disk does, and may pass.
    is_lost: bool = False  # Its folder was deleted, so those of the other runs may be gone too.


def packed(train: Train, job: Job, out: Path) -> bytes:
    order = Order(train, job, out, gymnasium.registry.get(bare_id(job.run_spec.env)))
    refusal = "the env, encoder and callbacks go to other processes, and must be picklable"
    return pickled(order, refusal)


def serve(descriptor: int, parent: int, seat: int, runs_at_once: int) -> None:
    """Hears packed orders, and as text the reasons to stop the last one, until the line closes."""
    sharing.seat = sharing.Seat(seat, runs_at_once)
    exit_with_parent(parent)  # As abruptly: the last checkpoint holds, and the lock is freed.
    relay = _Relay(Connection(descriptor))
    logging.getLogger("fastrl").addHandler(Notices(lambda text: relay.send(Notice(text))))
    threading.Thread(target=relay.listen, daemon=True).start()
    threading.Thread(target=relay.report, daemon=True).start()
    while order := relay.orders.get():
        relay.end(_carry_out(order, relay))


def _carry_out(order: bytes, relay: "_Relay") -> Ended:
    try:
        train, job, out, registered = unpickled(order)
        ALGORITHMS[job.run_spec.algorithm.name] = job.run_spec.algorithm
        if registered:
            gymnasium.registry[registered.id] = registered
        train(replace(job, callbacks=[*job.callbacks, relay], created=time.perf_counter()), out)
    except FolderLostError as error:
        return Ended(str(error), is_lost=True)
    except (UsageError, TrainingError, OSError) as error:
        return Ended(str(error), isinstance(error, UsageError), _is_outside(error))
    except Exception as error:
        return Ended(user_traceback(error))
    return Ended()


def _is_outside(error: Exception) -> bool:
    return isinstance(error, OSError | BusyError) or is_full_disk(error.__cause__)


class _Relay(Callback):
    def __init__(self, line: Connection) -> None:
        self.orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._line = line
        self._sending = threading.RLock()
        self._run: Run | None = None
        self._reason: str | None = None  # To stop, which may come before the run starts.
        self._return: float | None = None

    def on_start(self, run: Run) -> None:
        self._run, self._return = run, None
        self._stop_if_told()

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        self._return = metrics.get("episode/return", self._return)

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self.send(Evaluated(run.steps, evaluation.mean_return))

    def end(self, ended: Ended) -> None:
        with self._sending:
            self._run = None
            try:
                self._line.send(ended)
            except OSError:  # After a signal the parent only waits, and saving may have failed.
                if ended.failure:
                    print(f"fastrl: {ended.failure}", file=sys.stderr)

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # The run is saved even if no one listens.
            self._line.send(message)

    def listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._line.recv()
                self._reason = message if isinstance(message, str) else None
                self._stop_if_told()
                if isinstance(message, bytes):
                    self.orders.put(message)
        self.orders.put(None)

    def report(self) -> None:
        while True:
            with self._sending:
                if self._run:
                    self.send(Progress(self._run.steps, self._return))
            time.sleep(_SECONDS_PER_REPORT)

    def _stop_if_told(self) -> None:
        if (run := self._run) and (reason := self._reason):
            run.stop(reason)


class Notices(logging.Handler):
    """Gives `say` the text of each warning."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())
