"""Every setting that shapes learning changes the weights that a short run ends with."""

from functools import partial

import pytest
import torch
from learners import weights_of
from probe_envs import Drift

from fastrl.config.registry import ALGORITHMS
from fastrl.config.settings import settings_of

ON_POLICY = {"steps": 40, "num_envs": 2, "horizon": 8, "hidden": (8,), "lr": 0.01}
OFF_POLICY = {
    "steps": 36,
    "num_envs": 2,
    "learning_starts": 12,
    "train_every": 4,
    "batch_size": 8,
    "hidden": (8,),
    "lr": 0.01,
}
BASE = {
    "ppo": ON_POLICY | {"epochs": 3},
    "a2c": ON_POLICY,
    "dqn": OFF_POLICY | {"target_every": 8, "epsilon_end": 0.5, "lr": 0.1},
    "ddpg": OFF_POLICY,
    "td3": OFF_POLICY,
    "sac": OFF_POLICY,
    "pqn": ON_POLICY | {"epochs": 3, "epsilon_end": 0.5, "lr": 0.1},
    "xqc": OFF_POLICY,
}

# setting: (its other value, what must be on for it to matter)
PRIORITIZED, HER, MEMORY = {"replay": "prioritized"}, {"her": "future"}, {"memory": "gru"}
CHANGES = {
    "seed": (1, {}),
    "steps": (60, {}),
    "num_envs": (3, {}),
    "max_episode_steps": (3, {}),
    "history": (2, {}),
    "hidden": ((8, 8), {}),
    "activation": ("elu", {}),
    "norm": ("layer", {}),
    "residual": (True, {"hidden": (8, 8)}),
    "actor_keys": (("achieved_goal",), {}),
    "critic_keys": (("achieved_goal",), {}),
    "critic_hidden": ((5,), {}),
    "memory": ("lstm", MEMORY),
    "memory_size": (5, MEMORY),
    "sequence_length": (2, MEMORY),
    "burn_in": (0, MEMORY | {"sequence_length": 2, "burn_in": 2}),
    "normalize_obs": (True, {}),
    "normalizer_eps": (1.0, {"normalize_obs": True}),
    "gamma": (0.5, {"critic_loss": "squared"}),
    "optimizer": ("sgd", {}),
    "lr": (0.02, {}),
    "lr_schedule": ("cosine", {}),
    "optimizer_eps": (0.1, {}),
    "momentum": (0.5, {"optimizer": "rmsprop"}),
    "weight_decay": (0.1, {}),
    "max_grad_norm": (1e-3, {}),
    "critic_optimizer": ("sgd", {"critic_lr": 0.01}),
    "critic_lr": (0.05, {"critic_weight_decay": 0}),
    "critic_lr_schedule": ("linear", {"critic_lr": 0.01}),
    "critic_weight_decay": (1, {"critic_lr": 0.01}),
    "critic_max_grad_norm": (1e-6, {"critic_lr": 0.01}),
    "horizon": (5, {}),
    "gae_lambda": (0.5, {}),
    "entropy_coef": (0.5, {}),
    "value_coef": (5, {}),
    "normalize_advantage": (None, {}),
    "normalize_reward": (True, {}),
    "normalize_value": (True, {}),
    "shared_trunk": (True, {}),
    "initial_log_std": (-1, {}),
    "minibatch_size": (5, {}),
    "epochs": (2, {}),
    "clip": (0.01, {}),
    "clip_schedule": ("linear", {"clip": 0.05}),
    "value_clip": (1e-3, {}),
    "target_kl": (1e-9, {}),
    "desired_kl": (1e-9, {"lr_schedule": "adaptive"}),
    "batch_size": (4, {}),
    "learning_starts": (20, {}),
    "train_every": (2, {}),
    "gradient_steps": (2, {}),
    "tau": (0.5, {}),
    "critic_loss": (None, {}),
    "min_return": (0, {}),
    "max_return": (-9, {}),
    "reward_clip": (0.1, {}),
    "reward_scale": (0.1, {}),
    "buffer_size": (8, {}),
    "n_step": (3, {}),
    "replay": ("prioritized", {}),
    "priority_alpha": (1, PRIORITIZED),
    "priority_beta": (0, PRIORITIZED),
    "her": ("final", HER),
    "her_probability": (0.1, HER),
    "goal_terminates": (True, HER),
    "random_steps": (30, {}),
    "epsilon_start": (0.1, {"epsilon_start": 1, "epsilon_fraction": 1}),
    "epsilon_end": (1, {"epsilon_end": 0.1}),
    "epsilon_fraction": (1, {"epsilon_start": 1, "epsilon_end": 0}),
    "epsilon_spread": (50, {"epsilon_end": 0.8}),
    "epsilon_probability": (0, {"epsilon_end": 1}),
    "parameter_noise": (1, {"parameter_noise": 0.01}),
    "parameter_noise_probability": (0, {"parameter_noise": 1}),
    "target": ("sarsa", {}),
    "dueling": (True, {}),
    "target_every": (None, {}),
    "critics": (3, {}),
    "critic_tau": (0.5, {}),
    "gaussian_noise": (0.5, {"gaussian_noise": 0.1}),
    "gaussian_noise_probability": (0, {"gaussian_noise": 0.5}),
    "ou_noise": (0.5, {"ou_noise": 0.1}),
    "ou_theta": (1, {"ou_noise": 0.5}),
    "ou_noise_probability": (0, {"ou_noise": 0.5}),
    "policy_delay": (3, {}),
    "target_noise": (0.4, {}),
    "target_noise_clip": (0.01, {"target_noise": 0.2}),
    "temperature": (0.1, {}),
    "learn_temperature": (False, {}),
    "target_entropy": (9, {}),
    "value_network": (True, {}),
    "q_lambda": (0.5, {}),
    "atoms": (7, {"atoms": 11}),
    "noisy": (True, {}),
    "quantiles": (4, {"quantiles": 3}),
    "drop_quantiles": (0, {"quantiles": 3}),
}
# These have most of their settings in common with the others, through the same code.
ONLY = {
    "pqn": {"q_lambda", "minibatch_size", "epochs", "dueling", "lr_schedule", "max_grad_norm"}
    | {"epsilon_start", "epsilon_end", "epsilon_fraction", "normalize_reward", "normalize_value"},
    "xqc": {"atoms", "min_return", "critics", "critic_tau", "critic_lr", "residual", "n_step"}
    | {"temperature", "target_entropy", "replay", "critic_keys", "critic_hidden"},
}
TESTED_ELSEWHERE = {"eval_env", "eval_env_option"} | {
    *("env_threads", "env_batch", "critic_encoder", "one_hot"),
    *("env_option", "env_workers", "candidates", "log_info", "log_every", "checkpoint_every"),
    *("device", "threads", "precision", "compile", "collect", "eval_every", "eval_episodes"),
    *("retry_seeds", "retry_below", "init_from", "init_optimizer", "target_return", "time_limit"),
    *("keep_checkpoints", "save_replay", "exact_resume_steps"),
    *("workers", "ray_address", "eval_workers", "sync_every"),
    *("worker_episodes", "worker_exploration"),
    *("dataset", "prefill", "record_from", "log_to"),
    *("agent_index", "central_critic", "self_play", "opponents", "opponent_share"),
    "snapshot_every",
}


