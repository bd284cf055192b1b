"""The site of a run whose environments are on Ray workers, and the collectors that it makes."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fastrl.algorithms.common.learner import Learner
from fastrl.buffers import ReplayBuffer
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.checkpoint.state import parts_of
from fastrl.collect.collector import (
    Observe,
    Out,
    Result,
    RolloutSource,
    TransitionSource,
    TransitionWriter,
)
from fastrl.collect.evaluation import Evaluation
from fastrl.collect.weights import Weights, tensors_of
from fastrl.config.base import RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.distributed.ray.launcher import Launcher, RoleType
from fastrl.distributed.ray.pool import Arrival, Request, WorkerPool
from fastrl.distributed.ray.roles import (
    EvaluationSampler,
    RolloutPart,
    RolloutSampler,
    TransitionPart,
    TransitionSampler,
)
from fastrl.distributed.reports import ReportingCollector
from fastrl.envs import Envs
from fastrl.nets.critic import CriticMemory
from fastrl.nets.normalizer import RewardScaler
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.spec import Array, Observations
from fastrl.training.environments import open_training_envs
from fastrl.training.evaluator import Evaluate, EvaluationEnvs
from fastrl.training.normalizers import Normalizers
from fastrl.training.seed_streams import SeedStream, seed_of_process
from fastrl.training.site import Site, critic_memory_of

# One to work on and one waiting, so that a worker never rests while the learner keeps up.
_TRANSITION_TASKS = 2


class WorkerSite(Site):
    steps_envs = False

    def __init__(self, job: Job, closing: ExitStack) -> None:
        super().__init__(job, closing)
        self._launcher = Launcher(job, closing)

    @cached_property
    def envs(self) -> Envs:
        """One that is never stepped. It describes them all, and may know the goal reward."""
        config = replace(self.job.config, collect="sync", env_workers=None, env_threads=1)
        return self.closing.enter_context(open_training_envs(self.job, config, describing=1))

    def start_workers(
        self, role: RoleType, policy: Policy, critics: CriticMemory | None = None
    ) -> WorkerPool:
        """Gives those that collect. Any that evaluate start beside them."""
        samplers = self._launcher.samplers(role, policy, critics)
        self._evaluators = self._launcher.evaluators(EvaluationSampler, policy)
        for pool in filter(None, (samplers, self._evaluators)):
            pool.wait_for_start()
        return samplers

    def rollouts(
        self, config: RolloutConfig, learner: Learner, normalizers: Normalizers
    ) -> RolloutSource:
        pool = self.start_workers(RolloutSampler, learner.policy, critic_memory_of(learner))
        return RolloutsFromWorkers(pool, learner, self.job.first_step, config)

    def transitions(
        self,
        config: OffPolicyConfig,
        learner: Learner,
        normalizers: Normalizers,
        buffer: ReplayBuffer,
    ) -> TransitionSource:
        pool = self.start_workers(TransitionSampler, learner.policy, critic_memory_of(learner))
        step = self.job.first_step
        return TransitionsFromWorkers(pool, learner, step, config, buffer, normalizers.observe)

    def evaluator(self, policy: Policy, envs: EvaluationEnvs) -> Evaluate:
        if self._evaluators:
            return EvaluatorOnWorkers(self._evaluators, policy, self.job.config)
        return super().evaluator(policy, envs)


class FromWorkers(ReportingCollector[Out, Result]):
    why_inexact = "its environments were on workers"

    def __init__(
        self, pool: WorkerPool, learner: Learner, first_step: int, sent: Sequence[Tensor] = ()
    ) -> None:
        """Workers are `sent` these tensors, by default those that acting needs."""
        super().__init__(first_step)
        self.pool = pool
        self._learner = learner
        self._weights = Weights(sent or tensors_of(learner.policy, critic_memory_of(learner)))
        self._lag = self._arrivals = 0

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        return self.pool.call_envs(method, arguments)

    def close(self) -> None:
        self.pool.close()

    def pop_metrics(self) -> dict[str, float]:
        lag = {"workers/lag": self._lag / self._arrivals} if self._arrivals else {}
        self._lag = self._arrivals = 0
        return super().pop_metrics() | self.pool.metrics() | lag

    def _count(self, arrival: Arrival) -> Any:
        """For a task that was tagged with the learner's gradient steps."""
        self._lag += self._learner.gradient_steps - arrival.tag
        self._arrivals += 1
        self.add_report(arrival.result.report)
        return arrival.result


