"""The usual loops, with their environments on Ray workers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fastrl.config.cluster import ClusterConfig
from fastrl.distributed.collectors import (
    EvaluatorOnWorkers,
    RolloutsFromWorkers,
    TransitionsFromWorkers,
)
from fastrl.distributed.connection import connected
from fastrl.distributed.fleet import Fleet
from fastrl.distributed.host import Role
from fastrl.distributed.samplers import (
    Briefing,
    EvaluationSampler,
    RolloutSampler,
    TransitionSampler,
    cpus_per_worker,
)
from fastrl.envs import Envs, Episode
from fastrl.nets.policy import Policy
from fastrl.training.environments import open_training_envs
from fastrl.training.job import Job
from fastrl.training.loop import Evaluate
from fastrl.training.loops import EnvLoop, OffPolicyLoop, OnPolicyLoop


class OnWorkers(EnvLoop):
    """Comes before another `EnvLoop` among a class's bases, and changes only how that collects."""

    role: Callable[..., Role]
    collector: Any
    why_inexact = "its environments were on workers"

    def make_collector(self, fleet: Fleet) -> Any:
        raise NotImplementedError

    def open_envs(self, job: Job) -> Envs:
        """One that is never stepped. It describes them all, and may know the goal reward."""
        config = replace(job.recipe.config, collect="sync", env_workers=None, env_threads=1)
        return open_training_envs(job.env, config, num_envs=1)

    def begin_collecting(self, closing: ExitStack, *_: object, **__: object) -> None:
        config = self.job.recipe.config
        assert isinstance(config, ClusterConfig)
        self.envs = None
        cpus = cpus_per_worker(config)
        connection = closing.enter_context(connected(config.ray_address, config.workers * cpus))

        def launch(role: Callable[..., Role], count: int, cpus: int) -> Fleet:
            briefing = Briefing.of(role, self.job, self.learner.policy)
            fleet = Fleet(connection, briefing, count, cpus)
            closing.callback(fleet.close)
            return fleet

        samplers = launch(self.role, config.workers, cpus)
        self._evaluators = None
        if count := min(config.eval_workers, config.eval_episodes):
            # They borrow the CPUs of the samplers, which rest meanwhile.
            self._evaluators = launch(EvaluationSampler, count, 0)
            self._evaluators.wait_for_start()
        samplers.wait_for_start()
        self.collector = self.make_collector(samplers)
        self.stopwatch = self.collector.stopwatch

    def pop_env_metrics(self) -> dict[str, float]:
        return self.collector.pop_metrics()

    def pop_episodes(self) -> list[Episode]:
        return self.collector.tally.pop_episodes()

    def stop_collecting(self) -> None:
        self.collector.fleet.close()
        super().stop_collecting()

    def evaluator(self, policy: Policy) -> Evaluate:
        config: Any = self.job.recipe.config
        if self._evaluators:
            return EvaluatorOnWorkers(self._evaluators, policy, config)
        return super().evaluator(policy)


class OnPolicyOnWorkers(OnWorkers, OnPolicyLoop):
    role = RolloutSampler

    def make_collector(self, fleet: Fleet) -> RolloutsFromWorkers:
        return RolloutsFromWorkers(fleet, self.learner, self.job.first_step, self._config)


class OffPolicyOnWorkers(OnWorkers, OffPolicyLoop):
    role = TransitionSampler

    def make_collector(self, fleet: Fleet) -> TransitionsFromWorkers:
        first_step, buffer = self.job.first_step, self._replay.buffer
        return TransitionsFromWorkers(fleet, self.learner, first_step, self._config, buffer)

    def advance(self) -> None:
        super().advance()
        if self.collector.is_exhausted:
            self.why_ended = "episode_limit"
