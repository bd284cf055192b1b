"""Settings of the algorithms that only learn from data."""

from dataclasses import dataclass
from typing import Literal

from fastrl.config.base import MAX_EPISODES, RunConfig
from fastrl.config.continuous import TD3Config
from fastrl.config.off_policy import DATASET_HELP, DQNConfig, anchor_paths
from fastrl.config.settings import setting
from fastrl.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class BCConfig(RunConfig):
    """Behaviour cloning."""

    dataset: str | None = setting(None, DATASET_HELP)
    expert: str | None = setting(
        None, "A run whose policy plays the examples, in place of dataset."
    )
    expert_episodes: int = setting(20, "Episodes that the expert plays.", low=1, high=MAX_EPISODES)
    loss: Literal["log_prob", "squared"] = setting(
        "log_prob", "Raise the actions' log-probability, or lower the squared error."
    )
    batch_size: int = setting(256, "Examples in one gradient step.", low=1, high=2**20)
    initial_log_std: float = setting(
        0.0,
        "The first log standard deviation of continuous actions; the squared loss keeps it.",
        low=-20,
        high=20,
    )

    steps: int = 20_000
    lr: float = 1e-3

    is_offline = True

    def __post_init__(self) -> None:
        super().__post_init__()
        anchor_paths(self, "dataset", "expert")
        if self.dataset is not None and self.expert is not None:
            raise UsageError("bc learns from a dataset or from an expert; give only one")

    @property
    def rows_per_update(self) -> int:
        return self.batch_size


@dataclass(frozen=True, kw_only=True)
class CQLConfig(DQNConfig):
    """Conservative Q-learning from a dataset, for discrete actions."""

    cql_alpha: float = setting(1.0, "Weight of the penalty on actions not in the data.", low=0)

    steps: int = 100_000
    batch_size: int = 128

    is_offline = True


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(TD3Config):
    """TD3 from a dataset, held to its actions by behaviour cloning."""

    q_weight: float = setting(2.5, "The paper's alpha: Q's weight beside cloning.", low=0)

    lr: float = 3e-4
    normalize_obs: bool = True

    is_offline = True
