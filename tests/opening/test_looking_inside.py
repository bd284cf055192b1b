"""A policy's distribution, and a critic's values in the env's units."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose
from probe_envs import Chain, Match, Shop
from probe_games import Secret
from torch import nn

import fastrl
from fastrl import UsageError

ON = {"steps": 3000, "num_envs": 4, "horizon": 8, "lr": 0.02, "hidden": (16,)}
OFF = {"steps": 2400, "num_envs": 4, "learning_starts": 200, "train_every": 4, "batch_size": 32}
OFF |= {"lr": 0.02, "hidden": (16,)}
SOFT = OFF | {"tau": 0.2, "temperature": 1e-4, "learn_temperature": False}
SCALED = {"normalize_reward": True, "normalize_value": True}


def in_dollars(continuous):
    return gymnasium.wrappers.TransformReward(Chain(continuous), lambda reward: 100 * reward)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", ON | SCALED | {"epochs": 2, "shared_trunk": True}),
        ("a2c", ON | {"normalize_value": True, "critic_hidden": (8, 8)}),
        ("trpo", ON | {"normalize_reward": True, "steps": 1000}),
        ("pqn", ON | SCALED | {"epochs": 2}),
        ("dqn", OFF | {"target_every": 20, "reward_scale": 0.01}),
        ("dqn", OFF | {"target_every": 20, "normalize_reward": True, "atoms": 21}),
        ("td3", OFF | {"tau": 0.2, "normalize_reward": True}),
        ("sac", SOFT | {"quantiles": 5, "drop_quantiles": 0, "reward_scale": 0.01}),
        ("xqc", SOFT | {"normalize_reward": True}),
    ],
)
def test_values_are_in_the_envs_units_however_the_run_scaled_them(train, algo, settings):
    env = partial(in_dollars, algo in ("td3", "sac", "xqc"))
    run = train(algo, env, gamma=0.5, compile="auto", lr_schedule="linear", **settings)
    critic, states = fastrl.load_critic(run), np.arange(3)
    assert critic.kind == ("V" if algo in ("ppo", "a2c", "trpo") else "Q")
    action = run.policy.act(states) if critic.kind == "Q" else None
    values = critic.value(states, action)
    assert_allclose(values, [175, 150, 100], rtol=0.05)
    assert critic.value(1, None if action is None else action[1]) == pytest.approx(values[1], 1e-5)


def test_q_takes_actions_in_the_envs_units(train):
    settings = OFF | {"compile": "auto", "lr_schedule": "linear", "random_steps": 2400}
    critic = fastrl.load_critic(train("ddpg", partial(Match, action="box"), **settings))
    assert_allclose(critic.value([[1, 0]] * 3, [[2], [5], [8]]), [0.5, 0.75, 0], atol=0.1)
    with pytest.raises(UsageError, match="needs an action"):
        critic.value([1, 0])
    with pytest.raises(UsageError, match=r"action has shape \(2,\)"):
        critic.value([1, 0], [2, 3])


def test_a_q_network_gives_every_legal_actions_value(train):
    run = train("dqn", Shop, steps=10)
    obs = {"state": [0], "goods": np.ones((4, 1)), "action_mask": [1, 0, 1, 1]}
    critic = fastrl.load_critic(run)
    values = critic.value(obs)
    assert values[1] == -np.inf
    assert (
        values.argmax()
        == run.policy.act(obs)
        == run.policy.distribution(obs).probabilities.argmax()
    )
    assert critic.value(obs, 2) == values[2]
    with pytest.raises(UsageError, match="outside its"):
        critic.value(obs, 4)


def test_a_critic_reads_its_own_keys_with_its_own_encoder(train):
    class Joining(nn.Module):
        def forward(self, obs):
            return obs["global_state"]

    run = train("ppo", Secret, critic_encoder=Joining(), compile="auto", **ON)
    with pytest.raises(UsageError, match="give it again"):
        fastrl.load_critic(run)
    critic = fastrl.load_critic(run, critic_encoder=Joining())
    values = critic.value({"obs": np.zeros((2, 2)), "global_state": [[0], [1]]})
    assert_allclose(values, [0, 1], atol=0.05)


@pytest.mark.parametrize("algo", ["a2c", "td3", "dqn"])
def test_a_critic_with_memory_counts_steps_that_it_cannot_see(train, algo):
    def blind():
        env = Chain(continuous=algo == "td3")
        return gymnasium.wrappers.TransformObservation(env, lambda _: 0, Discrete(1))

    more = {"td3": {"tau": 0.2}, "dqn": {"target_every": 20}}
    settings = ON if algo == "a2c" else OFF | more[algo] | {"sequence_length": 3, "burn_in": 0}
    settings = settings | {"memory": "gru", "memory_size": 8, "lr_schedule": "linear"}
    critic = fastrl.load_critic(train(algo, blind, gamma=0.5, compile="auto", **settings))
    action = {"a2c": None, "td3": [0.0], "dqn": 0}[algo]
    state, values = critic.initial_state(), []
    for time in range(4):
        value, state = critic.value(0, action, state=state, reset=time == 3)
        values.append(value)
    assert_allclose(values, [1.75, 1.5, 1, 1.75], atol=0.1)
    with pytest.raises(UsageError, match="initial_state"):
        critic.value(0, action)
    with pytest.raises(UsageError, match=r"as `critic\.initial_state\(1\)` has"):
        critic.value(0, action, state=state[1:])


def test_a_run_without_a_critic_says_so(train):
    with pytest.raises(UsageError, match="holds no critic"):
        fastrl.load_critic(train("reps", Chain, steps=10, horizon=4))


@pytest.mark.parametrize("name", ["a2c", "ppo", "ppo-parts", "dqn", "sac", "ddpg", "trpo", "cql"])
def test_the_critics_of_the_first_release_load(name):
    run = Path(__file__).parents[1] / "release/stored" / name
    critic, policy = fastrl.load_critic(run), fastrl.load_policy(run)
    obs = policy.spec.zeros(2)
    raw, mask = obs if policy.spec.is_dict else obs["obs"], obs.get("action_mask")
    action = policy.act(raw, mask=mask) if critic.kind == "Q" else None
    assert np.isfinite(critic.value(raw, action, mask=mask)).all()


class Workshop(Match):
    def __init__(self, actions):
        super().__init__()
        self.action_space = actions

    def step(self, action):
        return self.show(0), 0.0, True, False, {}


WIDE = Box(np.float32([[2, -50]]), np.float32([[10, 50]]))


@pytest.mark.parametrize(
    ("algo", "actions", "settings"),
    [
        ("ppo", gymnasium.spaces.MultiDiscrete([2, 3], start=[0, 4]), {"lr": 0.05}),
        ("ppo", WIDE, {"initial_log_std": -2}),
        ("ppo", Dict(turn=Discrete(3), push=WIDE), {"initial_log_std": -2}),
        ("pqn", Discrete(3), {"epsilon_end": 0.3}),
        ("sac", WIDE, {}),
        ("td3", WIDE, {}),
    ],
)
def test_a_distribution_is_what_sampling_gives(train, algo, actions, settings):
    policy = train(algo, partial(Workshop, actions), steps=20, num_envs=1, **settings).policy
    obs, rng = np.float32([1, 0]), np.random.default_rng(0)
    drawn = policy.act(np.tile(obs, (20_000, 1)), deterministic=False, rng=rng)
    found, spec = policy.distribution(obs), policy.spec
    is_dict = isinstance(actions, Dict)
    if choices := spec.choices:
        indices = choices.from_env(drawn["turn"] if is_dict else drawn)
        shares = [
            np.bincount(x, minlength=n) for x, n in zip(indices.T, choices.sizes, strict=True)
        ]
        assert_allclose(found.probabilities, np.concatenate(shares) / 20_000, atol=0.015)
    else:
        assert found.probabilities is None
    if actions is WIDE or is_dict:
        numbers = (drawn["push"][:, 0] if is_dict else drawn).astype(float)
        assert found.mean.shape == found.std.shape == numbers.shape[1:]
        assert (abs(found.mean - numbers.mean(0)) <= 0.03 * numbers.std(0) + 1e-4).all()
        assert_allclose(found.std, numbers.std(0), rtol=0.03, atol=1e-4)
    else:
        assert found.mean is found.std is None


def test_a_distribution_follows_masks_and_memory(train):
    policy = train("a2c", Shop, steps=40, memory="lstm", memory_size=4).policy
    obs = {"state": [[0]], "goods": np.ones((1, 4, 1)), "action_mask": [[1, 0, 1, 0]]}
    first = policy.distribution(obs, state=policy.initial_state(1)).probabilities
    assert (first > 0).tolist() == [[True, False, True, False]]
    _, state = policy.act(obs, state=policy.initial_state(1))
    assert (policy.distribution(obs, state=state).probabilities != first).any()
    assert (policy.distribution(obs, state=state, reset=True).probabilities == first).all()
