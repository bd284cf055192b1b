"""Plays whole episodes with an actor, as evaluation does."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastrl.collect.actor import Actor
from fastrl.envs import Envs, Episode
from fastrl.envs.rendered import ViewerClosedError
from fastrl.spec import Array


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The results of a policy's evaluation episodes.

    Attributes:
        returns, lengths: Each episode's return and length.
        mean_return, std_return: The mean and standard deviation of `returns`.
        success_rate: None unless the env reports success.
        infos: The `info` of each episode's last step.
        info_means: The mean over episodes of each `info` entry that is a finite scalar or a bool.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None
    infos: list[dict[str, Any]] = field(default_factory=list, compare=False)

    @staticmethod
    def of(episodes: Sequence[Episode]) -> "Evaluation":
        return Evaluation(
            returns=[episode.score for episode in episodes],
            lengths=[episode.length for episode in episodes],
            success_rate=success_rate(episodes),
            infos=[dict(episode.info) for episode in episodes],
        )

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)

    @property
    def info_means(self) -> dict[str, float]:
        """Of each entry that is one finite number or flag, over the episodes that have it."""
        numbers: dict[str, list[float]] = {}
        for key, value in (entry for info in self.infos for entry in info.items()):
            is_numeric = isinstance(value, int | float | np.generic | np.ndarray)
            array = np.asarray(value if is_numeric else ())
            if array.size == 1 and array.dtype.kind in "biuf" and np.isfinite(array).all():
                numbers.setdefault(key, []).append(float(array.item()))
        return {key: statistics.fmean(values) for key, values in numbers.items()}

    def metrics(self) -> dict[str, float]:
        """What a run logs of it."""
        success = {} if self.success_rate is None else {"success_rate": self.success_rate}
        return {"return": self.mean_return, **success}


def success_rate(episodes: Iterable[Episode]) -> float | None:
    outcomes = [episode.success for episode in episodes if episode.success is not None]
    return statistics.fmean(outcomes) if outcomes else None


def shares_by_reset(envs: Envs, episodes: int) -> Iterator[Array]:
    """For each reset of all envs, the episodes that each then owes.

    The shares are fixed, since taking the first episodes to end would favour short ones. A batched
    env is reset for each episode, as its rows cannot be cut short or given options one by one.
    """
    at_once = envs.batching.episodes_per_reset if envs.batching else episodes
    for first in range(0, episodes, at_once):
        count = min(at_once, episodes - first)
        yield count // envs.num_envs + (np.arange(envs.num_envs) < count % envs.num_envs)


def play(actor: Actor, envs: Envs, episodes: int) -> Evaluation:
    rounds: list[list[Episode]] = []
    ids = np.arange(envs.num_envs)
    with suppress(ViewerClosedError):
        for owed in shares_by_reset(envs, episodes):
            rounds.append([])
            envs.reset()
            actor.reset(ids)
            while owed.any():
                step = envs.step(actor.in_env_units(actor.act(ids, envs.latest_obs)[0]))
                actor.reset_restarted(ids, step, envs)
                for episode in envs.pop_episodes():
                    if owed[episode.env]:
                        owed[episode.env] -= 1
                        rounds[-1].append(episode)
    return Evaluation.of([each for own in rounds for each in sorted(own, key=lambda x: x.env)])
