"""Adapts a policy to tasks that it has not seen, and evaluates it on those."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastrl.collect.evaluation import Evaluation, success_rate
from fastrl.config.meta import MAMLConfig
from fastrl.envs import EnvSource
from fastrl.errors import TrainingError, UsageError
from fastrl.meta.maml import Adaptation
from fastrl.meta.player import TaskPlayer, load_flattened
from fastrl.meta.tasks import Family
from fastrl.nets.policy import Policy
from fastrl.spec import Array
from fastrl.training.resources import env_cores
from fastrl.training.seed_streams import SeedStream


def open_family(source: EnvSource, config: MAMLConfig) -> Family:
    return Family(
        source,
        options=config.env_option,
        max_episode_steps=config.max_episode_steps,
        history=config.history,
        threads=config.env_threads or env_cores(config),
    )


def task_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(2**63, size=count).tolist()


@dataclass(frozen=True, kw_only=True)
class MetaEvaluation(Evaluation):
    """An entry for each held-out task. All but `returns_before` are after adapting to it."""

    returns_before: list[float]

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"return_before": statistics.fmean(self.returns_before)}


class Adapter:
    """Adapts copies of a policy, which it leaves as it is."""

    def __init__(self, policy: Policy, source: EnvSource, config: MAMLConfig) -> None:
        policy.allow_recording(config.compile)
        self._policy = policy
        self._config = config
        self._family = family = open_family(source, config)
        if (
            family.spec.with_only(policy.spec.fields).with_stacks_as_vectors()
            != policy.spec.with_stacks_as_vectors()
        ):
            raise UsageError(
                f"the policy is for {policy.spec}, but {family.name} has {family.spec}"
            )
        self._adaptation = Adaptation(policy, config)
        self._explore = TaskPlayer(family, policy, episodes=config.episodes, copies=config.num_envs)
        self._score = TaskPlayer(family, policy, episodes=1, copies=1, samples=False)

    def adapted(self, task: Any) -> Policy:
        policy = copy.deepcopy(self._policy)
        load_flattened(policy, self._weights([task], SeedStream.ACTOR.rng(self._config.seed))[0])
        return policy

    def evaluate(self, stream: SeedStream) -> MetaEvaluation:
        config, adaptation, rng = self._config, self._adaptation, stream.rng(self._config.seed)
        held_out = self._family.sample(rng, config.eval_episodes, held_out=True)
        starts = task_seeds(rng, len(held_out))  # The same before and after.
        before, after = [], []
        for first in range(0, len(held_out), config.tasks):
            tasks, seeds = (each[first : first + config.tasks] for each in (held_out, starts))
            initial = adaptation.flattened(adaptation.start(len(tasks)))
            before += self._score(tasks, initial, seeds).episodes
            after += self._score(tasks, self._weights(tasks, rng), seeds).episodes
        return MetaEvaluation(
            returns=[episode.score for episode in after],
            lengths=[episode.length for episode in after],
            success_rate=success_rate(after),
            infos=[dict(episode.info) for episode in after],
            returns_before=[episode.score for episode in before],
        )

    def _weights(self, tasks: Sequence[Any], rng: np.random.Generator) -> Array:
        adaptation = self._adaptation
        weights = adaptation.start(len(tasks))
        for _ in range(self._config.adaptation_steps):
            played = self._explore(
                tasks, adaptation.flattened(weights), task_seeds(rng, len(tasks))
            )
            try:
                weights = adaptation.step_each(
                    weights, adaptation.batch_of(played.rollout, len(tasks))
                )
            except FloatingPointError as error:
                raise TrainingError(str(error)) from error
        return adaptation.flattened(weights)
