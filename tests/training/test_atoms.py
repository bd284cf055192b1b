"""Returns are fitted to the atoms, or reported where they fall outside; and what is refused."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from probe_envs import Chain
from stored_runs import rows_of

from fastrl import UsageError, extend
from fastrl.config import A2CConfig, DQNConfig, SACConfig
from fastrl.config.layers import Layers, layer_config
from fastrl.config.registry import ALGORITHMS
from fastrl.cuda.placement import HOST
from fastrl.training.normalizers import ReturnScaler

QUICK = {"steps": 1200, "num_envs": 4, "learning_starts": 100, "train_every": 4, "batch_size": 32}
QUICK |= {"hidden": (16,), "lr": 0.03, "gamma": 0.5, "log_every": 200, "compile": "native"}
FOR_ALGO = {"dqn": {"atoms": 21, "target_every": 20}, "xqc": {"atoms": 21, "tau": 0.2}}


@pytest.mark.parametrize("algo", FOR_ALGO)
@pytest.mark.parametrize(("highest", "is_reported"), [(1.5, True), (2.5, False)])
def test_a_return_beyond_the_atoms_is_reported(train, caplog, algo, highest, is_reported):
    env = partial(Chain, continuous=algo == "xqc")  # Its highest return is 1.75.
    run = train(algo, env, min_return=0, max_return=highest, **QUICK | FOR_ALGO[algo])
    assert (f"outside the atoms, which span 0 to {highest}" in caplog.text) == is_reported
    share = float(rows_of(run)[-2]["train/outside_atoms"])
    assert share > 0.3 if is_reported else share < 0.01


@pytest.mark.parametrize("algo", FOR_ALGO)
@pytest.mark.parametrize("way", [{}, {"collect": "async"}])
def test_by_default_any_return_is_scaled_to_fit(train, caplog, algo, way):
    env = partial(Chain, continuous=algo == "xqc", time_limit=True)  # Each value is 2.
    run = train(algo, env, **QUICK | FOR_ALGO[algo] | way)
    last, fitted = rows_of(run)[-2], 0.8 * run.config.return_support.high
    assert float(last["train/reward_scale"]) == pytest.approx(fitted / 2)
    assert float(last["train/q"]) == pytest.approx(fitted, rel=0.05)
    assert "outside the atoms" not in caplog.text


def test_the_scale_follows_the_deviation_of_each_envs_discounted_sums():
    passed_on, reward = [], torch.ones(1)
    writer = SimpleNamespace(add=lambda **step: passed_on.append(step))
    scaler = ReturnScaler(DQNConfig(atoms=3, num_envs=2, gamma=0.5), writer, reward, HOST)
    columns = [0, 1, 0, 0, 0, 1], [2, -4, 2, 99, 1, 0], [0, 0, 1, 0, 0, 0], [1, 1, 1, 0, 1, 1]
    names = "env_ids", "reward", "terminated", "valid"
    scaler.add(**dict(zip(names, map(np.array, columns), strict=True)))
    scaler.rescale()
    assert reward.item() == pytest.approx(1 / np.std([2, -4, 3, 1, -2]))
    assert passed_on[0]["reward"].tolist() == columns[1]


def test_weights_are_taken_with_their_atoms(train):
    few = {"steps": 8, "atoms": 5, "hidden": (4,)}
    for given, support in ({}, (5, -10, 10)), ({"min_return": 0, "max_return": 7}, (5, 0, 7)):
        source = train("dqn", "CartPole-v1", **few | given)
        for preset in "auto", "default":  # The first has a range of its own.
            config = train("dqn", "CartPole-v1", init_from=source, preset=preset, **few).config
            assert (config.return_support, config.normalize_reward) == (support, not given)
    with pytest.raises(UsageError, match=r"has the max_return 7\.0, and this run's would have 8"):
        train("dqn", "CartPole-v1", init_from=source, min_return=0, max_return=8, **few)


def test_a_critic_is_not_taken_onto_other_atoms(train, caplog):
    few = {"steps": 8, "atoms": 5, "hidden": (4,), "min_return": -800, "max_return": 0}
    source = train("xqc", "Pendulum-v1", **few)
    for low, is_left in (-800, False), (-1600, True):
        train("xqc", "Pendulum-v1", init_from=source, **few | {"min_return": low})
        assert ("had other atoms, so only its policy is taken" in caplog.text) == is_left


@pytest.mark.parametrize("algo", ["xqc", "sac"])
def test_a_critic_is_taken_with_the_scale_of_its_rewards(train, algo):
    few = {"hidden": (4,), "batch_size": 8, "normalize_reward": True, "learning_starts": 1}
    source = train(algo, "Pendulum-v1", steps=200, train_every=4, **few)
    later = train(algo, "Pendulum-v1", steps=3, num_envs=3, init_from=source, seed=1, **few)
    before, after = (float(rows_of(run)[-1]["train/reward_scale"]) for run in (source, later))
    assert after == pytest.approx(before, rel=0.03)


def test_a_presets_range_can_be_left_to_scaling_and_atari_keeps_its_preset():
    keywords = {"atoms": 21, "min_return": "none", "max_return": "none"}
    assert layer_config("dqn", "Acrobot-v1", keywords=keywords).normalize_reward
    layers = Layers(algo="dqn", keywords=keywords)
    assert layers.preset_for_batch("rainbow.atari", 512) == "rainbow.atari"


@pytest.mark.parametrize(
    ("algo", "keywords", "expected"),
    [
        ("dqn", {"noisy": True}, {"epsilon_start": 0, "epsilon_end": 0}),
        ("dqn", {"noisy": True, "epsilon_end": 0.1}, {"epsilon_start": 0, "epsilon_end": 0.1}),
        ("dqn", {"noisy": False, "atoms": "none"}, {"epsilon_start": 1, "replay": "uniform"}),
        ("dqn", {"atoms": 51}, {"normalize_reward": True, "replay": "prioritized"}),
        ("dqn", {"atoms": 51, "min_return": 0}, {"return_support": (51, 0, 10)}),
        ("xqc", {"temperature": 0.1}, {"normalize_reward": True}),
        ("xqc", {"reward_scale": 0.1}, {"normalize_reward": False}),
    ],
)
def test_what_an_option_brings_with_it(algo, keywords, expected):
    config = layer_config(algo, "py:mine:Env", keywords=keywords)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("algo", "keywords", "message"),
    [
        ("dqn", {"atoms": 1}, "at least 2"),
        ("dqn", {"atoms": 51, "max_return": -20}, "between min_return -10 and max_return -20"),
        ("dqn", {"atoms": 51, "min_return": 1e6, "max_return": 1e6 + 1}, "do not fit"),
        ("dqn", {"atoms": 51, "min_return": -1e38, "max_return": 1e38}, "reward_scale"),
        ("sac", {"quantiles": 2}, "would leave none of 2"),
        ("sac", {"quantiles": 25, "value_network": True}, "value_network"),
        ("sac", {"quantiles": 200, "critics": 3}, "the limit is 512"),
        ("xqc", {"memory": "gru"}, "xqc has no memory; these do: .*pqn"),
        ("xqc", {"norm": "layer"}, "built on norm batch"),
        ("pqn", {"critic_keys": ["state"]}, "pqn has no critic_keys; these do: .*xqc"),
    ],
)
def test_refusals(algo, keywords, message):
    with pytest.raises(UsageError, match=message):
        layer_config(algo, "py:mine:Env", keywords=keywords)


def test_a_program_that_had_these_names_first_keeps_them(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class C51(DQNConfig):
        atoms: int = 51
        noisy: float = 0.5

    @dataclass(frozen=True, kw_only=True)
    class Quantiles(SACConfig):
        quantiles: int = 25

    assert not any([C51().return_support, C51().has_noisy_layers, Quantiles().has_quantiles])
    monkeypatch.setitem(ALGORITHMS, "pqn", ALGORITHMS["pqn"])
    extend.register(extend.Algorithm("pqn", A2CConfig, None))
    assert layer_config("pqn", "CartPole-v1", keywords={}) == A2CConfig()
    with pytest.raises(UsageError, match="already registered"):
        extend.register(extend.Algorithm("pqn", DQNConfig, None))
