"""Acting and the other passes without gradients, for any network."""

import numpy as np
import pytest
import torch
from learners import IMAGE, Rig, continuous, discrete, random_obs, spec_of, vector
from numpy.testing import assert_allclose
from torch import nn

import fastrl
from fastrl.collect.actor import Actor
from fastrl.engine import ForwardPass


class Counting(nn.Linear):
    calls = 0

    def __init__(self, inputs=3):
        super().__init__(inputs, 8)

    def forward(self, x):
        Counting.calls += 1
        return nn.functional.layer_norm(super().forward(x), [8])


def assert_acts_as_torch(actor, rig, rows):
    obs = random_obs(rig.spec, rig.rng, rows)
    for noise in None, rig.policy.draw_noise(rig.rng, rows):
        for native, expected in zip(actor(obs, noise), rig.policy.step(obs, noise), strict=True):
            assert_allclose(native, expected, atol=1e-5, rtol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("algo", "spec", "settings"),
    [
        ("ppo", spec_of(discrete(3), IMAGE, history=2), {"horizon": 2, "normalize_obs": True}),
        ("sac", spec_of(continuous(2)), {"encoder": Counting()}),
        ("dqn", spec_of(discrete(3), a=vector(2), b=vector(3, 2)), {"candidates": "b"}),
    ],
)
def test_any_network_acts_as_torch_does_and_follows_training(algo, spec, settings):
    rig = Rig(algo, spec, lr=0.01, **settings)
    actor = Actor(rig.policy).forward
    for rows in 5, 1, 5:
        assert_acts_as_torch(actor, rig, rows)
        rig.update()


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", "uint32", "uint64", "float16", "float64"]
)
def test_observations_of_any_dtype(dtype):
    rig = Rig("sac", spec_of(continuous(2), vector(3, dtype=dtype)))
    obs = {"obs": np.arange(12).reshape(4, 3).astype(dtype)}
    assert_allclose(
        Actor(rig.policy).forward(obs, None)[0], rig.policy.step(obs, None)[0], atol=1e-6
    )


def test_many_sizes_of_batch_need_few_plans():
    rig = Rig("sac", spec_of(continuous(2)), encoder=Counting())
    actor, obs = Actor(rig.policy).forward, random_obs(rig.spec, rig.rng, 200)
    expected, before = rig.policy.step(obs, None)[0], Counting.calls
    for rows in rig.rng.permutation(200) + 1:
        assert_allclose(actor({"obs": obs["obs"][:rows]}, None)[0], expected[:rows], atol=1e-5)
    assert Counting.calls - before <= 20


def test_a_long_batch_goes_in_pieces_and_results_are_the_callers_own():
    policy = Rig("sac", spec_of(continuous(2))).policy
    double = ForwardPass(
        lambda obs, more: [obs["x"] * 2 + more], policy, "Doubling", most_rows=4
    ).run
    (first,), (second,) = (double({"x": np.arange(n)}, np.ones(n, int)) for n in (11, 4))
    double({"x": np.zeros(4, int)}, np.zeros(4, int))
    assert (first.tolist(), second.tolist()) == (list(range(1, 23, 2)), [1, 3, 5, 7])


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if self.training or x.abs().max() < 3 else x / 2)


def test_an_encoder_that_cannot_be_recorded_acts_eagerly_and_says_so(caplog):
    rig = Rig("sac", spec_of(continuous(2)), encoder=Branching(3, 4))
    actor = Actor(rig.policy).forward
    for rows in 1, 20, 1:
        assert_acts_as_torch(actor, rig, rows)
    assert caplog.text.count("Acting runs eagerly") == 1


@pytest.mark.parametrize("collect", ["sync", "async"])
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"num_envs": 4, "horizon": 16}),
        ("a2c", {"num_envs": 4, "horizon": 16}),
        ("vpg", {"num_envs": 4, "horizon": 16, "entropy_in": "reward", "entropy_coef": 0.1}),
        ("dqn", {"num_envs": 4, "learning_starts": 50, "parameter_noise": 0.1}),
    ],
)
def test_no_pass_of_a_run_calls_the_encoder_at_each_step(algo, settings, collect, train):
    before = Counting.calls
    options = {"encoder": Counting(4), "collect": collect, "compile": "auto", "hidden": [8]}
    run = train(algo, "CartPole-v1", steps=2500, **options, **settings)
    assert run.summary["compile"] == "native"
    assert Counting.calls - before < 35


def test_with_compile_off_an_encoder_runs_as_written_in_training_and_evaluation(train):
    before = Counting.calls
    run = train("a2c", "CartPole-v1", steps=100, num_envs=1, encoder=Counting(4))
    assert Counting.calls - before > 100
    before = Counting.calls
    played = fastrl.evaluate(run.path, encoder=Counting(4))
    assert Counting.calls - before >= sum(played.lengths)


def test_a_run_with_dropout_repeats_on_several_threads(train):
    def encoder(spec):
        return nn.Sequential(nn.Linear(3, 256), nn.Dropout(0.1), nn.LayerNorm(256), nn.GELU())

    settings = {"steps": 40, "learning_starts": 10, "hidden": [256], "threads": 2}
    first, second = (
        train("sac", "Pendulum-v1", encoder=encoder, compile="native", **settings) for _ in "ab"
    )
    torch.testing.assert_close(
        first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0
    )


def test_an_actor_follows_weights_that_move():
    rig = Rig("sac", spec_of(continuous(2)))
    actor = Actor(rig.policy)
    actor.prepare(actor.policy.spec, 3)
    actor = actor.forward
    rig.policy.share_memory()
    rig.update()
    assert_acts_as_torch(actor, rig, 3)
