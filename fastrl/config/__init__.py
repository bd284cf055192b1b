"""Typed settings for each algorithm. Nothing here imports torch."""

from fastrl.config.off_policy import DDPGConfig, DQNConfig, SACConfig, TD3Config
from fastrl.config.on_policy import A2CConfig, PPOConfig

__all__ = ["A2CConfig", "DDPGConfig", "DQNConfig", "PPOConfig", "SACConfig", "TD3Config"]
