"""A fixed number of Ray actors that take tasks, and are replaced when they die."""

import copy
import itertools
import logging
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fastrl.collect.weights import Weights
from fastrl.distributed.ray.actor import MakeRole, RayActor
from fastrl.distributed.ray.connection import Connection
from fastrl.errors import TrainingError, UsageError, require
from fastrl.version import __version__

Request: TypeAlias = tuple[Any, ...]  # The arguments of a role.

WAITS_FOR_ENVS = True  # Tells training/watchdog.py that a call in here may hang with an env.

_LARGEST_INLINE_BYTES = 100_000  # Ray stores a larger argument anew for each call.
_WAKING_SECONDS = 0.2  # Lets Python handle signals.
_CLOSING_SECONDS = 2.0
_STRAGGLER_SECONDS = 10.0
_MOST_DEATHS_IN_A_ROW = 3

logger = logging.getLogger(__name__)


class Arrival(NamedTuple):
    worker: int
    tag: int
    result: Any


class _Task(NamedTuple):
    number: int  # In the order of sending.
    tag: int
    reference: Any


@dataclass
class _Worker:
    index: int
    actor: Any = None
    tasks: deque[_Task] = field(default_factory=deque)  # Its start is the first.
    has_started: bool = False
    restarts: int = 0
    deaths_in_a_row: int = 0


