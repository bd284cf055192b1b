"""The program that a worker process runs: a group of environments that steps on request."""

import pickle
import select
import signal
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from fastrl.envs.gym.factories import cannot_start
from fastrl.envs.gym.group import GymGroup
from fastrl.envs.gym.reader import portable_info
from fastrl.envs.gym.shared_rows import SharedRows
from fastrl.envs.render_worker import RenderWorker
from fastrl.envs.simulator import Cautions
from fastrl.errors import TrainingError, UsageError
from fastrl.processes import exit_with_parent
from fastrl.spec import Array
from fastrl.user_code import pickled, unpickled


class Cautioned(NamedTuple):
    """An answer or a report, with the (topic, message) of each warning since the one before."""

    answer: Any
    warnings: list[tuple[str, str]]


def serve(memory: int, calls_line: int, orders_line: int, reports_line: int, parent: int) -> None:
    """Answers calls and takes steps, until a line closes.

    A call is a pickled (method, arguments), and its answer a pickled result or error. An order
    is the numbers of the envs to step, and its report is empty, or a pickled error or infos.
    Either may come wrapped in `Cautioned`.
    """
    # A scheduler signals all processes of a job, and the trainer needs this one to finish its
    # update. Ignoring the signal instead would be handed down to a simulator's own processes.
    signal.signal(signal.SIGTERM, lambda *_: None)
    exit_with_parent(parent, grace_seconds=1)  # Unless it is stuck, it closes its envs meanwhile.
    connections: list[Connection] = list(map(Connection, (calls_line, orders_line, reports_line)))
    calls, orders, reports = connections
    poller = select.poll()
    poller.register(calls, select.POLLIN)
    poller.register(orders, select.POLLIN)
    service = _Service(memory)
    try:
        while True:
            if calls.fileno() in dict(poller.poll()):
                calls.send_bytes(service.answer(*pickle.loads(calls.recv_bytes())))
            else:
                reports.send_bytes(service.step(np.frombuffer(orders.recv_bytes(), np.int64)))
    except (EOFError, ConnectionError):
        pass
    finally:
        service.close()


class _Service:
    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._has_started = False
        self._renderer = RenderWorker()
        self._unsent: list[tuple[str, str]] = []
        self._cautions = Cautions(lambda *warning: self._unsent.append(warning))

    def answer(self, method: str, arguments: tuple[Any, ...]) -> bytes:
        try:
            return self._packed(getattr(self, method)(*arguments))
        except (UsageError, TrainingError) as error:
            return pickle.dumps(type(error)(str(error)))  # Without any env that it carries.

    def step(self, envs: Array) -> bytes:
        try:
            outcome = self._group.step(self._rows.action[envs], envs - self._envs[0])
        except (UsageError, TrainingError) as error:
            return pickle.dumps(error)
        self._rows.write(envs, outcome)
        ends = (outcome.final_info or {}).items()
        final = {envs.item(row): portable_info(info) for row, info in ends}
        try:
            return self._packed(
                (outcome.whole_info, final) if outcome.whole_info or final else None
            )
        except Exception as error:
            return pickle.dumps(UsageError(f"its info cannot be sent to a callback: {error}"))

    def start(
        self, pickled_factory: bytes, name: str, seeds: list[int], first: int, info_keys: list[str]
    ) -> tuple[Any, ...]:
        try:
            factory = unpickled(pickled_factory)
        except Exception as error:
            raise cannot_start("cannot load the environment's factory", error) from error
        self._envs = first + np.arange(len(seeds))
        self._group = GymGroup(
            factory,
            name=name,
            seeds=seeds,
            info_keys=info_keys,
            first_env=first,
            cautions=self._cautions,
        )
        self._has_started = True
        self.goal_reward = self._group.goal_reward()
        self.keep_info = self._group.keep_info
        self.keep_final_info = self._group.keep_final_info
        self.info_names = self._group.info_names
        group = self._group
        return group.spec, group.episode_limit, group.family, self.goal_reward is not None

    def call(self, method: str, pickled_arguments: bytes) -> bytes:
        results = self._group.call(method, unpickled(pickled_arguments))
        return pickled(results, f"what {method} returns cannot be sent to the training process")

    def share(self, num_envs: int, info_keys: list[str]) -> None:
        self._rows = SharedRows(self._memory, self._group.spec, num_envs, info_keys)

    def reset(self) -> None:
        self._rows.write_obs(self._envs, self._group.reset())

    def render(self, method: str, *arguments: Any) -> Any:
        """A worker for a `RenderedSimulator` gets only these calls."""
        return getattr(self._renderer, method)(*arguments)

    def close(self) -> None:
        self._renderer.close()
        if self._has_started:
            self._group.close()

    def _packed(self, answer: Any) -> bytes:
        if self._unsent:
            answer, self._unsent = Cautioned(answer, self._unsent), []
        return b"" if answer is None else pickle.dumps(answer)
