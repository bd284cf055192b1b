"""Compiled updates against the same updates run eagerly."""

import pytest
from graphs import run_the_graph
from learners import CATEGORY, IMAGE, Rig, continuous, discrete, spec_of, vector, weights_of
from torch import nn
from torch.testing import assert_close

from fastrl.engine import Compiler

ROLLOUT = {"num_envs": 4, "horizon": 6}
PPO = ROLLOUT | {"minibatch_size": 12, "epochs": 2}
REPLAY = {"batch_size": 10, "optimizer_eps": 1e-4}
RAINBOW = {"atoms": 11, "noisy": True, "dueling": True}
MIXED = {"speed": vector(2, dtype="float64"), "kind": CATEGORY}


def batch_norm_encoder(spec):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU())


COMPILED = {
    "ppo": (
        spec_of(discrete(3, 2, masked=True), history=2, **MIXED),
        PPO | {"value_clip": 0.1, "entropy_coef": 0.1, "normalize_obs": True, "critic_lr": 1e-3},
    ),
    "a2c": (
        spec_of(continuous(2), IMAGE),
        ROLLOUT | {"shared_trunk": True, "optimizer": "sgd", "lr": 0.01, "normalize_obs": True},
    ),
    "dqn": (spec_of(discrete(3, masked=True)), REPLAY | {"dueling": True, "target_every": None}),
    "td3": (spec_of(continuous(2)), REPLAY | {"max_return": 0.5}),
    "sac": (spec_of(continuous(2)), REPLAY | {"critic_loss": "huber"}),
}
CAPTURED = [
    ("ppo", spec_of(continuous(2)), PPO | {"encoder": batch_norm_encoder}),
    ("a2c", spec_of(discrete(2), **MIXED, view=IMAGE), ROLLOUT | {"normalize_advantage": True}),
    ("dqn", spec_of(discrete(3)), REPLAY | {"target": "sarsa", "encoder": batch_norm_encoder}),
    ("dqn", spec_of(discrete(3), **MIXED, goods=vector(3, 2)), REPLAY | {"candidates": "goods"}),
    ("ddpg", spec_of(continuous(1), IMAGE, history=2), REPLAY),
    ("sac", spec_of(continuous(2)), REPLAY | {"value_network": True, "learn_temperature": False}),
    ("pqn", spec_of(discrete(3, masked=True), IMAGE), PPO | {"optimizer": "sgd", "lr": 0.01}),
    ("dqn", spec_of(discrete(3, masked=True)), REPLAY | RAINBOW),
    ("sac", spec_of(continuous(2)), REPLAY | {"quantiles": 5}),
    ("xqc", spec_of(continuous(2)), REPLAY | {"optimizer": "sgd", "lr": 0.01}),
]


def assert_agrees_with_eager(compiler, algo, spec, settings):
    outcomes = []
    for each in Compiler("off"), compiler:
        rig = Rig(algo, spec, compiler=each, **settings)
        before = weights_of(rig.policy)
        for _ in range(6):
            rig.update()
        outcomes.append((weights_of(rig.policy) - before, rig.learner.pop_metrics()))
    (eager_change, eager_metrics), (change, metrics) = outcomes
    assert eager_change.abs().max() > 1e-4
    assert_close(change, eager_change, rtol=1e-3, atol=2e-6)
    assert metrics == pytest.approx(eager_metrics, rel=1e-3, abs=1e-5)


@pytest.mark.usefixtures("each_variant")
@pytest.mark.parametrize(
    ("algo", "spec", "settings"), [(algo, *rest) for algo, rest in COMPILED.items()] + CAPTURED
)
def test_native_agrees_with_eager_and_calls_no_torch(algo, spec, settings):
    plans = []

    def compile_and_keep(update):
        plans.append(Compiler("native")(update))
        return plans[-1]

    assert_agrees_with_eager(compile_and_keep, algo, spec, settings)
    assert not any(plan.fallbacks for plan in plans)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "td3"])
def test_aot_agrees_with_eager(algo):
    assert_agrees_with_eager(Compiler("aot"), algo, *COMPILED[algo])


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_jit_agrees_with_eager(algo):
    assert_agrees_with_eager(Compiler("jit"), algo, *COMPILED[algo])


@pytest.mark.parametrize(("algo", "spec", "settings"), CAPTURED)
def test_captured_graph_agrees_with_eager(algo, spec, settings):
    """More options than there is time to compile."""
    assert_agrees_with_eager(run_the_graph, algo, spec, settings)
