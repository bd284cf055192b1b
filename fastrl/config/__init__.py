"""Typed settings for each algorithm. Nothing here imports torch."""

from fastrl.config.on_policy import A2CConfig, PPOConfig

__all__ = ["A2CConfig", "PPOConfig"]
