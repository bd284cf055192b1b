"""The loop over families of tasks, and adapting a policy to tasks that it has not seen."""

import copy
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastrl.algorithms.adaptation import Adaptation
from fastrl.algorithms.learner import Saved, empty_rollout
from fastrl.algorithms.maml import MAML
from fastrl.collect.evaluation import Evaluation, success_rate
from fastrl.collect.stopwatch import Stopwatch
from fastrl.collect.tasks import Play, TaskPlayer, load_flattened
from fastrl.config.base import RunConfig
from fastrl.config.meta import MAMLConfig
from fastrl.engine import Meter
from fastrl.envs import EnvSource, Episode
from fastrl.envs.tasks import Family
from fastrl.errors import TrainingError, UsageError
from fastrl.nets.policy import Policy
from fastrl.spec import Array
from fastrl.training.job import Job
from fastrl.training.loop import Evaluate, Loop
from fastrl.training.seeds import Stream
from fastrl.training.threads import env_cores


def open_family(source: EnvSource, config: MAMLConfig) -> Family:
    return Family(
        source,
        options=config.env_option,
        max_episode_steps=config.max_episode_steps,
        history=config.history,
        threads=config.env_threads or env_cores(config),
    )


def _seeds(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(2**63, size=count).tolist()


class MetaLoop(Loop):
    """No environment outlasts an update, so the run's streams are all that resuming needs."""

    saved: Saved = (*Loop.saved, "_task_rng", "_env_steps", "_episodes", "_meter")
    learner: MAML

    def __init__(self, job: Job, closing: ExitStack) -> None:
        assert isinstance(job.recipe.config, MAMLConfig)
        self.config = config = job.recipe.config
        self.family = family = open_family(job.env, config)
        super().__init__(job, closing, family.spec)
        blank = empty_rollout(self.spec, family.episode_limit, config.tasks * config.episodes)
        self.learner = self.make_learner(blank)
        self.stopwatch = Stopwatch()
        self._play = self.make_player(closing)
        self._task_rng = Stream.ENVS.rng(config.seed)
        self._env_steps = 0
        self._episodes: list[Any] = []
        self._meter = Meter("return_before")

    def make_player(self, closing: ExitStack) -> Play:
        """All training episodes come from this."""
        config = self.config
        player = TaskPlayer(
            self.family, self.learner.policy, episodes=config.episodes, copies=config.num_envs
        )
        player.stopwatch = self.stopwatch
        return player

    @property
    def env_steps(self) -> int:
        return self._env_steps

    def advance(self) -> None:
        config, learner, rng = self.config, self.learner, self._task_rng
        adaptation, progress = learner.adaptation, self._env_steps / config.steps
        tasks = self.family.sample(rng, config.tasks)
        weights, rounds, batches = adaptation.start(config.tasks), [], []
        for step in range(config.inner_steps + 1):
            rounds.append(self._play(tasks, adaptation.flattened(weights), _seeds(rng, len(tasks))))
            batches.append(adaptation.batch_of(rounds[-1].rollout, len(tasks)))
            if step < config.inner_steps:
                weights = adaptation.step_each(weights, batches[-1])
            self.stopwatch.lap("update")
        learner.update(batches, progress)

        # Only now: the update has to retrace the inner steps as they were taken.
        for rollout, _ in rounds:
            learner.policy.inputs.observe(rollout.flat("obs"), rollout.flat("valid"))
            self._env_steps += int(rollout["valid"].sum())
        before = statistics.fmean(episode.score for episode in rounds[0].episodes)
        self._meter.add(return_before=torch.tensor(before))
        self._episodes += rounds[-1].episodes
        self.stopwatch.lap("update")

    def pop_episodes(self) -> list[Episode]:
        """Those of the adapted policies."""
        episodes, self._episodes = self._episodes, []
        return [Episode(*each) for each in episodes]

    def pop_metrics(self) -> dict[str, float]:
        before = {f"episode/{name}": value for name, value in self._meter.pop_means().items()}
        return before | super().pop_metrics()

    @classmethod
    def evaluator_for(cls, policy: Policy, env: EnvSource, config: RunConfig) -> Evaluate:
        assert isinstance(config, MAMLConfig)
        return Adapter(policy, env, config).evaluate


@dataclass(frozen=True, kw_only=True)
class MetaEvaluation(Evaluation):
    """An entry for each held-out task. All but `returns_before` are after adapting to it."""

    returns_before: list[float]

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"return_before": statistics.fmean(self.returns_before)}


class Adapter:
    """Adapts copies of a policy, which it leaves as it is."""

    def __init__(self, policy: Policy, source: EnvSource, config: MAMLConfig) -> None:
        self._policy = policy
        self._config = config
        self._family = family = open_family(source, config)
        if family.spec != policy.spec:
            raise UsageError(
                f"the policy is for {policy.spec}, but {family.name} has {family.spec}"
            )
        self._adaptation = Adaptation(policy, config)
        self._explore = TaskPlayer(family, policy, episodes=config.episodes, copies=config.num_envs)
        self._score = TaskPlayer(family, policy, episodes=1, copies=1, samples=False)

    def adapted(self, task: Any) -> Policy:
        policy = copy.deepcopy(self._policy)
        load_flattened(policy, self._weights([task], Stream.ACTOR.rng(self._config.seed))[0])
        return policy

    def evaluate(self, stream: Stream) -> MetaEvaluation:
        config, adaptation, rng = self._config, self._adaptation, stream.rng(self._config.seed)
        held_out = self._family.sample(rng, config.eval_episodes, held_out=True)
        starts = _seeds(rng, len(held_out))  # The same before and after.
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
            returns_before=[episode.score for episode in before],
        )

    def _weights(self, tasks: Sequence[Any], rng: np.random.Generator) -> Array:
        adaptation = self._adaptation
        weights = adaptation.start(len(tasks))
        for _ in range(self._config.adaptation_steps):
            played = self._explore(tasks, adaptation.flattened(weights), _seeds(rng, len(tasks)))
            try:
                weights = adaptation.step_each(
                    weights, adaptation.batch_of(played.rollout, len(tasks))
                )
            except FloatingPointError as error:
                raise TrainingError(str(error)) from error
        return adaptation.flattened(weights)
