"""Stable-Baselines3 with the settings that its RL Zoo gives for each env."""

from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "CartPole-v1"): {
        "steps": 100_000,
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": lambda left: 1e-3 * left,
        "clip_range": lambda left: 0.2 * left,
    },
    ("sac", "Pendulum-v1"): {"steps": 20_000, "learning_rate": 1e-3},
    ("ppo", "LunarLander-v3"): {
        "steps": 1_000_000,
        "n_envs": 16,
        "n_steps": 1024,
        "batch_size": 64,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
    ("ppo", "HalfCheetah-v5"): {
        "steps": 1_000_000,
        "normalize": True,
        "n_steps": 512,
        "batch_size": 64,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.92,
        "learning_rate": 2.0633e-05,
        "ent_coef": 0.000401762,
        "clip_range": 0.1,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
        "policy_kwargs": {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": [256, 256],
        },
    },
}


def train_to(
    algo: str, env: str, target: float, *, eval_every: int, episodes: int, seed: int, **changes: Any
) -> dict[str, Any]:
    torch.set_num_threads(1)  # Its fastest at these sizes.
    settings = SETTINGS[algo, env] | changes
    steps = settings.pop("steps")
    envs = make_vec_env(env, settings.pop("n_envs", 1))
    eval_envs = make_vec_env(env, episodes, seed=1000 + seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
        eval_envs = VecNormalize(eval_envs, training=False, norm_reward=False)
    model = {"ppo": PPO, "sac": SAC}[algo]("MlpPolicy", envs, seed=seed, **settings)
    evaluator = EvalCallback(
        eval_envs,
        StopTrainingOnRewardThreshold(target),
        n_eval_episodes=episodes,
        eval_freq=max(eval_every // model.n_envs, 1),
        verbose=0,
    )
    model.learn(steps, evaluator)
    return {"reached": bool(evaluator.best_mean_reward >= target), "steps": model.num_timesteps}
