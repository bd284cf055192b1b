"""Runs that must not start, and runs that must not go on."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from learners import weights_of
from probe_envs import Drift, Match, Shop, box
from torch import nn
from toy_envs import Scripted

import fastrl
from fastrl import TrainingError, UsageError


def with_actions(space):
    return partial(Scripted, action_space=space)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("pop", "CartPole-v1", {}, "did you mean ppo"),
        ("ppo", "Cartpole-v1", {}, "did you mean CartPole-v1"),
        ("ppo", Drift, {"num_env": 2}, "did you mean num_envs"),
        ("ppo", Drift, {"preset": "best"}, "choose from auto, none"),
        ("ppo", Drift, {"callbacks": [print]}, "fastrl.Callback"),
        (
            "dqn",
            "Pendulum-v1",
            {},
            "continuous actions of Pendulum-v1; these do: ppo, (?!.*dqn).*ddpg",
        ),
        ("sac", "CartPole-v1", {}, "these do: ppo, (?!.*sac).*dqn"),
        ("dqn", partial(Match, action="multi"), {}, "multi-discrete .* these do: ppo, (?!.*dqn)"),
        ("td3", with_actions(box(1, low=-np.inf, high=np.inf)), {}, "finite in float32"),
        ("ddpg", with_actions(box(1, low=0, high=np.inf)), {}, "finite in float32"),
        ("sac", with_actions(box(1, low=-3.4e38, high=3.4e38)), {}, "finite in float32"),
        ("ppo", Drift, {"hidden": [60_000] * 2}, "the limit is 250,000,000"),
        ("ppo", with_actions(spaces.Discrete(10**9)), {}, "limit"),
        ("ppo", "CartPole-v1", {"horizon": 10**7, "num_envs": 512}, "a rollout .* needs .* GB"),
        ("dqn", "Pong-v5", {"steps": 1e9, "buffer_size": 1e9}, "a replay buffer .* needs .* GB"),
        ("dqn", Drift, {"steps": 1e12, "buffer_size": 1e12}, "buffer_size must be at most"),
        ("dqn", "CartPole-v1", {"her": "future"}, "her needs observations with an achieved_goal"),
        ("dqn", Drift, {"her": "future", "goal_reward": lambda a, d: a.sum(0)}, "to 3 rewards"),
        ("dqn", Drift, {"goal_reward": print}, "only used by hindsight"),
        ("dqn", Shop, {"candidates": "good"}, "did you mean goods"),
        ("dqn", Shop, {"candidates": "state"}, "a row of features for each of the 4 actions"),
        ("ppo", Match, {"encoder": nn.Linear(5, 5)}, r"accepts a batch like obs \[2, 2\]"),
        ("ppo", Match, {"encoder": nn.Flatten(0)}, r"must give \[2, features\]"),
    ],
)
def test_mistakes_are_explained_and_leave_no_folder(train, tmp_path, algo, env, settings, message):
    with pytest.raises(UsageError, match=message):
        train(algo, env, **settings)
    assert not any(tmp_path.iterdir())


def test_an_existing_folder_is_never_overwritten(train, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    for out in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(UsageError, match="already exists"):
            train("a2c", Drift, out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    monkeypatch.chdir(tmp_path)
    assert len({train("a2c", Drift, steps=1, out=None).path for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("algo", "script", "message"),
    [
        ("a2c", {"reward": lambda t: np.nan if t == 9 else 0}, "env 0 gave a non-finite reward"),
        ("a2c", {"observe": lambda t: [np.inf if t == 9 else 0]}, "non-finite observation"),
        ("a2c", {"reward": lambda t: 1e30 * (t == 9)}, "a2c at step 10: .* non-finite value_loss"),
        ("dqn", {"reward": lambda t: 1e30 * (t == 9)}, "dqn at step .* non-finite critic_loss"),
    ],
)
def test_a_non_finite_number_stops_the_run_and_spares_the_checkpoint(
    train, tmp_path, algo, script, message
):
    settings = {"num_envs": 1, "steps": 100, "checkpoint_every": 1, "out": tmp_path}
    if algo == "dqn":
        settings |= {"learning_starts": 0, "critic_loss": "squared", "replay": "prioritized"}
    with pytest.raises(TrainingError, match=message):
        train(algo, partial(Scripted, 20, **script), **settings)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert weights_of(fastrl.load_policy(tmp_path)).isfinite().all()


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: b"", bytes.swapcase])
def test_a_damaged_checkpoint_is_named(train, damage, caplog):
    run = train("a2c", Drift, steps=1)
    last, before = (run.path / f"checkpoints/{name}.safetensors" for name in ("last", "resume-1"))
    last.write_bytes(damage(last.read_bytes()))
    fastrl.load_policy(run.path)
    assert "last.safetensors is damaged" in caplog.text
    before.write_bytes(damage(before.read_bytes()))
    with pytest.raises(UsageError, match=r"resume-1\.safetensors is damaged"):
        fastrl.load_policy(run.path)
    with pytest.raises(UsageError, match="no checkpoint at"):
        fastrl.load_policy(run.path, checkpoint="best")


def test_a_non_finite_goal_reward_is_named(train):
    def reward(achieved, desired):
        return np.where(achieved.any(1), np.nan, 0)

    with pytest.raises(TrainingError, match="the goal reward is nan"):
        train("dqn", Drift, steps=50, learning_starts=20, her="future", goal_reward=reward)


def test_weights_that_the_last_update_broke_are_not_saved(train, tmp_path):
    reckless = {"optimizer": "sgd", "lr": 1e38, "weight_decay": 1e38}
    with pytest.raises(TrainingError, match="weight non-finite"):
        train("a2c", Drift, steps=1, out=tmp_path, **reckless)
    assert not any((tmp_path / "checkpoints").glob("*.safetensors"))
