"""Spreads Gymnasium environments over worker processes, and never waits on a dead one."""

import contextlib
import itertools
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from fastrl.envs.factories import Factory
from fastrl.envs.simulator import GoalReward, Outcome
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import Array, EnvSpec, Observations

CLOSING_SECONDS = 2.0  # How long environments get to close before their worker is killed.
LIVENESS_MILLISECONDS = 500

_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from fastrl.envs.worker import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""


class _Worker:
    """A new interpreter. Unlike `multiprocessing`, it does not run the user's script again."""

    def __init__(self, number: int, rows: slice) -> None:
        self.rows = rows
        last = rows.stop - 1
        envs = f"env {last}" if rows.start == last else f"envs {rows.start} to {last}"
        self.label = f"worker {number} ({envs})"
        self.connection, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of the reach of Ctrl-C, so that the parent can finish its step and save.
                start_new_session=True,
            )

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.connection.send_bytes(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))
        except OSError:
            raise self.death() from None

    def receive(self) -> Any:
        try:
            answer = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise self.death() from None
        if isinstance(answer, UsageError | TrainingError):
            raise type(answer)(f"{self.label}: {answer}")
        return answer

    def death(self) -> TrainingError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        match self.process.returncode:
            case None:
                return TrainingError(f"{self.label} stopped answering")
            case code if code < 0:
                return TrainingError(f"{self.label} died of a signal: {signal.strsignal(-code)}")
            case code:
                return TrainingError(f"{self.label} exited with status {code}")


class WorkerGroups:
    """Each worker has a run of consecutive environments. A failure in one stops them all."""

    spec: EnvSpec
    episode_limit: int | None

    def __init__(
        self,
        factory: Factory,
        *,
        name: str,
        seeds: Sequence[int],
        info_keys: Sequence[str],
        workers: int,
    ) -> None:
        try:
            pickled_factory = pickle.dumps(CloudpickleWrapper(factory))
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to a worker process: {error}; "
                "create that object inside the factory, or use --env-workers 0"
            ) from error

        self._workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop, self._workers)
        try:
            edges = [len(seeds) * number // workers for number in range(workers + 1)]
            for number, (start, stop) in enumerate(itertools.pairwise(edges)):
                self._workers.append(_Worker(number, slice(start, stop)))
            shared = {"name": name, "info_keys": info_keys}
            requests = [
                (pickled_factory, {**shared, "seeds": seeds[w.rows], "first_env": w.rows.start})
                for w in self._workers
            ]
            first, *others = self._call("start", requests)
            self.spec, self.episode_limit, self._has_goal_reward = first
            if any(spec != self.spec for spec, *_ in others):
                raise UsageError("the factory must give every environment the same spaces")
        except BaseException:
            self.close()
            raise

    def reset(self) -> Observations:
        return _joined(self._call("reset", [()] * len(self._workers)))

    def step(self, actions: Array) -> Outcome:
        parts: list[Outcome] = self._call("step", [(actions[w.rows],) for w in self._workers])
        success = None
        for worker, part in zip(self._workers, parts, strict=True):
            if part.success is not None:
                success = np.full(len(actions), math.nan) if success is None else success
                success[worker.rows] = part.success
        return Outcome(
            _joined([part.obs for part in parts]),
            np.concatenate([part.reward for part in parts]),
            np.concatenate([part.terminated for part in parts]),
            np.concatenate([part.truncated for part in parts]),
            success,
            _joined([part.info for part in parts]),
        )

    def info_names(self) -> list[str]:
        return sorted(set().union(*self._call("info_names", [()] * len(self._workers))))

    def goal_reward(self) -> GoalReward | None:
        def ask_first_worker(achieved: Array, desired: Array) -> Array:
            return self._call("goal_reward", [(achieved, desired)])[0]

        return ask_first_worker if self._has_goal_reward else None

    def close(self) -> None:
        self._stop()

    def _call(self, method: str, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls the method in the first `len(requests)` workers at once."""
        if not self._stop.alive:
            raise TrainingError("the environments' workers have stopped")
        workers = self._workers[: len(requests)]
        try:
            for worker, arguments in zip(workers, requests, strict=True):
                worker.send(method, *arguments)
            return _answers(workers)
        except BaseException:
            self.close()  # Answers still on their way would be taken for those of the next call.
            raise


def _answers(workers: Sequence[_Worker]) -> list[Any]:
    """Listens to all together, so that a slow worker cannot hide the failure of another."""
    waiting = {worker.connection.fileno(): worker for worker in workers}
    answers = dict.fromkeys(waiting)
    poller = select.poll()
    for descriptor in waiting:
        poller.register(descriptor, select.POLLIN)
    while waiting:
        ready = poller.poll(LIVENESS_MILLISECONDS)
        for descriptor, _ in ready:
            answers[descriptor] = waiting.pop(descriptor).receive()
            poller.unregister(descriptor)
        if not ready:  # A dead worker's line stays open if a process that it forked lives on.
            for worker in waiting.values():
                if worker.process.poll() is not None:
                    raise worker.death()
    return list(answers.values())


def _joined(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _stop(workers: Sequence[_Worker]) -> None:
    deadline = time.monotonic() + CLOSING_SECONDS
    try:
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)  # With whatever it started.
            worker.process.wait()
