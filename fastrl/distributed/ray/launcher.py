"""Starts a run's workers, and tells each what it is to do."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import gymnasium
import torch

from fastrl.config.meta import MAMLConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.cuda.placement import HOST
from fastrl.distributed.ray.actor import Role
from fastrl.distributed.ray.connection import Connection, connected, require_reachable
from fastrl.distributed.ray.pool import WorkerPool
from fastrl.envs.names import bare_id
from fastrl.nets.architecture import Architecture
from fastrl.nets.critic import CriticMemory
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.spec import EnvSpec
from fastrl.training.seed_streams import seed_of_process

WorkersConfig: TypeAlias = RolloutConfig | OffPolicyConfig | MAMLConfig


def _cpus_per_worker(config: WorkersConfig) -> int:
    return config.env_threads or config.env_workers or 1


@dataclass(frozen=True)
class WorkerContext:
    """What a role is made from, in its worker."""

    run: Job
    index: int
    restarts: int
    policy: Policy  # Like the learner's. Weights come with each task.
    critics: CriticMemory

    @cached_property
    def config(self) -> Any:
        """With the worker's own seed, exploration and cores, but the run's `num_envs`."""
        run: Any = self.run.run_spec.config
        return replace(
            run.for_worker(self.index),
            seed=seed_of_process(run.seed, self.index, self.restarts),
            collect="sync",
            device="cpu",
            threads=_cpus_per_worker(run),
        )

    @property
    def share(self) -> range:
        """Which of the run's environments are the worker's."""
        count = self.config.num_envs // self.config.workers
        return range(self.index * count, (self.index + 1) * count)

    @property
    def job(self) -> Job:
        """For those environments alone."""
        config = replace(self.config, num_envs=len(self.share), workers=1)
        return replace(self.run, run_spec=replace(self.run.run_spec, config=config))


RoleType: TypeAlias = Callable[[WorkerContext, ExitStack], Role]


@dataclass(frozen=True)
class _WorkerSpec:
    role: RoleType
    run: Job
    spec: EnvSpec
    architecture: Architecture
    critics: CriticMemory
    registered: gymnasium.envs.registration.EnvSpec | None  # The user's script may have made it.

    def __call__(self, index: int, restarts: int, closing: ExitStack) -> Role:
        if self.registered:
            gymnasium.registry[self.registered.id] = self.registered
        policy = Policy(self.spec, self.architecture, self.run.encoder)
        policy.may_record &= not (self.critics.trunks and self.run.has_encoder)
        run = closing.enter_context(self.run.with_keeper())
        context = WorkerContext(run, index, restarts, policy, copy.deepcopy(self.critics))
        policy.allow_recording(context.config.compile)
        torch.set_num_threads(context.config.threads)
        return self.role(context, closing)


class Launcher:
    """Make it first: a cluster that does not answer then shows before anything is compiled."""

    def __init__(self, job: Job, closing: ExitStack) -> None:
        assert isinstance(job.config, WorkersConfig)
        self._config = job.config
        require_reachable(self._config.ray_address)
        # The user's code that only the learner calls need not be fit to travel.
        bare = replace(job.changed(learner=object), callbacks=(), goal_reward=None)
        self._run = replace(bare, layers=None, keeper=None, torch_state=None)
        self._closing = closing

    @cached_property
    def _connection(self) -> Connection:
        config = self._config
        cpus = config.workers * _cpus_per_worker(config)
        return self._closing.enter_context(connected(config.ray_address, cpus))

    def samplers(
        self, role: RoleType, policy: Policy, critics: CriticMemory | None = None
    ) -> WorkerPool:
        config = self._config
        return self._launch(role, policy, critics, config.workers, _cpus_per_worker(config))

    def evaluators(self, role: RoleType, policy: Policy) -> WorkerPool | None:
        """They borrow the CPUs of the samplers, which rest meanwhile."""
        count = min(self._config.eval_workers, self._config.eval_episodes)
        return self._launch(role, policy, None, count, 0) if count else None

    def _launch(
        self, role: RoleType, policy: Policy, critics: CriticMemory | None, count: int, cpus: int
    ) -> WorkerPool:
        HOST.adopt(critics := copy.deepcopy(critics or CriticMemory()))
        registered = gymnasium.registry.get(bare_id(self._run.run_spec.env))
        worker_spec = _WorkerSpec(
            role, self._run, policy.spec, policy.architecture, critics, registered
        )
        pool = WorkerPool(self._connection, worker_spec, count, cpus)
        self._closing.callback(pool.close)
        return pool
