"""Typed settings for each algorithm. Nothing here imports torch."""

from fastrl.config.a3c import A3CConfig
from fastrl.config.meta import MAMLConfig
from fastrl.config.off_policy import DDPGConfig, DQNConfig, SACConfig, TD3Config
from fastrl.config.on_policy import A2CConfig, PPOConfig
from fastrl.config.policy_search import REPSConfig, TRPOConfig, VPGConfig

__all__ = [
    "A2CConfig",
    "A3CConfig",
    "DDPGConfig",
    "DQNConfig",
    "MAMLConfig",
    "PPOConfig",
    "REPSConfig",
    "SACConfig",
    "TD3Config",
    "TRPOConfig",
    "VPGConfig",
]