def settings_to_try():
    """DDPG is left out, since it is TD3 with other defaults."""
    return [
        (algo, name)
        for algo in BASE.keys() - {"ddpg"}
        for name in settings_of(ALGORITHMS[algo].config)
        if name in ONLY.get(algo, CHANGES)
    ]


def test_no_setting_is_left_out():
    declared = {name for algo in BASE for name in settings_of(ALGORITHMS[algo].config)}
    assert declared - TESTED_ELSEWHERE == CHANGES.keys()


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.parametrize(("algo", "name"), sorted(settings_to_try()))
def test_setting_changes_the_weights(train, references, algo, name):
    declared = settings_of(ALGORITHMS[algo].config)
    value, needed = CHANGES[name]
    if name == "normalize_advantage":
        value = not declared[name].default
    if name == "critic_loss":
        value = "squared" if declared[name].default == "huber" else "huber"
    base = BASE[algo] | {key: value for key, value in needed.items() if key in declared}

    def weights(**settings):
        env = partial(Drift, continuous="continuous" in ALGORITHMS[algo].actions)
        return weights_of(train(algo, env, log_every=1000, **settings).policy)

    key = algo, str(base)
    if key not in references:
        references[key] = weights(**base)
    assert not torch.equal(weights(**base | {name: value}), references[key])


@pytest.mark.parametrize("algo", BASE)
def test_the_same_settings_give_the_same_weights(train, algo):
    settings = BASE[algo] | ({"parameter_noise": 0.1, **HER} if "batch_size" in BASE[algo] else {})
    env = partial(Drift, continuous="continuous" in ALGORITHMS[algo].actions)
    first, second = (weights_of(train(algo, env, **settings).policy) for _ in range(2))
    assert torch.equal(first, second)
