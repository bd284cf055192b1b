"""The parts from which an algorithm is written or changed outside this package."""

from fastrl.algorithms.a2c import A2C, policy_gradient_loss
from fastrl.algorithms.common.actor_critic import ActorCritic
from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.algorithms.common.extension import Extensible
from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.samples import DeviceRollout, RowSampler, Samples
from fastrl.algorithms.common.temporal_difference import Transitions, td_loss
from fastrl.algorithms.dqn import DQN
from fastrl.algorithms.ppo import PPO, approximate_kl, clipped_policy_loss, value_loss
from fastrl.algorithms.pqn import PQN
from fastrl.algorithms.sac import SAC, soft_value, temperature_loss
from fastrl.algorithms.td3 import TD3, smooth_target_action
from fastrl.algorithms.tqc import TQC
from fastrl.algorithms.xqc import XQC
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import OnPolicyConfig, RolloutConfig
from fastrl.config.registry import Algorithm, register
from fastrl.config.settings import setting
from fastrl.engine.user_step import compile_step
from fastrl.optim import Knobs, Meter, Optimizer, Target, minimize
from fastrl.saved import SavedKey

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TQC",
    "XQC",
    "ActorCritic",
    "AdvantageEstimator",
    "Algorithm",
    "DeviceRollout",
    "Extensible",
    "Knobs",
    "Meter",
    "OffPolicyConfig",
    "OnPolicyConfig",
    "Optimizer",
    "RolloutConfig",
    "RowSampler",
    "Samples",
    "SavedKey",
    "Setup",
    "Target",
    "Transitions",
    "approximate_kl",
    "clipped_policy_loss",
    "compile_step",
    "minimize",
    "policy_gradient_loss",
    "register",
    "setting",
    "smooth_target_action",
    "soft_value",
    "td_loss",
    "temperature_loss",
    "value_loss",
]
