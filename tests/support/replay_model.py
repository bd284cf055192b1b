"""The slow, obvious twin of the replay buffers, and shorthands that their tests share."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np


@dataclass
class Episode:
    ids: list[int] = field(default_factory=list)
    is_open: bool = True


class ReplayModel:
    """Keeps every step whole and for ever, and works out the rest when asked."""

    def __init__(self, capacity, n_step, gamma, drops_reset_rows):
        self.capacity, self.n_step, self.gamma = capacity, n_step, gamma
        self.drops_reset_rows = drops_reset_rows
        self.steps: list[dict[str, Any]] = []  # By id.
        self.episode_of: list[Episode] = []
        self.latest: dict[int, Episode] = {}  # By env.
        self.just_ended: set[int] = set()
        self.priorities: dict[int, float] = {}
        self.largest_priority = 1.0

    def add(self, env, step, valid):
        is_reset_row = self.drops_reset_rows and env in self.just_ended
        self.just_ended.discard(env)
        ends = step["terminated"] or step["truncated"]
        if ends and not is_reset_row:
            self.just_ended.add(env)
        if is_reset_row or not valid:
            return
        episode = self.latest.get(env)
        if episode and not same(self.steps[episode.ids[-1]]["next_obs"], step["obs"]):
            episode.is_open = False
        if not (episode and episode.is_open):
            episode = self.latest[env] = Episode()
        episode.ids.append(len(self.steps))
        self.steps.append(step)
        self.episode_of.append(episode)
        if ends:
            episode.is_open = False
        self._admit()

    def end_episode(self, env):
        self.just_ended.discard(env)
        if env in self.latest:
            self.latest[env].is_open = False
        self._admit()

    def update_priority(self, id_, priority):
        if id_ in self.stored():
            self.priorities[id_] = priority
            self.largest_priority = max(self.largest_priority, priority)

    def stored(self):
        return range(max(0, len(self.steps) - self.capacity), len(self.steps))

    def window(self, id_):
        return [later for later in self.episode_of[id_].ids if later >= id_][: self.n_step]

    def drawable(self):
        return [
            id_
            for id_ in self.stored()
            if len(self.window(id_)) == self.n_step or not self.episode_of[id_].is_open
        ]

    def transition(self, id_):
        window = [self.steps[step] for step in self.window(id_)]
        return {
            **{name: window[0][name] for name in ("obs", "action", "extras")},
            **{name: window[-1][name] for name in ("next_obs", "next_extras")},
            "reward": sum(self.gamma**k * step["reward"] for k, step in enumerate(window)),
            "discount": 0 if window[-1]["terminated"] else self.gamma ** len(window),
        }

    def sequence(self, id_, length):
        """Its real steps."""
        episode, steps = self.episode_of[id_], []
        for each in [later for later in episode.ids if later >= id_][:length]:
            step, is_last = self.steps[each], each == episode.ids[-1] and not episode.is_open
            discount = 0 if step["terminated"] else self.gamma
            truncated = is_last and not step["terminated"]
            steps.append(step | {"id": each, "discount": discount, "truncated": truncated})
        return steps

    def goal_steps(self, id_, strategy):
        """The steps whose achieved goal may become that of this one."""
        ids = [step for step in self.episode_of[id_].ids if step in self.stored()]
        return {"episode": ids, "final": ids[-1:], "future": ids[ids.index(id_) :]}[strategy]

    def _admit(self):
        for id_ in self.drawable():
            self.priorities.setdefault(id_, self.largest_priority)


def same(one, other):
    """Whether arrays, or dicts of them, hold the same values."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    return np.array_equal(one, other)


def as_dict(batch):
    return {each.name: getattr(batch, each.name) for each in fields(batch)}


def row_of(rows, index):
    if isinstance(rows, dict):
        return {key: row_of(part, index) for key, part in rows.items()}
    return rows[index]


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def by_id(buffer):
    """Every drawable transition of a small buffer."""
    rows = as_dict(buffer.sample(512))
    return {int(id_): row_of(rows, index) for index, id_ in enumerate(rows["id"])}


def step(obs, next_obs, reward=0.0, **others):
    """The keywords of an `add` for one environment."""
    defaults = {"action": 0, "terminated": False, "truncated": False}
    return {"obs": obs, "next_obs": next_obs, "reward": reward, **defaults, **others}


def count_up(buffer, steps, start=0):
    """Adds an open episode in which step t leads from t to t + 1, and pays t + 1."""
    for t in range(start, start + steps):
        buffer.add(**step(t, t + 1, t + 1))
    return buffer


def assert_frequencies(draws, probabilities):
    """Pearson's chi-square test, failing a correct sampler about once in 10^4 seeds."""
    expected = np.asarray(probabilities, float) / np.sum(probabilities) * np.size(draws)
    counts = np.bincount(np.ravel(draws), minlength=len(expected))
    possible = expected > 0
    assert not counts[~possible].any()
    statistic = np.sum((counts - expected)[possible] ** 2 / expected[possible])
    freedom = possible.sum() - 1
    # The Wilson-Hilferty approximation of the quantile.
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 3.72 * (2 / (9 * freedom)) ** 0.5) ** 3
