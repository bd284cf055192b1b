"""Typed settings for each algorithm. Nothing here imports torch."""

from fastrl.config.continuous import DDPGConfig, SACConfig, TD3Config, XQCConfig
from fastrl.config.meta import MAMLConfig
from fastrl.config.off_policy import DQNConfig
from fastrl.config.offline import BCConfig, CQLConfig, TD3BCConfig
from fastrl.config.on_policy import A2CConfig, A3CConfig, PPOConfig, PQNConfig
from fastrl.config.policy_search import REPSConfig, TRPOConfig, VPGConfig

__all__ = [
    "A2CConfig",
    "A3CConfig",
    "BCConfig",
    "CQLConfig",
    "DDPGConfig",
    "DQNConfig",
    "MAMLConfig",
    "PPOConfig",
    "PQNConfig",
    "REPSConfig",
    "SACConfig",
    "TD3BCConfig",
    "TD3Config",
    "TRPOConfig",
    "VPGConfig",
    "XQCConfig",
]
