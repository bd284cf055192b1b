"""Spreads Gymnasium environments over worker processes, and never waits on a dead one."""

import contextlib
import itertools
import math
import os
import pickle
import select
import signal
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from fastrl.envs.gym.factories import Factory
from fastrl.envs.gym.shared_rows import SharedRows, nameless_file
from fastrl.envs.gym.worker import Cautioned, serve
from fastrl.envs.simulator import Cautions, GoalReward, Info, Outcome, Simulator
from fastrl.errors import TrainingError, UsageError
from fastrl.processes import how_it_ended, start_child
from fastrl.spec import Array, Observations
from fastrl.user_code import pickled, unpickled

CLOSING_SECONDS = 2.0  # How long environments get to close before their worker is killed.
LIVENESS_SECONDS = 0.5


class Worker:
    """Calls have a line of their own, so that one thread can make them while another steps."""

    def __init__(self, number: int, envs: range, memory: int, cautions: Cautions) -> None:
        self._cautions = cautions
        self.envs = envs
        which = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"
        self.label = f"worker {number} ({which})"
        self.in_flight: deque[Array] = deque()  # The envs of each order that has no report yet.
        self.calls, their_calls = Pipe()
        their_orders, self.orders = Pipe(duplex=False)
        self.reports, their_reports = Pipe(duplex=False)
        with their_calls, their_orders, their_reports:
            theirs = [memory, their_calls.fileno(), their_orders.fileno(), their_reports.fileno()]
            # Its own session is out of the reach of Ctrl-C, so the parent can finish and save.
            self.process = start_child(serve, theirs, [os.getpid()], start_new_session=True)

    def call(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._send(self.calls, pickle.dumps((method, arguments)))

    def order(self, envs: Array) -> None:
        self.in_flight.append(envs)
        self._send(self.orders, envs.tobytes())

    def receive(self, line: Connection) -> Any:
        try:
            message = line.recv_bytes()
        except (EOFError, OSError):
            raise self.death() from None
        answer = pickle.loads(message) if message else None
        if isinstance(answer, Cautioned):
            answer, warnings = answer
            for warning in warnings:
                self._cautions.warn(*warning)
        if isinstance(answer, UsageError | TrainingError):
            raise type(answer)(f"{self.label}: {answer}")
        return answer

    def death(self) -> TrainingError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        what = "stopped answering" if code is None else how_it_ended(code)
        return TrainingError(f"{self.label} {what}")

    def _send(self, line: Connection, message: bytes) -> None:
        try:
            line.send_bytes(message)
        except OSError:
            raise self.death() from None


class Listener:
    """Listens to all together, so that a slow worker cannot hide the failure of another."""

    def __init__(self, lines: Mapping[Connection, Worker]) -> None:
        self._workers = {line.fileno(): worker for line, worker in lines.items()}
        self._poller = select.poll()
        for descriptor in self._workers:
            self._poller.register(descriptor, select.POLLIN)
        self._checked = time.monotonic()

    def wait(self) -> list[Worker]:
        """The workers that have something to say. After a while it gives none."""
        ready = self._poller.poll(1000 * LIVENESS_SECONDS)
        speaking = [self._workers[descriptor] for descriptor, _ in ready]
        if time.monotonic() - self._checked >= LIVENESS_SECONDS:
            self._checked = time.monotonic()
            # A dead worker's line stays open if a process that it forked lives on.
            for worker in self._workers.values():
                if worker not in speaking and worker.process.poll() is not None:
                    raise worker.death()
        return speaking


def stop_workers(workers: Sequence[Worker]) -> None:
    deadline = time.monotonic() + CLOSING_SECONDS
    try:
        for worker in workers:
            for line in worker.calls, worker.orders, worker.reports:
                line.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)  # With whatever it started.
            worker.process.wait()


