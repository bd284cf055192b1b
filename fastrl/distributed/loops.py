"""The usual loops, with their environments on Ray workers."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fastrl.distributed.briefing import Launcher, RoleType
from fastrl.distributed.collectors import (
    EvaluatorOnWorkers,
    RolloutsFromWorkers,
    TransitionsFromWorkers,
)
from fastrl.distributed.fleet import Fleet
from fastrl.distributed.samplers import (
    EvaluationSampler,
    RolloutSampler,
    TransitionSampler,
)
from fastrl.envs import Envs, Episode
from fastrl.nets.policy import Policy
from fastrl.training.environments import open_training_envs
from fastrl.training.job import Job
from fastrl.training.loop import Evaluate
from fastrl.training.online import EnvLoop, OffPolicyLoop, OnPolicyLoop


class OnWorkers(EnvLoop):
    """Comes before another `EnvLoop` among a class's bases, and changes only how that collects."""

    role: RoleType
    collector: Any
    why_inexact = "its environments were on workers"

    def __init__(self, job: Job, closing: ExitStack) -> None:
        self._launcher = Launcher(job, closing)
        super().__init__(job, closing)

    def make_collector(self, fleet: Fleet) -> Any:
        raise NotImplementedError

    def open_envs(self, job: Job) -> Envs:
        """One that is never stepped. It describes them all, and may know the goal reward."""
        config = replace(job.recipe.config, collect="sync", env_workers=None, env_threads=1)
        return open_training_envs(job.env, config, num_envs=1)

    def begin_collecting(self, closing: ExitStack, *_: object, **__: object) -> None:
        self.envs = None
        samplers = self._launcher.samplers(self.role, self.learner.policy)
        self._evaluators = self._launcher.evaluators(EvaluationSampler, self.learner.policy)
        for fleet in filter(None, (samplers, self._evaluators)):
            fleet.wait_for_start()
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
        first_step, buffer = self.job.first_step, self._feeder.buffer
        return TransitionsFromWorkers(fleet, self.learner, first_step, self._config, buffer)

    def advance(self) -> None:
        super().advance()
        if self.collector.is_exhausted:
            self.why_ended = "episode_limit"
