"""The program that a worker process runs: a group of environments that answers calls."""

import os
import pickle
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from fastrl.envs.factories import cannot_start
from fastrl.envs.gym_group import GymGroup
from fastrl.errors import TrainingError, UsageError


def serve(descriptor: int, parent: int) -> None:
    """Answers each (method, arguments) with a result or an error, until the line closes."""
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    service = _Service()
    try:
        while True:
            method, arguments = pickle.loads(connection.recv_bytes())
            try:
                answer = service.call(method, arguments)
            except (UsageError, TrainingError) as error:
                answer = error
            connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
    except (EOFError, ConnectionError):
        pass
    finally:
        if service.group:
            service.group.close()


class _Service:
    def __init__(self) -> None:
        self.group: GymGroup | None = None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if method == "start":
            return self._start(*arguments)
        if method == "goal_reward":
            assert self._goal_reward
            return self._goal_reward(*arguments)
        return getattr(self.group, method)(*arguments)

    def _start(self, pickled_factory: bytes, keywords: dict[str, Any]) -> tuple[Any, ...]:
        try:
            factory = pickle.loads(pickled_factory).fn
        except Exception as error:
            raise cannot_start("cannot load the environment's factory", error) from error
        self.group = GymGroup(factory, **keywords)
        self._goal_reward = self.group.goal_reward()
        return self.group.spec, self.group.episode_limit, self._goal_reward is not None


def _exit_after(parent: int) -> None:
    """A worker that is stuck in a step would never notice that its parent was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)  # One that is not stuck gets to close its environments.
    os._exit(1)