class WorkerGroups(Simulator):
    """Each worker has a run of consecutive environments. A failure in one stops them all."""

    def __init__(
        self,
        factory: Factory,
        *,
        name: str,
        seeds: Sequence[int],
        info_keys: Sequence[str],
        workers: int,
        batch_size: int,
        cautions: Cautions,
    ) -> None:
        pickled_factory = pickled(
            factory,
            f"{name} cannot be sent to a worker process",
            "create that object inside the factory, or use --env-workers 0",
        )
        self.cores = workers
        self._batch_size = batch_size
        self._all = np.arange(len(seeds))
        self._edges = [len(seeds) * number // workers for number in range(workers + 1)]
        self._workers: list[Worker] = []
        self._infos: dict[int, Info] = {}  # Of each env's latest step, once they are kept.
        self._final_infos: dict[int, Info] = {}
        self._has_stepped_early = False  # Before a call.
        self._calling = threading.Lock()
        self._failure = "the environments' workers have stopped"
        self._stop = weakref.finalize(self, stop_workers, self._workers)
        memory = nameless_file()
        try:
            requests = []
            for number, (start, stop) in enumerate(itertools.pairwise(self._edges)):
                self._workers.append(Worker(number, range(start, stop), memory, cautions))
                requests.append((pickled_factory, name, seeds[start:stop], start, info_keys))
            first, *others = self._call("start", requests)
            self.spec, self.episode_limit, self.family, self._has_goal_reward = first
            if any(spec != self.spec for spec, *_ in others):
                raise UsageError("the factory must give every environment the same spaces")
            self._rows = SharedRows(memory, self.spec, len(seeds), info_keys)
            self.blank_action = np.zeros_like(self._rows.action[0])
            self._call("share", [(len(seeds), info_keys)] * workers)
            self._reports = Listener({worker.reports: worker for worker in self._workers})
        except BaseException:
            self.close()
            raise
        finally:
            os.close(memory)

    def reset(self) -> Observations:
        self._finish_all()
        self._has_stepped_early, self._final_infos = False, {}
        self._call("reset", [()] * len(self._workers))
        return self._rows.read_obs(self._all)

    def send(self, actions: Array, envs: Array | None) -> None:
        self._rows.action[slice(None) if envs is None else envs] = actions
        ordered = self._all if envs is None else np.sort(envs)
        edges = self._edges if envs is None else ordered.searchsorted(self._edges).tolist()
        try:
            for worker, (start, stop) in zip(self._workers, itertools.pairwise(edges), strict=True):
                # In halves, so that a worker steps one while the policy acts on the other.
                size = math.ceil(len(worker.envs) / (1 if envs is None else 2))
                for first in range(start, stop, size):
                    worker.order(ordered[first : min(first + size, stop)])
        except BaseException as error:
            self._fail(error)
            raise

    def recv(self) -> Outcome:
        finished = [] if self._has_stepped_early else self._finished(self._batch_size)
        self._has_stepped_early = False
        together = self._batch_size == len(self._all)
        envs = self._all if together else np.concatenate(finished)
        infos = [self._infos[env] for env in envs.tolist()] if self._infos else None
        final = None
        if ends := self._final_infos:
            final = {row: ends.pop(env) for row, env in enumerate(envs.tolist()) if env in ends}
        ids = None if together else envs
        return replace(self._rows.read(envs), envs=ids, whole_info=infos, final_info=final)

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        request = (
            method,
            pickled(arguments, f"the arguments of {method} cannot be sent to a worker"),
        )
        if self._batch_size == len(self._all):
            self._has_stepped_early |= bool(self._finish_all())
        answers = self._call("call", [request] * len(self._workers))
        return [result for answer in answers for result in unpickled(answer)]

    def keep_final_info(self) -> None:
        self._call("keep_final_info", [()] * len(self._workers))

    def keep_info(self) -> None:
        self._call("keep_info", [()] * len(self._workers))

    def info_names(self) -> list[str]:
        return sorted(set().union(*self._call("info_names", [()] * len(self._workers))))

    def goal_reward(self) -> GoalReward | None:
        def ask_first_worker(achieved: Array, desired: Array) -> Array:
            return self._call("goal_reward", [(achieved, desired)])[0]

        return ask_first_worker if self._has_goal_reward else None

    def require_alive(self) -> None:
        self._require_running()
        for worker in self._workers:
            if worker.process.poll() is not None:
                self._fail(death := worker.death())
                raise death

    def close(self) -> None:
        self._stop()

    def _finish_all(self) -> list[Array]:
        return self._finished(sum(len(envs) for each in self._workers for envs in each.in_flight))

    def _finished(self, least: int) -> list[Array]:
        """Waits until this many envs have stepped. Gives the envs of each finished order."""
        finished = []
        try:
            while least > 0:
                self._require_running()
                for worker in self._reports.wait():
                    infos, final = worker.receive(worker.reports) or (None, {})
                    self._final_infos |= final
                    finished.append(worker.in_flight.popleft())
                    if infos:
                        self._infos.update(zip(finished[-1].tolist(), infos, strict=True))
                    least -= len(finished[-1])
        except BaseException as error:
            self._fail(error)
            raise
        return finished

    def _call(self, method: str, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls the method in the first `len(requests)` workers at once."""
        workers = self._workers[: len(requests)]
        answers: dict[Worker, Any] = {}
        try:
            with self._calling:
                self._require_running()
                listener = Listener({worker.calls: worker for worker in workers})
                for worker, arguments in zip(workers, requests, strict=True):
                    worker.call(method, arguments)
                while len(answers) < len(workers):
                    self._require_running()
                    answers |= {worker: worker.receive(worker.calls) for worker in listener.wait()}
        except BaseException as error:
            self._fail(error)
            raise
        return [answers[worker] for worker in workers]

    def _require_running(self) -> None:
        if not self._stop.alive:
            raise TrainingError(self._failure)

    def _fail(self, error: BaseException) -> None:
        """Stops all, since answers on their way would be taken for those of the next call."""
        if self._stop.alive:
            if isinstance(error, Exception):
                self._failure = str(error)
            self.close()
        elif isinstance(error, Exception):  # Another thread met the cause, and this is an effect.
            raise TrainingError(self._failure) from None
