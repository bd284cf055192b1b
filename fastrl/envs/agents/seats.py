"""A row for each agent of each env, in which a transition runs from a move to the next turn."""

from typing import NamedTuple

import numpy as np

from fastrl.envs.agents.joint import (
    DUE,
    INDEX_KEY,
    MASKS_KEY,
    REWARDS_KEY,
    STATE_KEY,
    STATUS_KEY,
    TERMINATED,
    TRUNCATED,
    WAITING,
)
from fastrl.envs.batch import Envs
from fastrl.envs.history import History
from fastrl.errors import TrainingError
from fastrl.saved import SavedKey
from fastrl.spec import MASK_KEY, Array, EnvSpec, Observations


class Completed(NamedTuple):
    """The transitions that one step of the envs has completed."""

    rows: Array
    reward: Array  # All that was paid since the row's move, also for the moves of others.
    terminated: Array
    truncated: Array


class Seats:
    """Agent a of env e has row `e * num_agents + a`. `spec` is one that `seat_spec` gave.

    Write an action into `moves` for each row that is `due`, and call `step`. An agent that is
    absent, or whose episode ends before it has moved, completes no transition.
    """

    saved_with_episodes = (
        *("moves", "_status", "_has_moved", "_owed"),
        SavedKey("history", attribute="_history", optional=True),
    )

    def __init__(self, envs: Envs, spec: EnvSpec) -> None:
        assert envs.spec.agents
        self.envs, self.spec = envs, spec
        self._names, own = envs.spec.agents.names, envs.spec.agents.spec
        self.num_agents = len(self._names)
        self.num_rows = count = envs.num_envs * self.num_agents
        self.moves = np.zeros((count, spec.actions.width), np.float32)  # In the env's units.
        self._status = np.zeros(count, np.int8)
        self._has_moved, self._owed = np.zeros(count, bool), np.zeros(count, np.float32)
        self._own_keys = list(own.fields)
        # The joint field that each part of the state is.
        self._state_keys = {
            key: key if key in envs.spec.fields else key.removeprefix(f"{STATE_KEY}.")
            for key in spec.fields
            if key not in (*own.fields, INDEX_KEY)
        }
        self._history = History(spec.fields, spec.history) if spec.history > 1 else None
        self._offsets = spec.choices.offsets if spec.choices else None

    def reset(self) -> None:
        self.envs.reset()
        self._has_moved[:] = False
        if self._history:
            self._history.restart(self._newest(np.arange(self.num_rows)))
        self._status[:] = self.envs.latest_obs[STATUS_KEY].ravel()
        self._owed[:] = 0
        self.begun = np.arange(self.envs.num_envs)  # The envs that have just been reset.
        self.joined = self.due  # The rows that are at the first turn of their episode.

    @property
    def due(self) -> Array:
        return (self._status == DUE).nonzero()[0]

    def first_due(self, envs: Array) -> Array:
        """The first agent that is due in each of these."""
        return (self._status.reshape(-1, self.num_agents)[envs] == DUE).argmax(1)

    @property
    def rewards(self) -> Array:
        """[envs, agents], of the last step or reset."""
        return self.envs.latest_obs[REWARDS_KEY]

    def observe(self, rows: Array) -> Observations:
        """For rows that are due, or that the last step has completed."""
        if self._history:
            obs = {key: stacks[rows] for key, stacks in self._history.stacks.items()}
        else:
            obs = self._newest(rows)
        if self.spec.masked:
            obs[MASK_KEY] = self.envs.latest_obs[MASKS_KEY][np.divmod(rows, self.num_agents)]
        return obs

    def require_choices(self, rows: Array, obs: Observations) -> None:
        if self._offsets is None or MASK_KEY not in obs:
            return
        if not (is_fine := np.logical_or.reduceat(obs[MASK_KEY], self._offsets, axis=1)).all():
            env, agent = divmod(rows[np.argwhere(~is_fine)[0, 0]], self.num_agents)
            raise TrainingError(
                f"{self.envs.name} at step {self.envs.steps}: the mask of {self._names[agent]!r} "
                f"in env {env} allows no action, though it is that agent's turn"
            )

    def step(self) -> Completed:
        self._has_moved |= self._status == DUE
        step = self.envs.step(self.moves.reshape(self.envs.num_envs, -1))
        status = step.obs[STATUS_KEY]
        if (is_over := step.terminated | step.truncated).any():  # It is for all who were in play.
            ending = np.where(step.terminated, TERMINATED, TRUNCATED)[:, None]
            status = np.where(is_over[:, None] & (status <= DUE), ending, status)
        self._status[:] = status = status.ravel()
        self._owed += step.obs[REWARDS_KEY].ravel()

        has_news = status != WAITING
        (rows,) = (has_news & self._has_moved).nonzero()
        (self.begun,) = (~step.valid).nonzero()
        (self.joined,) = ((status == DUE) > self._has_moved).nonzero()
        reached = status[rows]
        completed = Completed(rows, self._owed[rows], reached == TERMINATED, reached == TRUNCATED)
        self._has_moved[rows], self._owed[has_news] = False, 0
        if self._history:
            self._history.push(self._newest(rows), rows, None)
            self._history.push(
                self._newest(self.joined), self.joined, np.ones_like(self.joined, bool)
            )
        return completed

    def _newest(self, rows: Array) -> Observations:
        joint = self.envs.latest_obs
        envs, agents = np.divmod(rows, self.num_agents)
        obs = {key: joint[key][envs, agents] for key in self._own_keys}
        if INDEX_KEY in self.spec.fields:
            obs[INDEX_KEY] = agents
        for key, source in self._state_keys.items():
            obs[key] = joint[source].take(envs, 0)
        return obs