class RolloutsFromWorkers(FromWorkers[RolloutBuffer, Observations]):
    """A rollout has a block of columns for each worker, but any worker's part fits any block.

    So the others stand in for one that is missing or, in async, slow.
    """

    def __init__(
        self, pool: WorkerPool, learner: Learner, first_step: int, config: RolloutConfig
    ) -> None:
        super().__init__(pool, learner, first_step)
        self._config = config
        self._scalers = parts_of(learner, RewardScaler)

    def collect(self, out: RolloutBuffer) -> Observations:
        parts = self._stream() if self._config.collect == "async" else self._gather()
        self.stopwatch.lap("waiting")
        for index, storage in enumerate(out.arrays()):
            np.concatenate([part.arrays[index] for part in parts], 1, out=storage)
        out.mark_full()
        for scaler in self._scalers:  # The columns may be other envs than in the last rollout.
            scaler.open_sums = np.concatenate([part.open_sums for part in parts])
        last_obs = {key: np.concatenate([p.last_obs[key] for p in parts]) for key in out["obs"]}
        self.stopwatch.lap("buffer")
        return last_obs

    def _gather(self) -> list[RolloutPart]:
        parts = self.pool.gather([(self.pool.shared(self._weights),)] * self._config.workers)
        for part in parts:
            self.add_report(part.report)
        return parts

    def _stream(self) -> list[RolloutPart]:
        request = (self.pool.shared(self._weights),)
        tasks = lambda _: request, 1, self._learner.gradient_steps
        parts = [self._count(self.pool.stream(*tasks)) for _ in range(self._config.workers)]
        self.pool.supply(*tasks)  # They collect while the learner updates.
        return parts


class TransitionsFromWorkers(FromWorkers[TransitionWriter, None]):
    """Takes a batch only once the last has had its updates, which is the back-pressure."""

    saved = ("episodes",)

    def __init__(
        self,
        pool: WorkerPool,
        learner: Learner,
        first_step: int,
        config: OffPolicyConfig,
        buffer: ReplayBuffer,
        observe: Observe,
    ) -> None:
        super().__init__(pool, learner, first_step)
        self.episodes: dict[str, int] = {}  # By worker, in keys that a checkpoint can hold.
        self._config = config
        self._buffer, self._observe = buffer, observe
        self._width = config.num_envs // config.workers
        self._handed_out = first_step
        self._burst_steps = max(config.num_envs, config.train_every)

    @property
    def env_steps(self) -> int:
        return self._handed_out

    def collect(self, out: TransitionWriter) -> None:
        """Hands out one burst's steps, so that targets, schedules and logs move as in sync."""
        if self._handed_out == self.reported_steps:
            self._take_batch(out)
        self._handed_out = min(self._handed_out + self._burst_steps, self.reported_steps)
        if self._handed_out == self.reported_steps and not self.pool.indices:
            self.why_ended = "episode_limit"

    def _take_batch(self, out: TransitionWriter) -> None:
        self._retire_finished()
        if not self.pool.indices:
            return
        config, weights = self._config, self.pool.shared(self._weights)

        def request(worker: int) -> Request:
            asked = self.pool.in_flight * config.sync_every * self._width
            return weights, self.reported_steps + asked, self._episodes_of(worker)

        tasks = request, _TRANSITION_TASKS, self._learner.gradient_steps
        arrival = self.pool.stream(*tasks)
        self.stopwatch.lap("waiting")
        part: TransitionPart = self._count(arrival)
        episodes = self._episodes_of(arrival.worker) + len(part.report.episodes)
        self.episodes[str(arrival.worker)] = episodes
        self._store(part, self._envs_of(arrival.worker), out)
        self.pool.supply(*tasks)
        self.stopwatch.lap("buffer")

    def _store(self, part: TransitionPart, envs: Array, out: TransitionWriter) -> None:
        width, rows = self._width, len(part.fields["valid"])
        if part.is_first:
            self._buffer.end_episodes(envs)
        obs = {key: values[:rows] for key, values in part.obs.items()}
        self._observe(obs, part.fields["valid"])
        out.add(
            obs=obs,
            action=part.action[:rows],
            next_obs={key: values[part.offset :] for key, values in part.obs.items()},
            next_extras={"action": part.action[part.offset :]} if len(part.action) > rows else None,
            env_ids=np.tile(envs, rows // width),
            **part.fields,
        )

    def _retire_finished(self) -> None:
        limit = self._config.worker_episodes
        for worker in self.pool.indices:
            if limit and self._episodes_of(worker) >= limit:
                self.pool.retire(worker)
                self._buffer.end_episodes(self._envs_of(worker))

    def _episodes_of(self, worker: int) -> int:
        return self.episodes.get(str(worker), 0)

    def _envs_of(self, worker: int) -> Array:
        return np.arange(worker * self._width, (worker + 1) * self._width)


class EvaluatorOnWorkers:
    def __init__(self, pool: WorkerPool, policy: Policy, config: RunConfig) -> None:
        self._pool = pool
        self._weights = Weights(tensors_of(policy))
        count = len(pool.indices)
        self._shares = [
            (seed_of_process(config.seed, index), len(range(index, config.eval_episodes, count)))
            for index in range(count)
        ]

    def __call__(self, stream: SeedStream) -> Evaluation:
        weights = self._pool.shared(self._weights)
        parts = self._pool.gather([(weights, stream, *share) for share in self._shares])
        judged = [part for part in parts if part.success_rate is not None]
        successes = sum(part.success_rate * len(part.returns) for part in judged)
        return Evaluation(
            returns=list(itertools.chain(*(part.returns for part in parts))),
            lengths=list(itertools.chain(*(part.lengths for part in parts))),
            success_rate=successes / sum(len(p.returns) for p in judged) if judged else None,
            infos=list(itertools.chain(*(part.infos for part in parts))),
        )
