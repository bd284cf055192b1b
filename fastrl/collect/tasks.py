"""Plays whole episodes on several tasks at once, each with its own weights."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from fastrl.algorithms.adaptation import acting_tensors
from fastrl.algorithms.learner import empty_rollout
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.actor import Actor, make_actor
from fastrl.collect.stopwatch import Stopwatch
from fastrl.cuda.placement import HOST
from fastrl.envs import Envs, Episode
from fastrl.envs.tasks import Family
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.spec import Array, Observations


class Round(NamedTuple):
    """Episodes, task after task."""

    rollout: RolloutBuffer  # One in each column. The rows after its end are not `valid`.
    episodes: list[Episode]  # `env` is the column.


class Play(Protocol):
    def __call__(self, tasks: Sequence[Any], weights: Array, seeds: Sequence[int]) -> Round:
        """`weights` are each task's `acting_tensors`, flattened.

        What happens on a task follows from its own weights and seed, and not from the other tasks.
        """


@torch.no_grad()
def load_flattened(policy: Policy, weights: Array) -> None:
    tensors = acting_tensors(policy).values()
    pieces = torch.tensor(weights).split([each.numel() for each in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))


class TaskPlayer:
    """A `Play`. It opens new environments each time, since EnvPool can only be seeded then."""

    def __init__(
        self, family: Family, like: Policy, *, episodes: int, copies: int, samples: bool = True
    ) -> None:
        """Each task gets `episodes`, `copies` at a time. Without `samples`, likeliest actions."""
        self.stopwatch = Stopwatch()
        self._family = family
        self._like = like
        self._episodes, self._copies, self._samples = episodes, copies, samples
        self._actors: list[tuple[Policy, Actor]] = []

    def __call__(self, tasks: Sequence[Any], weights: Array, seeds: Sequence[int]) -> Round:
        family, copies = self._family, self._copies
        while len(self._actors) < len(tasks):
            policy = copy.deepcopy(self._like)
            HOST.adopt(policy)
            self._actors.append((policy, make_actor(policy)))
        for (policy, _), own in zip(self._actors, weights, strict=False):
            load_flattened(policy, own)

        played = Round(
            empty_rollout(family.spec, family.episode_limit, len(tasks) * self._episodes), []
        )
        columns = np.arange(played.rollout.num_envs).reshape(len(tasks), -1, copies)
        rngs = [np.random.default_rng([seed, 1]) for seed in seeds]  # Apart from the envs' stream.
        with family.open(tasks, seeds, copies=copies) as envs:
            if envs.spec != family.spec:
                raise UsageError(f"all tasks of {family.name} must have the same spaces")
            for turn in columns.swapaxes(0, 1):
                self._play_once(envs, rngs, turn.ravel(), played)
        played.rollout.mark_full()
        played.episodes.sort(key=lambda episode: episode.env)
        return played

    def _play_once(
        self, envs: Envs, rngs: list[np.random.Generator], columns: Array, out: Round
    ) -> None:
        """One episode in each environment."""
        rollout, lap = out.rollout, self.stopwatch.lap
        noises: list[Any] = [
            self._like.draw_noise(rng, rollout.horizon, self._copies) for rng in rngs
        ]
        obs, is_playing = envs.reset(), np.ones(envs.num_envs, bool)
        for time in range(rollout.horizon):
            action, log_prob = self._act(obs, [n[time] if self._samples else None for n in noises])
            lap("actor")
            step = envs.step(self._like.mapping.in_env_units(action))
            lap("env")
            for key, storage in rollout["obs"].items():
                storage[time, columns] = obs[key]
            rollout["action"][time, columns], rollout["log_prob"][time, columns] = action, log_prob
            for name in "reward", "terminated", "truncated":
                rollout[name][time, columns] = getattr(step, name)
            rollout["valid"][time, columns] = is_playing
            for episode in envs.pop_episodes():
                if is_playing[episode.env]:
                    is_playing[episode.env] = False
                    out.episodes.append(episode._replace(env=int(columns[episode.env])))
            obs = step.obs
            lap("buffer")
            if not is_playing.any():
                return
        raise UsageError(
            f"a task of {envs.name} has longer episodes than the first, whose limit is "
            f"{rollout.horizon:,} steps; --max-episode-steps gives all the same one"
        )

    def _act(self, obs: Observations, noises: list[Array | None]) -> tuple[Array, Array]:
        results = []
        for task, ((_, actor), noise) in enumerate(zip(self._actors, noises, strict=False)):
            own = slice(task * self._copies, (task + 1) * self._copies)
            results.append(actor({key: values[own] for key, values in obs.items()}, noise))
        actions, log_probs = zip(*results, strict=True)
        return np.concatenate(actions), np.concatenate(log_probs)
