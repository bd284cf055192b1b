"""Stable-Baselines3 in a race, with the settings of its RL Zoo or with those of fastrl."""

from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

OUR_NAMES = {
    "ppo": {
        "n_steps": "horizon",
        "batch_size": "minibatch_size",
        "n_epochs": "epochs",
        "gae_lambda": "gae_lambda",
        "clip_range": "clip",
        "ent_coef": "entropy_coef",
        "vf_coef": "value_coef",
        "max_grad_norm": "max_grad_norm",
    },
    "sac": {
        "batch_size": "batch_size",
        "learning_starts": "learning_starts",
        "train_freq": "train_every",
        "gradient_steps": "gradient_steps",
        "tau": "tau",
    },
}
# On two cores a second thread helps only where an entry asks for it.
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
    ("sac", "Pendulum-v1"): {"steps": 20_000, "learning_rate": 1e-3, "threads": 2},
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
        "normalize_obs": True,
        "normalize_reward": True,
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
            "activation_fn": nn.ReLU,
            "net_arch": [256, 256],
        },
    },
}


def translated(algo: str, config: dict[str, Any]) -> dict[str, Any]:
    """A config of fastrl's in SB3's words. It has no value normaliser, so rewards are scaled."""
    if algo == "sac" and (config["num_envs"], config["n_step"]) != (1, 1):
        raise SystemExit("SB3's SAC is matched only for one env and one-step returns")
    lr, activations = config["lr"], {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
    policy = {"net_arch": config["hidden"], "activation_fn": activations[config["activation"]]}
    settings = {
        "steps": config["steps"],
        "n_envs": config["num_envs"],
        "gamma": config["gamma"],
        "learning_rate": {"constant": lr, "linear": lambda left: lr * left}[config["lr_schedule"]],
        "normalize_obs": config["normalize_obs"],
        "normalize_reward": config["normalize_reward"] or config.get("normalize_value", False),
        "policy_kwargs": policy,
    }
    if algo == "ppo":
        policy["log_std_init"] = config["initial_log_std"]
    return settings | {theirs: config[ours] for theirs, ours in OUR_NAMES[algo].items()}


def train_to(
    algo: str,
    env: str,
    target: float,
    *,
    eval_every: int,
    episodes: int,
    seed: int,
    config: dict[str, Any] | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Without a `config` of fastrl's, it takes the zoo's settings."""
    settings = (translated(algo, config) if config else SETTINGS[algo, env]) | changes
    torch.set_num_threads(settings.pop("threads", 1))
    steps = settings.pop("steps")
    # SB3 asks for "rgb_array" by default. LunarLander then simulates its exhaust's particles too,
    # which makes its steps several times as slow as those that fastrl takes.
    unrendered = {"render_mode": None}
    envs = make_vec_env(env, settings.pop("n_envs", 1), env_kwargs=unrendered)
    eval_envs = make_vec_env(env, episodes, seed=1000 + seed, env_kwargs=unrendered)
    obs, rewards = (settings.pop(f"normalize_{each}", False) for each in ("obs", "reward"))
    if obs or rewards:
        envs = VecNormalize(envs, norm_obs=obs, norm_reward=rewards, gamma=settings["gamma"])
        eval_envs = VecNormalize(eval_envs, training=False, norm_obs=obs, norm_reward=False)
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
