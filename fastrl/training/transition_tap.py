"""Shows callbacks the transitions of the training environments."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError
from typing import Any

import numpy as np

from fastrl.envs import Envs, Step
from fastrl.envs.simulator import Info, Outcome
from fastrl.runs.run import TransitionBatch
from fastrl.spec import SOLE_KEY, Array, Observations

_LEARNED_FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated"
_CHECKED_BATCHES = 100  # After these, only the rewards are checked, which costs next to nothing.
_ONLY_A_COPY = (
    "on_transitions gets a copy, so the run does not learn from what it changes. "
    "To change rewards, observations or actions, wrap the env."
)

logger = logging.getLogger(__name__)


class TransitionTap:
    """Delivers in the thread that made it: at once if that steps the environments, else later."""

    def __init__(self, envs: Envs, deliver: Callable[[TransitionBatch], None]) -> None:
        self._deliver = deliver
        self._delivered = 0
        self._has_warned = False
        self._thread = threading.get_ident()
        self._waiting: deque[TransitionBatch] = deque()
        self._spec = envs.spec
        self._is_dict = envs.spec.is_dict or envs.spec.masked
        self._envs = envs
        self.on_restart()
        actions = envs.spec.actions
        self._actions = np.zeros((envs.num_envs, *actions.shape), actions.dtype)
        envs.keep_info()
        envs.watchers.append(self)

    def on_send(self, envs: Array, actions: Array, extras: Mapping[str, Array]) -> None:
        self._actions[envs] = actions.reshape(len(envs), *self._actions.shape[1:])

    def on_step(self, envs: Array, step: Step, outcome: Outcome) -> None:
        (rows,) = step.valid.nonzero()
        ids = envs[rows]
        if len(ids):
            batch = TransitionBatch(
                env_ids=ids,
                obs=self._take(self._obs, ids),
                action=self._spec.nested_actions(self._actions[ids]),
                reward=step.reward[rows],
                next_obs=self._take(step.obs, rows),
                terminated=step.terminated[rows],
                truncated=step.truncated[rows],
                info=_batched(outcome.whole_info or {}, rows),
            )
            self._waiting.append(batch)
        for key, latest in self._obs.items():
            latest[envs] = self._envs.latest_obs[key]
        if threading.get_ident() == self._thread:
            self.catch_up()

    def on_restart(self) -> None:
        self._obs = {key: rows.copy() for key, rows in self._envs.latest_obs.items()}

    def catch_up(self) -> None:
        for _ in range(len(self._waiting)):
            self._deliver_and_check(self._waiting.popleft())

    def _deliver_and_check(self, batch: TransitionBatch) -> None:
        self._delivered += 1
        names = _LEARNED_FIELDS if self._delivered <= _CHECKED_BATCHES else ("reward",)
        before = {name: _contents(getattr(batch, name)) for name in names}
        try:
            self._deliver(batch)
        except FrozenInstanceError as error:
            error.add_note(_ONLY_A_COPY)
            raise
        for name, contents in before.items():
            if not self._has_warned and _contents(getattr(batch, name)) != contents:
                self._has_warned = True
                logger.warning("A callback wrote to batch.%s. %s", name, _ONLY_A_COPY)

    def _take(self, obs: Observations, rows: Array) -> Array | Observations:
        taken = {key: values[rows] for key, values in obs.items()}
        return taken if self._is_dict else taken[SOLE_KEY]


def _contents(field: object) -> object:
    if isinstance(field, dict | tuple):
        return [_contents(part) for part in (field.values() if isinstance(field, dict) else field)]
    return field.tobytes() if isinstance(field, np.ndarray) else None


def _batched(info: Sequence[Info] | Info, rows: Array) -> dict[str, Array]:
    if isinstance(info, dict):
        return {key: values[rows] for key, values in info.items()}
    chosen = [info[row] for row in rows]
    keys = dict.fromkeys(key for each in chosen for key in each)
    return {key: _column([each.get(key) for each in chosen]) for key in keys}


def _column(values: list[Any]) -> Array:
    is_numeric = all(isinstance(value, int | float | np.generic | np.ndarray) for value in values)
    if is_numeric and len({np.shape(value) for value in values}) == 1:
        return np.array(values)
    return np.fromiter(values, object, len(values))