class WorkerPool:
    """Ray places the actors. Work goes to those that run, while the rest wait for a free CPU."""

    def __init__(self, connection: Connection, make: MakeRole, count: int, cpus: int) -> None:
        self._replaced = 0
        self._calls: list[Request] = []  # On the envs so far, which a new worker must catch up on.
        self._connection = connection
        self.ray = ray = connection.ray
        try:
            self._make = require("ray.cloudpickle").dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(f"the env or encoder cannot be sent to workers: {error}") from error
        self._host = ray.remote(num_cpus=cpus)(RayActor)
        self._numbers = itertools.count()
        self._workers = [_Worker(index) for index in range(count)]
        self._room = self._room_for(cpus) if cpus else count
        for worker in self._workers:
            self._launch(worker)

    @property
    def running(self) -> int:
        return sum(worker.has_started for worker in self._workers)

    @property
    def indices(self) -> list[int]:
        """Of those that have not been retired."""
        return [worker.index for worker in self._workers]

    @property
    def in_flight(self) -> int:
        return sum(len(worker.tasks) for worker in self._workers if worker.has_started)

    def metrics(self) -> dict[str, float]:
        return {"workers/running": self.running, "workers/replaced": self._replaced}

    def shared(self, weights: Weights) -> object:
        """An argument for any number of tasks, which each get `weights.pack()`."""
        packed = weights.pack()
        return packed if packed.nbytes <= _LARGEST_INLINE_BYTES else self.ray.put(packed)

    def wait_for_start(self) -> None:
        """Of as many as the cluster has CPUs for. Other jobs may hold some, so not for long."""
        count, patience = len(self._workers), _STRAGGLER_SECONDS
        if self._room < count:
            message = "The cluster has CPUs for %s of %s workers. The rest start when nodes join."
            logger.warning(message, self._room, count)
        began, has_warned = time.monotonic(), not self._room
        while not self.running:
            self._receive()
            if not has_warned and time.monotonic() - began > 6 * patience:
                has_warned = True
                logger.warning("Still waiting for workers. `ray status` shows if they lack CPUs.")
        deadline = time.monotonic() + patience
        while self.running < min(self._room, count) and time.monotonic() < deadline:
            self._receive()

    def gather(self, requests: Sequence[Request]) -> list[Any]:
        """Their results, in order. While all workers run, each keeps to its own place in it."""
        results: dict[int, Any] = {}
        while len(results) < len(requests):
            started = [worker for worker in self._workers if worker.has_started]
            placed = results.keys() | {task.tag for worker in started for task in worker.tasks}
            missing = (tag for tag in range(len(requests)) if tag not in placed)
            idle = [worker for worker in started if not worker.tasks]
            for worker, tag in zip(idle, missing, strict=False):
                self._send(worker, requests[tag], tag)
            if arrival := self._receive():
                results[arrival.tag] = arrival.result
        return [results[tag] for tag in range(len(requests))]

    def supply(self, request: Callable[[int], Request], depth: int, tag: int) -> None:
        """Tops up each worker to `depth` tasks, whose arguments follow from its index."""
        for worker in self._workers:
            while worker.has_started and len(worker.tasks) < depth:
                self._send(worker, request(worker.index), tag)

    def stream(self, request: Callable[[int], Request], depth: int, tag: int) -> Arrival:
        """The next result of any worker, all of which are supplied meanwhile."""
        while True:
            self.supply(request, depth, tag)
            if arrival := self._receive():
                return arrival

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """A worker gets to it after the tasks that it has. Only those that run are waited for."""
        call = method, copy.deepcopy(arguments)
        self._calls.append(call)
        asked = [(each, each.actor.call_envs.remote(*call)) for each in self._workers]
        results = []
        for reference in (reference for worker, reference in asked if worker.has_started):
            while not self._connection.wait([reference], 1, _WAKING_SECONDS):
                self._connection.check()
            try:
                results += self.ray.get(reference)
            except self.ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, self.ray.exceptions.RayError):
                    raise error.cause from None
            except self.ray.exceptions.RayError:
                pass  # Its next task finds it dead, and has it replaced.
        return results

    def retire(self, index: int) -> None:
        self._end([worker for worker in self._workers if worker.index == index])

    def close(self) -> None:
        self._end(self._workers)

    def _end(self, leaving: list[_Worker]) -> None:
        closed = [worker.actor.close.remote() for worker in leaving if worker.has_started]
        if closed:  # A simulator may hold something that outlasts its process.
            self._connection.wait(closed, len(closed), _CLOSING_SECONDS)
        if self._connection.is_alive:
            for worker in leaving:
                self.ray.kill(worker.actor)
        indices = {worker.index for worker in leaving}
        self._workers = [worker for worker in self._workers if worker.index not in indices]

    def _launch(self, worker: _Worker) -> None:
        worker.actor, worker.has_started = self._host.remote(), False
        paths = [str(Path(path).absolute()) for path in sys.path]
        start = worker.actor.start.remote(
            __version__, paths, self._make, worker.index, worker.restarts
        )
        worker.tasks = deque([_Task(next(self._numbers), -1, start)])
        for call in self._calls:
            worker.actor.call_envs.remote(*call)

    def _send(self, worker: _Worker, request: Request, tag: int) -> None:
        worker.tasks.append(_Task(next(self._numbers), tag, worker.actor.work.remote(*request)))

    def _receive(self) -> Arrival | None:
        """Waits a little for a start, a death or a result. Of several, it takes the oldest."""
        ray = self.ray
        self._connection.check()
        busy = sorted((w for w in self._workers if w.tasks), key=lambda w: w.tasks[0].number)
        awaited = {worker.tasks[0].reference: worker for worker in busy}
        ready = self._connection.wait(list(awaited), 1, _WAKING_SECONDS)
        if not ready:
            return None
        worker = awaited[ready[0]]
        task = worker.tasks.popleft()
        try:
            result = ray.get(task.reference)
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, ray.exceptions.RayError):
                raise error.cause from None
            self._replace(worker, error)
        except ray.exceptions.RayError as error:
            self._replace(worker, error)
        else:
            if worker.has_started:
                worker.deaths_in_a_row = 0
                return Arrival(worker.index, task.tag, result)
            worker.has_started = True
        return None

    def _replace(self, worker: _Worker, error: Exception) -> None:
        worker.deaths_in_a_row += 1
        if worker.deaths_in_a_row >= _MOST_DEATHS_IN_A_ROW:
            raise TrainingError(
                f"worker {worker.index} died {worker.deaths_in_a_row} times in a row without "
                f"delivering anything. Ray says: {error}"
            ) from error
        logger.warning("Worker %s was lost, and is being replaced.", worker.index)
        self.ray.kill(worker.actor)  # It may only be out of reach.
        self._replaced += 1
        worker.restarts += 1
        self._launch(worker)

    def _room_for(self, cpus: int) -> int:
        nodes = [node["Resources"].get("CPU", 0) for node in self.ray.nodes() if node["Alive"]]
        return int(sum(offered // cpus for offered in nodes))
