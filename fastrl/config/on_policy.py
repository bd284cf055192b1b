"""Settings of the algorithms that learn from their latest rollout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from fastrl.config.agents import AgentSettings
from fastrl.config.base import MANY_ENVS, Activation, CriticSettings, Norm, RunConfig
from fastrl.config.memory import MemorySettings, Sequencing
from fastrl.config.optimizer import LearningRateSchedule, OptimizerConfig, OptimizerKind, Schedule
from fastrl.config.q_values import EpsilonSettings, QHeadSettings
from fastrl.config.settings import schedule_setting, setting, value_unless_redeclared
from fastrl.config.workers import WorkerSettings
from fastrl.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(AgentSettings, WorkerSettings, RunConfig):
    """For algorithms that learn from their latest rollout."""

    horizon: int = setting(128, "Steps per environment between updates.", low=1, high=10**7)
    initial_log_std: float = setting(
        0.0, "The first log standard deviation of continuous actions in -1 to 1.", low=-20, high=20
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_workers(self.num_envs)

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        rollouts = math.ceil(self.steps / (self.horizon * self.num_envs))
        if self.num_envs >= MANY_ENVS and rollouts < 10:
            yield (
                f"This run will learn little: its {self.steps:,} steps fill only {rollouts} "
                f"rollouts of {self.num_envs:,} envs by {self.horizon:,} steps. Raise --steps."
            )

    @property
    def rows_per_update(self) -> int:
        return self.horizon * self.num_envs


def _equal_minibatch(config: RolloutConfig, most_rows: int) -> int:
    total = config.horizon * config.num_envs
    return math.ceil(total / math.ceil(total / most_rows))


@dataclass(frozen=True, kw_only=True)
class LambdaReturnConfig(RolloutConfig):
    """For algorithms that fit values to a rollout's lambda-returns."""

    normalize_reward: bool = setting(False, "Divide rewards by the return's standard deviation.")
    normalize_value: bool = setting(False, "Let the critic learn standardised returns.")


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(CriticSettings, LambdaReturnConfig):
    """For algorithms with a state-value network."""

    gae_lambda: float = setting(0.95, "GAE's lambda: 1 has the least bias.", low=0, high=1)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", low=0)
    value_coef: float = setting(0.5, "Weight of the value loss.", low=0)
    normalize_advantage: bool = setting(True, "Standardise advantages in each minibatch.")
    shared_trunk: bool = setting(False, "Actor and critic share all but their last layer.")

    optimizer_eps: float = 1e-5
    max_grad_norm: float | None = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "critic_hidden", "critic_keys", "critic_encoder":
            if self.shared_trunk and self.network_setting(name) is not None:
                raise UsageError(
                    f"{name} is for a critic with a trunk of its own; give --no-shared-trunk"
                )

    @property
    def optimizers(self) -> list[OptimizerConfig]:
        return self.with_critics(self.main_optimizer)


@dataclass(frozen=True, kw_only=True)
class RecurrentOnPolicyConfig(MemorySettings, OnPolicyConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.in_rollouts(self.horizon, 1)  # Checks the length.

    @property
    def sequencing(self) -> Sequencing | None:
        return self.in_rollouts(self.horizon, 1 if self.shared_trunk else 2)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RecurrentOnPolicyConfig):
    """Proximal policy optimisation."""

    minibatch_size: int = setting(256, "The most samples in one gradient step.", low=1)
    epochs: int = setting(10, "Passes over each rollout.", low=1, high=10_000)
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    clip_schedule: Schedule = schedule_setting(
        "constant",
        "How clip changes: linear and cosine end at 0. It takes a function too, as lr_schedule "
        "does.",
    )
    value_clip: float | None = setting(None, "How far a value may move in one update.", above=0)
    target_kl: float | None = setting(
        None, "Skip an update's remaining epochs once the KL exceeds this.", above=0
    )
    desired_kl: float = setting(0.01, "The KL that the adaptive lr_schedule aims at.", above=0)
    central_critic: bool = setting(
        True, "With several agents, the critic also reads the env's state, or all observations."
    )

    adapts_lr: ClassVar[bool] = True

    @property
    def has_central_critic(self) -> bool:
        return value_unless_redeclared(self, PPOConfig, "central_critic") and not self.shared_trunk

    @property
    def rows_per_update(self) -> int:
        return _equal_minibatch(self, self.minibatch_size)


@dataclass(frozen=True, kw_only=True)
class A2CConfig(RecurrentOnPolicyConfig):
    """Synchronous advantage actor-critic."""

    horizon: int = 5
    gae_lambda: float = 1.0
    normalize_advantage: bool = False
    optimizer: OptimizerKind = "rmsprop"
    lr: float = 7e-4


@dataclass(frozen=True, kw_only=True)
class A3CConfig(A2CConfig):
    """Asynchronous advantage actor-critic, on Ray workers."""

    workers: int = 2
    horizon: int = 20
    gae_lambda: float = 0.95

    def __post_init__(self) -> None:
        if self.workers == 0:
            raise UsageError("a3c needs at least one worker; a2c is its form for one process")
        super().__post_init__()
        if self.collect == "async":
            raise UsageError("a3c's workers never wait for each other anyway; leave out collect")

    @property
    def rows_per_update(self) -> int:
        return self.horizon * self.num_envs // self.workers


@dataclass(frozen=True, kw_only=True)
class PQNConfig(QHeadSettings, EpsilonSettings, MemorySettings, LambdaReturnConfig):
    """Q-learning on rollouts, with no replay and no target network."""

    q_lambda: float = setting(
        0.95, "The lambda of Q(lambda) targets; 0 gives one-step targets.", low=0, high=1
    )
    minibatch_size: int = setting(128, "The most samples in one gradient step.", low=1)
    epochs: int = setting(4, "Passes over each rollout.", low=1, high=10_000)

    num_envs: int = 32
    horizon: int = 64
    activation: Activation = "relu"
    norm: Norm = "layer"
    lr_schedule: LearningRateSchedule = "linear"
    max_grad_norm: float | None = 10.0
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_fraction: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.in_rollouts(self.horizon, 1)  # Checks the length.

    @property
    def sequencing(self) -> Sequencing | None:
        return self.in_rollouts(self.horizon, 1)

    @property
    def rows_per_update(self) -> int:
        return _equal_minibatch(self, self.minibatch_size)

    @property
    def has_cnn_norm(self) -> bool:
        return self.norm == "layer"

    def epsilon_at(self, env_steps: float) -> float:
        return self._epsilon_after(env_steps, self.steps)
