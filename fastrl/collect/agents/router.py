"""Routes each agent's turn to the policy that plays it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastrl.collect.actor import Actor, Extras
from fastrl.envs.agents.seats import Completed, Seats
from fastrl.spec import Array, Observations


class Player(Protocol):
    """What it takes to be an opponent. An `Actor` is one."""

    def act(self, env_ids: Array, obs: Observations) -> tuple[Array, Extras]: ...

    def reset(self, env_ids: Array) -> None: ...

    @property
    def in_env_units(self) -> Callable[[Array], Array]: ...


class Turns(NamedTuple):
    """The moves that the actor has just chosen."""

    columns: Array
    obs: Observations
    action: Array
    extras: Extras


def count_columns(num_envs: int, num_agents: int, contested: int) -> int:
    return contested + (num_envs - contested) * num_agents


class Router:
    """The actor plays one agent in each of the first `contested` envs, and all in the other envs.

    The rest are the opponent's. Each agent that the actor plays has a column for the length of an
    episode, by which the actor, rollouts and replay know it as they would a single-agent env.
    Columns move on by one seat with each episode, so each gets its share of first moves.
    """

    saved = ("actor",)
    saved_with_episodes = ("seats", "column_of", "_episodes")

    def __init__(
        self, seats: Seats, actor: Actor, opponent: Player | None = None, contested: int = 0
    ) -> None:
        self.seats, self.actor, self._opponent = seats, actor, opponent if contested else None
        count, agents = seats.envs.num_envs, seats.num_agents
        self.num_columns = count_columns(count, agents, contested)
        self._widths = np.where(np.arange(count) < contested, 1, agents)[:, None]
        self._first_columns = self._widths.cumsum(0) - self._widths
        self.column_of = np.zeros(seats.num_rows, np.int64)  # -1 for the opponent's rows.
        self._episodes = np.arange(count)  # Counted from each env's number, so that they differ.

    def reset(self) -> None:
        self.seats.reset()
        self._take_in_newcomers()

    def due(self) -> tuple[Array, Array]:
        """The rows in which it is the actor's turn, and their columns."""
        rows = self.seats.due
        rows = rows[self.column_of[rows] >= 0] if self._opponent else rows
        return rows, self.column_of[rows]

    def act(self) -> Turns | None:
        """Chooses the move of every row that is due. None if the actor has none."""
        rows = self.seats.due
        if self._opponent:
            is_ours = self.column_of[rows] >= 0
            theirs, rows = rows[~is_ours], rows[is_ours]
            if len(theirs):
                self._move(self._opponent, theirs, theirs)
        return self._move(self.actor, rows, self.column_of[rows]) if len(rows) else None

    def step(self) -> tuple[Array, Completed]:
        """Gives the actor's transitions that this completes, after their columns."""
        completed = self.seats.step()
        columns = self.column_of[completed.rows]
        if self._opponent:
            (ours,) = (columns >= 0).nonzero()
            columns, completed = columns[ours], Completed(*(each[ours] for each in completed))
        self._take_in_newcomers()
        return columns, completed

    def _move(self, player: Player, rows: Array, ids: Array) -> Turns:
        obs = self.seats.observe(rows)
        self.seats.require_choices(rows, obs)
        action, extras = player.act(ids, obs)
        self.seats.moves[rows] = player.in_env_units(action)
        return Turns(ids, obs, action, extras)

    def _take_in_newcomers(self) -> None:
        seats, envs, count = self.seats, self.seats.begun, self.seats.num_agents
        if len(envs):
            # Counted from whoever moves first, since some games draw lots for that.
            home = seats.first_due(envs) + self._episodes[envs]
            places = (np.arange(count) - home[:, None]) % count
            columns = np.where(places < self._widths[envs], self._first_columns[envs] + places, -1)
            self.column_of.reshape(-1, count)[envs] = columns
            self._episodes[envs] += 1
        if len(rows := seats.joined):
            columns = self.column_of[rows]
            if self.actor.has_state:
                self.actor.reset(columns[columns >= 0])
            if self._opponent:
                self._opponent.reset(rows[columns < 0])
