"""Where a run's environments step, which decides its collector. This site is the own process."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from fastrl.algorithms.common.learner import GradientHook, Learner
from fastrl.buffers import ReplayBuffer, RolloutBuffer
from fastrl.checkpoint.state import parts_of
from fastrl.collect.actor import Actor, empty_rollout
from fastrl.collect.asynchronous import AsyncRolloutCollector, AsyncTransitionCollector
from fastrl.collect.collector import Observe, RolloutSource, TransitionSource
from fastrl.collect.exploration import ExploringActor
from fastrl.collect.memory import memory_extras
from fastrl.collect.on_device import DeviceRolloutCollector, TensorRollout
from fastrl.collect.synchronous import RolloutCollector, TransitionCollector
from fastrl.collect.weights import PolicyCopy
from fastrl.config.base import RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.cuda.placement import OnDevice, Placement
from fastrl.envs import Envs
from fastrl.envs.batched.simulator import BatchedSimulator
from fastrl.nets.critic import CriticMemory, Critics
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.runs.run import overriding
from fastrl.spec import EnvSpec
from fastrl.training.environments import open_training_envs
from fastrl.training.evaluator import Evaluate, EvaluationEnvs, Evaluator
from fastrl.training.normalizers import Normalizers
from fastrl.training.resources import choose_placement
from fastrl.training.seed_streams import SeedStream

logger = logging.getLogger(__name__)


def critic_memory_of(learner: Learner) -> CriticMemory:
    return CriticMemory(parts_of(learner, Critics))


class Site:
    """Makes the parts of a loop that face the envs. distributed/ has sites for Ray and torchrun."""

    actor_type = Actor  # For rollouts, whose fields follow from its extras.
    gradient_hook: GradientHook | None = None
    steps_envs = True  # Otherwise `envs` only describe those that are elsewhere.
    agents_per_env = 1
    _stays_on_device = False

    def __init__(self, job: Job, closing: ExitStack) -> None:
        self.job = job
        self.closing = closing
        self.rng = SeedStream.ACTOR.rng(job.config.seed, job.first_step)

    @cached_property
    def envs(self) -> Envs:
        """Those in this process. They are made on first use, and describe any others."""
        return self.closing.enter_context(open_training_envs(self.job))

    @property
    def spec(self) -> EnvSpec:
        """Of what the learner takes for one env."""
        return self.envs.spec

    def for_learner(self, config: RunConfig) -> Any:
        """The run's config, as it applies to the learner and its data."""
        return config

    def place_for(self, job: Job, spec: EnvSpec) -> Placement:
        batching = self.envs.batching
        return choose_placement(
            job, spec, batching.device if batching and self.steps_envs else None
        )

    def empty_rollout(
        self, config: RolloutConfig, spec: EnvSpec, place: Placement
    ) -> RolloutBuffer:
        """The one that `rollouts` will fill. It is on the GPU if the simulator can write there."""
        envs, extras = self.envs, self.actor_type.extras | memory_extras(config.sequencing)
        rollout = empty_rollout(
            spec, config.horizon, config.num_envs, extras, with_final_obs=envs.resets_at_once
        )
        device = envs.batching.device if envs.batching and self.steps_envs else None
        if isinstance(place, OnDevice) and device == str(place.device):
            if not (needs := self._what_needs_the_host()):
                self._stays_on_device = True
                return TensorRollout(rollout, place.device)
            logger.warning(
                "Each step of %s goes through the host, because of %s.", envs.name, needs
            )
        return rollout

    def rollouts(
        self, config: RolloutConfig, learner: Learner, normalizers: Normalizers
    ) -> RolloutSource:
        if self._stays_on_device:
            policy, critics = learner.policy, critic_memory_of(learner)
            return DeviceRolloutCollector(self.envs, policy, critics, self.rng, config.log_info)
        weights, refresh = self._weights_for_acting(learner)
        actor = self.actor_type(weights.policy, self.rng, weights.critics)
        if config.collect == "async":
            return AsyncRolloutCollector(self.envs, actor, config, weights)
        return RolloutCollector(self.envs, actor, refresh)

    def transitions(
        self,
        config: OffPolicyConfig,
        learner: Learner,
        normalizers: Normalizers,
        buffer: ReplayBuffer,
    ) -> TransitionSource:
        envs, (weights, refresh) = self.envs, self._weights_for_acting(learner)
        actor = ExploringActor(
            weights.policy, self.rng, config, lambda: envs.steps, critics=weights.critics
        )
        observe = normalizers.observe if normalizers.inputs else None
        if config.collect == "async":
            return AsyncTransitionCollector(envs, actor, config, observe, weights)
        if refresh and observe:  # The copy's statistics move at each step, as the learner's do.
            normalizers.inputs.append(weights.policy.inputs)
        return self._sync_transitions(actor, config, observe, refresh)

    def _sync_transitions(
        self,
        actor: Actor,
        config: OffPolicyConfig,
        observe: Observe | None,
        refresh: Callable[[], None] | None,
    ) -> TransitionSource:
        return TransitionCollector(self.envs, actor, config, observe, refresh)

    def evaluator(self, policy: Policy, envs: EvaluationEnvs) -> Evaluate:
        return Evaluator(policy, envs)

    def _what_needs_the_host(self) -> str:
        job, simulator = self.job, self.envs.simulator
        assert isinstance(simulator, BatchedSimulator)
        convention = simulator.convention
        needs = {
            "collect async": job.config.collect == "async",
            "history": job.config.history > 1,
            "record_from": job.config.record_from is not None,
            "on_transitions": overriding(job.callbacks, "on_transitions"),
            "on_episode": job.keeps_final_info,
            "its Dict or Tuple of actions": simulator.spec.action_parts,
            "its mask outside the observation": simulator.reader.has_mask_apart,
            "its way of resetting": not (convention.resets_at_once and convention.resets_itself),
            "a learner of your own": not job.has_shipped_base or self.actor_type is not Actor,
        }
        return " and ".join(name for name, applies in needs.items() if applies)

    def _weights_for_acting(self, learner: Learner) -> tuple[PolicyCopy, Callable[[], None] | None]:
        """With a function that brings them up to date, unless they are the learner's own."""
        # An MLP's native call is over before a GPU could answer. Others act where they learn.
        policy, concurrent = learner.policy, self.job.config.collect == "async"
        critics = critic_memory_of(learner)
        is_small = all(trunk.is_mlp for trunk in (policy.trunk, *critics.trunks))
        weights = PolicyCopy(policy, critics, on_host=is_small, concurrent=concurrent)
        copied_at = -1  # A checkpoint may yet replace the weights.

        def refresh() -> None:
            nonlocal copied_at
            if copied_at != learner.gradient_steps:
                copied_at = learner.gradient_steps
                weights.refresh()

        return weights, None if weights.policy is policy else refresh
