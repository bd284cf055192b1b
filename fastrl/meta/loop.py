"""The loop over families of tasks. Sharing the tasks out among workers changes no result."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from fastrl.collect.actor import empty_rollout
from fastrl.collect.collector import Stopwatch
from fastrl.config.meta import MAMLConfig
from fastrl.distributed.ray.launcher import Launcher, WorkerContext
from fastrl.distributed.ray.pool import WorkerPool
from fastrl.envs import Episode
from fastrl.meta.evaluation import Adapter, open_family, task_seeds
from fastrl.meta.maml import MAML
from fastrl.meta.player import Play, Round, TaskPlayer
from fastrl.meta.tasks import Family
from fastrl.nets.policy import Policy
from fastrl.optim import Meter
from fastrl.runs.job import Job
from fastrl.saved import Saved
from fastrl.spec import Array
from fastrl.training.evaluator import Evaluate
from fastrl.training.loops.base import Loop
from fastrl.training.seed_streams import SeedStream


class MetaLoop(Loop[MAML]):
    """No environment outlasts an update, so the run's streams are all that resuming needs."""

    saved: Saved = (*Loop.saved, "_task_rng", "_env_steps", "_episodes", "_meter")

    def __init__(self, job: Job, closing: ExitStack, launcher: Launcher | None = None) -> None:
        """With a `launcher`, its workers play the training episodes."""
        assert isinstance(job.config, MAMLConfig)
        self.config = config = job.config
        self.family = family = open_family(job.env, config)
        super().__init__(job, closing, family.spec)
        blank = empty_rollout(self.spec, family.episode_limit, config.tasks * config.episodes)
        self.make_learner(blank)
        self._stopwatch = self.collector.stopwatch
        self._pool = launcher and launcher.samplers(task_sampler, self.learner.policy)
        self._play = self._make_player()
        self._task_rng = SeedStream.ENVS.rng(config.seed)
        self._env_steps = 0
        self._episodes: list[Episode] = []
        self._meter = Meter("return_before")

    def _make_player(self) -> Play:
        config = self.config
        if self._pool:
            self._pool.wait_for_start()
            return partial(play_on_workers, self._pool, self.family, config, self._stopwatch)
        player = TaskPlayer(
            self.family, self.learner.policy, episodes=config.episodes, copies=config.num_envs
        )
        player.stopwatch = self._stopwatch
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
            rounds.append(
                self._play(tasks, adaptation.flattened(weights), task_seeds(rng, len(tasks)))
            )
            batches.append(adaptation.batch_of(rounds[-1].rollout, len(tasks)))
            if step < config.inner_steps:
                weights = adaptation.step_each(weights, batches[-1])
            self._stopwatch.lap("update")
        learner.update(batches, progress)

        # Only now: the update has to retrace the inner steps as they were taken.
        for rollout, _ in rounds:
            self.normalizers.observe_rollout(rollout)
            self._env_steps += int(rollout["valid"].sum())
        before = statistics.fmean(episode.score for episode in rounds[0].episodes)
        self._meter.add(return_before=torch.tensor(before))
        self._episodes += rounds[-1].episodes
        self._stopwatch.lap("update")

    def pop_episodes(self) -> list[Episode]:
        """Those of the adapted policies."""
        episodes, self._episodes = self._episodes, []
        return [Episode(*each) for each in episodes]

    def pop_metrics(self) -> dict[str, float]:
        before = {f"episode/{name}": value for name, value in self._meter.pop_means().items()}
        return before | super().pop_metrics() | (self._pool.metrics() if self._pool else {})

    def stop_collecting(self) -> None:
        if self._pool:
            self._pool.close()

    def prepare_evaluation(self) -> None:
        """Each evaluation makes envs for its own tasks."""

    def evaluator(self, policy: Policy) -> Evaluate:
        return Adapter(policy, self.job.env, self.config).evaluate


def task_sampler(context: WorkerContext, closing: ExitStack) -> Play:
    config = context.config
    family = open_family(context.run.env, config)
    return TaskPlayer(family, context.policy, episodes=config.episodes, copies=config.num_envs)


def play_on_workers(
    pool: WorkerPool,
    family: Family,
    config: MAMLConfig,
    stopwatch: Stopwatch,
    tasks: Sequence[Any],
    weights: Array,
    seeds: Sequence[int],
) -> Round:
    """Given the first four arguments, this is a `Play`."""
    shares = np.array_split(np.arange(len(tasks)), config.workers)
    spans = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
    parts: list[Round] = pool.gather([(tasks[span], weights[span], seeds[span]) for span in spans])
    stopwatch.lap("waiting")

    rollout = empty_rollout(family.spec, family.episode_limit, len(tasks) * config.episodes)
    for index, storage in enumerate(rollout.arrays()):
        np.concatenate([part.rollout.arrays()[index] for part in parts], 1, out=storage)
    rollout.mark_full()
    episodes = [
        episode._replace(env=span.start * config.episodes + episode.env)
        for span, part in zip(spans, parts, strict=True)
        for episode in part.episodes
    ]
    stopwatch.lap("buffer")
    return Round(rollout, episodes)
