"""Plays whole episodes of envs with several agents, as a team or against an opponent."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from fastrl.collect.agents.router import Router
from fastrl.collect.evaluation import Evaluation, shares_by_reset
from fastrl.envs import Episode
from fastrl.envs.rendered import ViewerClosedError
from fastrl.spec import Array


class Game(NamedTuple):
    episode: Episode
    returns: Array  # Of each agent.
    is_ours: Array  # Whether the actor played that agent.


@dataclass(frozen=True, kw_only=True)
class Match(Evaluation):
    """The returns are the policy's. It has won if its return is above its opponents' mean."""

    wins: int
    draws: int
    losses: int
    # The same metrics for its games against the run's earlier policies, if it has played any.
    against_snapshots: dict[str, float] = field(default_factory=dict, compare=False)

    @classmethod
    def of_games(cls, games: Sequence[Game], **more: Any) -> Self:
        own = [float(game.returns[game.is_ours].mean()) for game in games]
        margins = np.subtract(own, [game.returns[~game.is_ours].mean() for game in games])
        return cls(
            returns=own,
            lengths=[game.episode.length for game in games],
            success_rate=None,
            infos=[dict(game.episode.info) for game in games],
            wins=int((margins > 0).sum()),
            draws=int((margins == 0).sum()),
            losses=int((margins < 0).sum()),
            **more,
        )

    @property
    def standing(self) -> float:
        """It can only be compared between policies that have played the same snapshots."""
        return self.mean_return + self.against_snapshots.get("return", 0.0)

    def metrics(self) -> dict[str, float]:
        counts = {"win_rate": self.wins, "draw_rate": self.draws, "loss_rate": self.losses}
        rates = {name: count / len(self.returns) for name, count in counts.items()}
        earlier = {f"snapshots_{name}": x for name, x in self.against_snapshots.items()}
        return super().metrics() | rates | earlier


def play_games(router: Router, episodes: int) -> list[Game]:
    """In the order of their envs. Each env has a fixed share of them."""
    seats, envs = router.seats, router.seats.envs
    (owed,) = shares_by_reset(envs, episodes)
    games = []
    with suppress(ViewerClosedError):
        router.reset()
        returns = seats.rewards.astype(np.float64)
        while owed.any():
            router.act()
            router.step()
            returns[seats.begun] = 0
            returns += seats.rewards
            for episode in envs.pop_episodes():
                if owed[env := episode.env]:
                    owed[env] -= 1
                    is_ours = router.column_of.reshape(returns.shape)[env] >= 0
                    games.append(Game(episode, returns[env].copy(), is_ours))
    return sorted(games, key=lambda game: game.episode.env)
