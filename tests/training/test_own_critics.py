"""Actors and critics with keys, encoders and widths of their own; `norm` and `residual`."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Dict
from gymnasium.wrappers import TransformObservation
from inline_ray import run_workers_inline
from learners import Rig, continuous, discrete, learner_of, spec_of, vector, weights_of
from memory_envs import Robot
from stored_runs import StopAt, assert_same_learner
from torch import nn

import fastrl
from fastrl import UsageError
from fastrl.checkpoint.state import parts_of
from fastrl.engine import Compiler
from fastrl.nets.critic import Critics
from fastrl.nets.recall import from_state

SHORT = {"steps": 64, "num_envs": 2, "hidden": (8,)}
FOR_ALGO = {
    "ppo": {"horizon": 8},
    "trpo": {"horizon": 8},
    "dqn": {"learning_starts": 16, "batch_size": 8, "train_every": 8},
}
FOR_ALGO["sac"] = FOR_ALGO["td3"] = FOR_ALGO["dqn"] | {"env_option": {"continuous": True}}
FOR_ALGO["xqc"] = FOR_ALGO["sac"]


class Joined(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.keys = list(spec.fields)
        self.layer = nn.LazyLinear(5)

    def forward(self, obs):
        return self.layer(torch.cat([obs[key] for key in self.keys], dim=1))


def two_alike():
    robot = Robot()
    box = robot.observation_space["state"]
    space = Dict(dict.fromkeys(("state", "left", "right"), box))
    return TransformObservation(robot, lambda obs: dict.fromkeys(space, obs["state"]), space)


@pytest.mark.parametrize("algo", FOR_ALGO)
def test_a_preset_keeps_privileged_keys_out_of_the_stored_policy(train, tmp_path, algo):
    run = train(algo, Robot, preset="auto", **SHORT | FOR_ALGO[algo])
    policy, obs = fastrl.load_policy(run.path), {"state": np.float32([[1], [-1]])}
    assert list(policy.spec.fields) == ["state"]
    whole = obs | {"privileged_state": np.zeros((2, 2))}
    np.testing.assert_array_equal(policy.act(obs), policy.act(whole))
    if algo in ("ppo", "sac"):
        fastrl.export(run.path, path := tmp_path / "robot.onnx")
        session = onnxruntime.InferenceSession(path)
        np.testing.assert_allclose(session.run(None, obs)[0], policy.act(obs), atol=1e-5)


def test_go1_can_be_deployed_and_without_a_preset_is_as_it_was(train):
    settings = SHORT | {"horizon": 8, "steps": 8, "max_episode_steps": 5}
    runs = (
        train("ppo", "Go1JoystickFlatTerrain-v1", preset=p, **settings) for p in ("auto", "none")
    )
    keys = [set(run.policy.spec.fields) for run in runs]
    assert keys == [{"state"}, {"state", "privileged_state"}]


@pytest.mark.parametrize("way", [{}, {"collect": "async"}, {"workers": 2}])
def test_the_critic_learns_what_only_it_can_see(train, monkeypatch, way):
    run_workers_inline(monkeypatch)
    settings = {"steps": 3000, "num_envs": 8, "horizon": 16, "lr": 0.01, "compile": "native"}
    settings |= {"actor_keys": ["state"], "normalize_obs": True, "critic_hidden": (12,)}
    learner = learner_of(train, "ppo", Robot, **settings | way)
    obs = {"state": torch.ones(2, 1), "privileged_state": torch.tensor([[9.0, 10], [11, 10]])}
    assert learner.network.value(obs).tolist() == pytest.approx([-1, 3], abs=0.25)
    assert learner.policy.act({"state": [[-1], [1]]}).tolist() == [0, 1]


@pytest.mark.parametrize("algo", ["ppo", "trpo", "td3", "sac", "xqc"])
def test_each_network_has_its_keys_normaliser_encoder_and_widths(train, algo):
    own = {"actor_keys": ["state"], "critic_keys": ["privileged_state"], "critic_hidden": (7, 6)}
    own |= {"critic_encoder": Joined, "normalize_obs": True}
    learner = learner_of(train, algo, Robot, **SHORT | FOR_ALGO[algo] | own)
    assert [layer.weight.shape for layer in learner.policy.trunk.layers] == [(8, 1)]
    critics = parts_of(learner, Critics)[0]
    for trunk in critics.trunks:
        assert [layer.out_features for layer in trunk.layers] == [7, 6]
        assert [each.keys for each in trunk.modules() if isinstance(each, Joined)] == [
            ["privileged_state"]
        ]
    prepared = critics.inputs({"privileged_state": torch.tensor([[10.0, 10]])})
    assert prepared["privileged_state"].abs().max() < 1


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_such_a_run_resumes_exactly_and_loads_without_the_critics_encoder(train, algo):
    settings = SHORT | FOR_ALGO[algo] | {"preset": "auto", "critic_encoder": Joined, "log_every": 8}
    whole, part = (train(algo, Robot, callbacks=c, **settings) for c in ([], [StopAt(30)]))
    with pytest.raises(UsageError, match="critic_encoder"):
        fastrl.resume(part.path, env=Robot)
    assert_same_learner(whole, fastrl.resume(part.path, env=Robot, critic_encoder=Joined))
    assert weights_of(fastrl.load_policy(part.path)).equal(weights_of(whole.policy))


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("ppo", {"actor_keys": ["stat"]}, "actor_keys.*state"),
        ("ppo", {"critic_keys": []}, "critic_keys must name at least one key"),
        ("ppo", {"critic_hidden": (4,), "shared_trunk": True}, "--no-shared-trunk"),
        ("ppo", {"critic_encoder": "nowhere:nothing"}, "nowhere"),
        ("ppo", {"one_hot": 4}, "arrays of integers, and the observation has none"),
        ("dqn", {"critic_keys": ["state"]}, "dqn has no critic_keys; these do"),
        ("dqn", {"norm": "batch", "batch_size": 1}, "at least 2 samples"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, algo, settings, message):
    with pytest.raises(UsageError, match=message):
        train(algo, Robot, **settings)


def test_a_residual_layer_adds_to_its_input_and_the_norm_comes_before_the_activation():
    rig = Rig("ppo", spec_of(discrete(2), vector(4)), hidden=(4, 4, 6), norm="layer", residual=True)
    trunk, expected = rig.policy.trunk, (obs := torch.randn(5, 4))
    for layer, adds in zip(trunk.layers, [0, 1, 0], strict=True):
        mixed = expected @ layer.weight.T + layer.bias
        news = nn.functional.layer_norm(mixed, mixed.shape[1:]).tanh()
        expected = expected + news if adds else news
    torch.testing.assert_close(trunk({"obs": obs}), expected)


@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "vpg", "trpo", "reps", "dqn", "td3", "sac"])
def test_every_learner_trains_its_norms_natively_as_it_does_eagerly(algo, norm):
    settings = {"hidden": (8, 8), "norm": norm, "residual": True, "optimizer": "sgd", "lr": 0.01}
    settings |= {"batch_size": 16} if algo in ("dqn", "td3", "sac") else {"horizon": 8}
    spec, ends = spec_of(discrete(3) if algo == "dqn" else continuous(2)), []
    for mode in "off", "native":
        rig = Rig(algo, spec, compiler=Compiler(mode), **settings)
        learned = rig.policy.trunk.layers[1].norm
        before = {name: value.clone() for name, value in learned.state_dict().items()}
        for _ in range(2):
            rig.update()
        assert not any(value.equal(before[name]) for name, value in learned.state_dict().items())
        ends.append(weights_of(rig.policy))
    torch.testing.assert_close(*ends, atol=2e-3, rtol=0)


def test_one_hot_spells_out_integers_and_leaves_floats_to_the_normaliser():
    spec = spec_of(discrete(2), cells=vector(2, dtype="uint8"), speed=vector(1))
    inputs = Rig("ppo", spec, one_hot=3, normalize_obs=True).policy.inputs
    prepared = inputs(
        {"cells": torch.tensor([[2, 0]], dtype=torch.uint8), "speed": torch.ones(1, 1)}
    )
    assert prepared["cells"].tolist() == [[[0, 0, 1], [1, 0, 0]]]
    assert inputs.normalizer.mean.shape == (1,)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_codes_go_through_a_run_and_its_export_and_strays_are_named(train, tmp_path, caplog, algo):
    settings = SHORT | FOR_ALGO[algo] | {"normalize_obs": True, "compile": "native"}
    keys = {"actor_keys": ["image"]} | ({"critic_keys": ["image"]} if algo == "ppo" else {})
    run = train(algo, "MiniGrid-Empty-5x5-v0", one_hot=11, **keys | settings)
    assert "one-hot" not in caplog.text
    assert fastrl.load_policy(run.path).trunk.layers[0].in_features == 7 * 7 * 3 * 11
    fastrl.export(run.path, tmp_path / "grid.onnx")  # It checks the file against `act`.
    train(algo, "MiniGrid-Empty-5x5-v0", one_hot=11, **settings)
    assert "'mission' has the code" in caplog.text


def test_a_stray_code_is_named_where_only_the_critic_reads_it(train, caplog):
    keys = {"actor_keys": ["image"], "critic_keys": ["mission"]}
    train("ppo", "MiniGrid-Empty-5x5-v0", one_hot=11, **keys | SHORT | FOR_ALGO["ppo"])
    assert "'mission' has the code" in caplog.text


@pytest.mark.parametrize(
    ("settings", "caution"),
    [
        ({"preset": "none"}, "give --actor-keys state"),
        ({"preset": "auto", "encoder": Joined}, "give --actor-keys state"),
        ({"preset": "auto", "shared_trunk": True}, "the critic does not get the privileged"),
        ({"preset": "auto"}, None),
        ({"actor_keys": ["state", "privileged_state"], "shared_trunk": True}, None),
    ],
)
def test_privileged_keys_in_an_unusual_place_get_a_word(train, caplog, settings, caution):
    train("ppo", Robot, **SHORT | FOR_ALGO["ppo"] | settings)
    assert caution in caplog.text if caution else "privileged" not in caplog.text


def test_cloning_a_robot_without_its_env_says_what_the_policy_will_need(train, caplog, tmp_path):
    run = train("ppo", Robot, preset="auto", record_from=0, **SHORT | FOR_ALGO["ppo"])
    fastrl.train("bc", dataset=str(run.path / "dataset"), steps=2, out=tmp_path / "clone")
    assert "give --actor-keys state" in caplog.text


def test_init_from_leaves_a_critic_that_read_other_keys(train, caplog):
    settings = SHORT | FOR_ALGO["ppo"] | {"actor_keys": ["state"]}
    first = train("ppo", Robot, critic_keys=["privileged_state"], **settings)
    train("ppo", Robot, critic_keys=["privileged_state"], init_from=str(first.path), **settings)
    assert "only its policy" not in caplog.text
    with pytest.raises(UsageError, match=r"reads the fields \['state'\].*actor_keys"):
        train("ppo", Robot, init_from=str(first.path), **settings | {"actor_keys": None})

    first = train("ppo", two_alike, critic_keys=["left"], **settings)
    train("ppo", two_alike, critic_keys=["right"], init_from=str(first.path), **settings)
    assert "read other keys, so only its policy" in caplog.text


@pytest.mark.parametrize("hidden", [(8,), (4, 4), (8, 4), (4, 4, 4), (4, 6, 6), (4, 4, 6)])
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_residual_is_said_to_have_no_effect_just_where_it_has_none(hidden, memory):
    settings = {"hidden": hidden, "memory": memory, "memory_size": 8, "horizon": 4}
    plain, added = (
        Rig("ppo", spec_of(continuous(2)), residual=x, **settings) for x in (False, True)
    )
    added.policy.load_state_dict(plain.policy.state_dict())
    obs = from_state(
        {"obs": torch.ones(1, *plain.policy.spec.fields["obs"].shape)}, torch.ones(1, 1, 8)
    )
    is_same = torch.equal(*(rig.policy.trunk(obs) for rig in (plain, added)))
    assert any("residual has no" in each for each in added.config.cautions()) == is_same
