"""What the environments have done since anyone last asked: episodes, and means of `info`."""

import math
import threading
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from fastrl import _core
from fastrl.envs.simulator import Info, Outcome
from fastrl.spec import Array

Totals: TypeAlias = dict[str, tuple[float, int]]  # For each key, a sum and its number of terms.


def add_total(totals: Totals, key: str, total: float, count: int) -> None:
    total_before, count_before = totals.get(key, (0.0, 0))
    totals[key] = total_before + total, count_before + count


def means_of(totals: Totals) -> dict[str, float]:
    return {key: total / count for key, (total, count) in totals.items() if count}


class _EpisodeFields(NamedTuple):
    env: int
    score: float
    length: int
    success: bool | None  # None if the environment does not say.


class Episode(_EpisodeFields):
    """A finished episode. It unpacks to its first four attributes.

    Attributes:
        env: The index of the env that played it.
        score: The episode's return.
        length: The number of steps.
        success: Whether it succeeded, or None if the env does not report success.
        info: The last step's `info`, with nested keys joined by dots.
    """

    info: Mapping[str, Any] = MappingProxyType({})

    def with_info(self, info: Mapping[str, Any]) -> Self:
        if info:
            self.info = info
        return self


class EpisodeLog:
    """One thread may record while another pops."""

    saved = ("unread",)

    def __init__(self, num_envs: int, *, resets_at_once: bool = False) -> None:
        self._tracker = _core.EpisodeTracker(num_envs, resets_at_once)
        self._final_info: dict[int, Info] = {}
        self._partial: set[int] = set()  # The envs whose open episode began unseen.
        self._episodes: list[Episode] = []
        self._info_totals: Totals = {}
        self.info_counts: Counter[str] = Counter()  # Steps with a value. Empty before the first.
        self._success = np.full(num_envs, math.nan)
        self._lock = threading.Lock()

    def record(self, outcome: Outcome) -> tuple[Array, int, int]:
        """Gives (valid, valid rows, episodes finished), and zeroes the reward of reset rows."""
        envs, success = outcome.envs, outcome.success
        with self._lock:
            counts = self._tracker.record(
                outcome.reward,
                outcome.terminated,
                outcome.truncated,
                outcome.score,
                outcome.game_over,
                envs,
            )
            if outcome.info:
                self._add_info(outcome.info, valid=counts[0])
            if counts[2] and (success is not None or outcome.final_info):
                if success is not None:
                    self._success[slice(None) if envs is None else envs] = success
                for row, final in (outcome.final_info or {}).items():
                    self._final_info[row if envs is None else envs.item(row)] = final
                self._collect_episodes()  # Without either, they can wait in the tracker.
        return counts

    def restart(self, *, midway: bool = False) -> None:
        """Forgets the episodes that are still open. Those that go on `midway` will not count."""
        with self._lock:
            self._collect_episodes()
            self._tracker.restart()
            self._partial = set(range(len(self._success) if midway else 0))

    def pop_episodes(self) -> list[Episode]:
        with self._lock:
            self._collect_episodes()
            episodes, self._episodes = self._episodes, []
        return episodes

    def pop_info_totals(self) -> Totals:
        with self._lock:
            totals, self._info_totals = self._info_totals, {}
        return totals

    @property
    def unread(self) -> dict[str, Any]:
        """What the next pops would give."""
        with self._lock:
            self._collect_episodes()
            return {"episodes": list(self._episodes), "info": dict(self._info_totals)}

    @unread.setter
    def unread(self, stored: dict[str, Any]) -> None:
        with self._lock:
            self._tracker.pop_finished()
            self._episodes = [Episode(*episode) for episode in stored["episodes"]]
            self._info_totals = dict(stored["info"])

    def _add_info(self, info: dict[str, Array], valid: Array) -> None:
        for key, values in info.items():
            given = values[valid]
            given = given[~np.isnan(given)]
            self.info_counts[key] += given.size
            add_total(self._info_totals, key, float(given.sum(dtype=float)), given.size)

    def _collect_episodes(self) -> None:
        for env, score, length in self._tracker.pop_finished():
            flag = self._success.item(env)
            succeeded = None if math.isnan(flag) else bool(flag)
            episode = Episode(env, score, length, succeeded)
            if env in self._partial:
                self._partial.remove(env)
            else:
                self._episodes.append(episode.with_info(self._final_info.pop(env, {})))
