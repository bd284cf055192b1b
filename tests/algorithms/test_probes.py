"""Whole runs on environments whose right answers are known."""

from functools import partial

import numpy as np
import pytest
import torch
from learners import learner_of
from numpy.testing import assert_allclose
from probe_envs import BitFlip, Chain, Match, Shop

FALLING = {"lr_schedule": "linear", "hidden": (32,)}
ON_POLICY = FALLING | {"steps": 4000, "num_envs": 8, "horizon": 4, "lr": 0.01, "optimizer": "adam"}
OFF_POLICY = FALLING | {
    "steps": 1400,
    "num_envs": 4,
    "learning_starts": 200,
    "train_every": 4,
    "batch_size": 32,
    "lr": 0.02,
}
SETTINGS = {
    "ppo": ON_POLICY | {"epochs": 1},
    "a2c": ON_POLICY,
    "dqn": OFF_POLICY | {"target_every": 20},
    "ddpg": OFF_POLICY | {"tau": 0.2},
    "td3": OFF_POLICY | {"tau": 0.2},
    "sac": OFF_POLICY | {"tau": 0.2, "temperature": 1e-3, "learn_temperature": False},
    "pqn": ON_POLICY | {"epochs": 1},
    "xqc": OFF_POLICY
    | {"tau": 0.2, "temperature": 1e-3, "learn_temperature": False, "normalize_reward": False},
}
RAINBOW = {"atoms": 21, "min_return": -1, "max_return": 3, "noisy": True, "dueling": True}
PRIORITIZED_N_STEP = {"n_step": 2, "replay": "prioritized"}


@torch.no_grad()
def values_of_each_state(learner):
    obs = {"obs": torch.arange(3)}
    if hasattr(learner, "network"):
        return learner.network(obs)[1]
    if hasattr(learner, "critics"):
        q = getattr(learner, "_q", learner.critics.min_q)
        return q(learner.policy.inputs(obs), learner.policy(obs).sample(None)[0])
    return learner.policy(obs).values.amax(1)


@pytest.mark.parametrize(("time_limit", "values"), [(False, [1.75, 1.5, 1]), (True, [2, 2, 2])])
@pytest.mark.parametrize(
    ("algo", "more"),
    [
        *((algo, {}) for algo in SETTINGS),
        ("dqn", {"n_step": 2, "replay": "prioritized", "dueling": True, "target": "sarsa"}),
        ("sac", {"n_step": 3, "value_network": True}),
        ("dqn", RAINBOW | PRIORITIZED_N_STEP),
        ("sac", {"quantiles": 5, "drop_quantiles": 1} | PRIORITIZED_N_STEP),
        ("xqc", PRIORITIZED_N_STEP),
    ],
)
def test_critics_find_the_true_values(train, algo, more, time_limit, values):
    env = partial(Chain, continuous=algo in ("ddpg", "td3", "sac", "xqc"), time_limit=time_limit)
    learner = learner_of(train, algo, env, gamma=0.5, **SETTINGS[algo] | more)
    assert_allclose(values_of_each_state(learner), values, atol=0.05)


def test_normalised_values_stand_for_the_true_ones(train):
    learner = learner_of(train, "ppo", Chain, gamma=0.5, normalize_value=True, **SETTINGS["ppo"])
    returns = learner.estimator._returns
    standardised = values_of_each_state(learner)
    assert abs(standardised.mean()) < 0.1
    assert_allclose(standardised / returns.scale + returns.mean, [1.75, 1.5, 1], atol=0.05)


def test_dqn_learns_clipped_and_scaled_rewards(train):
    shaping = {"gamma": 0.5, "reward_clip": 0.5, "reward_scale": 4}
    learner = learner_of(train, "dqn", Chain, **SETTINGS["dqn"] | shaping)
    assert_allclose(values_of_each_state(learner), [3.5, 3, 2], atol=0.05)


@pytest.mark.parametrize(
    ("algo", "observation", "action"),
    [
        ("ppo", "vector", "multi"),
        ("ppo", "dict", "box"),
        ("ppo", "image", "discrete"),
        ("a2c", "category", "binary"),
        ("a2c", "vector", "box"),
        ("dqn", "dict", "discrete"),
        ("dqn", "planes", "discrete"),
        ("ddpg", "category", "box"),
        ("td3", "vector", "box"),
        ("sac", "dict", "box"),
        ("xqc", "dict", "box"),
        ("pqn", "image", "discrete"),
    ],
)
def test_policies_find_the_best_action_in_every_kind_of_space(train, algo, observation, action):
    env, settings = Match(observation, action), SETTINGS[algo] | {"history": 2}
    if observation == "image":
        settings |= {"lr": 3e-4, "steps": 400}
    elif observation == "planes":
        settings |= {"lr": 1e-3, "steps": 800, "batch_size": 16, "learning_starts": 100}
    elif algo == "xqc":  # Weights of unit norm take longer to make a critic sharp.
        settings |= {"lr": 0.005, "steps": 12_000, "temperature": 0.03, "compile": "native"}
    elif action == "box":
        settings |= {"lr": 0.005, "steps": 2 * settings["steps"]}
    policy = train(algo, partial(Match, observation, action), **settings).policy

    def twice(obs):
        return (
            {k: twice(v) for k, v in obs.items()} if isinstance(obs, dict) else np.stack([obs] * 2)
        )

    assert_allclose([policy.act(twice(env.show(bit))) for bit in (0, 1)], env.goals, atol=0.6)


@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("ppo", {"steps": 16_000}),
        ("dqn", {"candidates": "goods", "parameter_noise": 0.1}),
        ("dqn", {"candidates": "goods"} | RAINBOW),
        ("pqn", {"candidates": "goods", "dueling": True}),
    ],
)
def test_masked_policies_take_the_best_legal_action(train, algo, more):
    summary = train(algo, Shop, **SETTINGS[algo] | more, eval_episodes=100).summary
    assert summary["eval_success_rate"] >= 0.85


def test_hindsight_solves_bit_flipping_and_plain_replay_does_not(train):
    settings = {"steps": 24_000, "num_envs": 16, "train_every": 16, "batch_size": 128, "lr": 3e-3}
    settings |= {"hidden": (128,), "gamma": 0.9, "target_every": 320, "eval_episodes": 50}
    with_her, without = (
        train("dqn", BitFlip, her=her, **settings).summary["eval_success_rate"]
        for her in ("future", None)
    )
    assert with_her >= 0.8
    assert without <= 0.2
