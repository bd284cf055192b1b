"""Settings of the actor-critics that learn continuous actions from a replay buffer."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastrl.config.base import CriticSettings, Norm
from fastrl.config.memory import ReplayMemorySettings, Sequencing
from fastrl.config.off_policy import OffPolicyConfig, episode_chance
from fastrl.config.optimizer import LearningRateSchedule, OptimizerConfig
from fastrl.config.q_values import MAX_ATOMS, Support
from fastrl.config.settings import setting, value_unless_redeclared
from fastrl.errors import UsageError

_USUAL_DROP = 2
_MAX_POOLED_QUANTILES = 512  # The loss compares each with each.


@dataclass(frozen=True, kw_only=True)
class ContinuousConfig(CriticSettings, OffPolicyConfig):
    critics: int = setting(
        2,
        "How many Q-networks there are. TD targets take their minimum, or pool their quantiles.",
        low=1,
        high=16,
    )
    critic_tau: float | None = setting(
        None, "The target critic's Polyak rate, if it differs from tau.", above=0, high=1
    )
    gaussian_noise: float = setting(
        0.0, "Standard deviation of noise on actions in -1 to 1.", low=0
    )
    gaussian_noise_probability: float = episode_chance("Gaussian noise")
    ou_noise: float = setting(0.0, "Standard deviation of each Ornstein-Uhlenbeck step.", low=0)
    ou_theta: float = setting(0.15, "How much of ou_noise decays in each step.", above=0, high=1)
    ou_noise_probability: float = episode_chance("Ornstein-Uhlenbeck noise")

    @property
    def optimizers(self) -> list[OptimizerConfig]:
        return self.with_critics(self.main_optimizer)


@dataclass(frozen=True, kw_only=True)
class TD3Config(ReplayMemorySettings, ContinuousConfig):
    """Twin delayed deep deterministic policy gradient."""

    policy_delay: int = setting(2, "Critic updates for each one of the actor and targets.", low=1)
    target_noise: float = setting(0.2, "Standard deviation of the target-smoothing noise.", low=0)
    target_noise_clip: float = setting(0.5, "Clip the target-smoothing noise to this size.", low=0)

    lr: float = 1e-3
    gaussian_noise: float = 0.1

    @property
    def sequencing(self) -> Sequencing | None:
        return self.in_replay(1 + self.critics, self.n_step)


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(TD3Config):
    """Deep deterministic policy gradient."""

    critics: int = 1
    policy_delay: int = 1
    target_noise: float = 0.0


@dataclass(frozen=True, kw_only=True)
class MaxEntropyConfig(ContinuousConfig):
    temperature: float = setting(
        1.0, "Weight of the entropy bonus; its initial value if it is learned.", above=0
    )
    learn_temperature: bool = setting(True, "Move the temperature to meet target_entropy.")
    target_entropy: float | None = setting(
        None, "The entropy to aim at; by default minus the number of action dimensions."
    )


@dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayMemorySettings, MaxEntropyConfig):
    """Soft actor-critic, or with quantiles, truncated quantile critics."""

    value_network: bool = setting(
        False, "Bootstrap from a state-value network, as first published."
    )
    quantiles: int | None = setting(
        None, "Each critic gives this many quantiles of the return, as in TQC.", low=2, high=256
    )
    drop_quantiles: int = setting(
        _USUAL_DROP,
        "The TD target drops the highest of the pooled quantiles: this many per critic.",
        low=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (quantiles := value_unless_redeclared(self, SACConfig, "quantiles")) is None:
            return
        if self.value_network:
            raise UsageError("quantiles do not work with value_network; leave one of the two out")
        if self.drop_quantiles >= quantiles:
            raise UsageError(
                f"drop_quantiles {self.drop_quantiles} would leave none of {quantiles} quantiles"
            )
        if (pooled := quantiles * self.critics) > _MAX_POOLED_QUANTILES:
            raise UsageError(
                f"quantiles times critics is {pooled:,}; the limit is {_MAX_POOLED_QUANTILES}"
            )

    @property
    def has_quantiles(self) -> bool:
        return value_unless_redeclared(self, SACConfig, "quantiles") is not None

    @property
    def sequencing(self) -> Sequencing | None:
        return self.in_replay(1 + self.critics + self.value_network, self.n_step)

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        dropped = value_unless_redeclared(self, SACConfig, "drop_quantiles")
        if dropped != _USUAL_DROP and not self.has_quantiles:
            yield "drop_quantiles has no effect without quantiles; give --quantiles 25."


@dataclass(frozen=True, kw_only=True)
class XQCConfig(MaxEntropyConfig):
    """Soft actor-critic with batch-normalised, categorical critics."""

    atoms: int = setting(
        101,
        "Atoms of each critic's distribution of returns, from min_return (-5) to max_return (5).",
        low=2,
        high=MAX_ATOMS,
    )
    policy_delay: int = setting(3, "Critic updates for each one of the actor.", low=1)
    target_entropy: float | None = setting(
        None, "The entropy to aim at; by default minus half the number of action dimensions."
    )

    norm: Norm = "batch"
    normalize_reward: bool = True
    temperature: float = 0.01
    lr_schedule: LearningRateSchedule = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm != "batch":
            raise UsageError(f"xqc is built on norm batch; for norm {self.norm}, use sac")

    @property
    def return_support(self) -> Support:
        return self._support_within(self.atoms, 5.0)
