"""A sync run that is resumed ends as the run that was never stopped."""

from functools import partial

import pytest
import torch
from probe_envs import Drift, Match
from stored_runs import (
    CrashAt,
    StopAt,
    assert_same_learner,
    rows_of,
    steps_in_tensorboard,
    untimed_rows,
)
from torch import nn
from toy_envs import Scripted

import fastrl

SHORT = {"steps": 300, "num_envs": 2, "hidden": (8,), "lr": 0.01, "log_every": 40}
SHORT |= {"normalize_obs": True, "eval_every": 100, "checkpoint_every": 70}
ON = SHORT | {"horizon": 8, "normalize_reward": True, "normalize_value": True}
OFF = SHORT | {"learning_starts": 20, "train_every": 6, "batch_size": 8, "lr_schedule": "linear"}
NOISY = {"parameter_noise": 0.3, "parameter_noise_probability": 0.5, "ou_noise": 0.2}
NEVER = {"checkpoint_every": 0}
STEER = partial(Drift, continuous=True)


def dropping_encoder(spec):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


CASES = {
    "adaptive ppo": ("ppo", "Pendulum-v1", ON | {"epochs": 2, "lr_schedule": "adaptive"}),
    "history": ("a2c", "CartPole-v1", ON | {"history": 3, "critic_lr": 0.1}),
    "dropout": ("dqn", "CartPole-v1", OFF | {"encoder": dropping_encoder, "target_every": 50}),
    "prioritized": ("dqn", "CartPole-v1", OFF | {"replay": "prioritized", "n_step": 3}),
    "sarsa": ("dqn", Match, OFF | {"target": "sarsa", "buffer_size": 64}),
    "hindsight": ("ddpg", STEER, OFF | NOISY | {"her": "future", "log_info": ["time"]}),
    "mujoco": ("td3", "Hopper-v5", OFF | {"max_episode_steps": 30}),
    "temperature": ("sac", STEER, OFF | {"value_network": True, "retry_seeds": 0.5}),
    "pqn": ("pqn", "CartPole-v1", ON | {"epsilon_fraction": 1, "memory": "gru"}),
    "rainbow": ("dqn", "CartPole-v1", OFF | {"atoms": 11, "noisy": True, "replay": "prioritized"}),
    "tqc": ("sac", STEER, OFF | {"quantiles": 5, "n_step": 2}),
    "xqc": ("xqc", STEER, OFF | {"her": "future"}),
    "workers": ("a2c", "gym:CartPole-v1", ON | {"env_workers": 1, "eval_every": 0}),
}


@pytest.mark.parametrize(("algo", "env", "settings"), CASES.values(), ids=CASES)
def test_after_two_crashes_weights_and_logs_are_those_of_an_unbroken_run(
    train, tmp_path, caplog, algo, env, settings
):
    unbroken = train(algo, env, **settings)
    again = partial(train, algo, env, out=tmp_path / "é run", resume=True, **settings)
    for steps in 120, 200:
        with pytest.raises(ZeroDivisionError):
            again(callbacks=[CrashAt(steps)])
    run = again()
    assert "fresh episodes" not in caplog.text
    assert_same_learner(run, unbroken)
    assert untimed_rows(run) == untimed_rows(unbroken)
    assert steps_in_tensorboard(run) == [int(row["env_steps"]) for row in rows_of(run)]
    for name in "eval_return", "best_eval_return", "env_steps", "gradient_steps":
        assert run.summary[name] == unbroken.summary[name]


def test_atari_resumes_through_lost_lives(train):
    settings = {"steps": 160, "num_envs": 1, "horizon": 40, "hidden": (), "log_every": 1}
    settings |= {"shared_trunk": True, "max_episode_steps": 70}
    stopped = train("a2c", "Breakout-v5", callbacks=[StopAt(100)], **settings)
    assert_same_learner(fastrl.resume(stopped), train("a2c", "Breakout-v5", **settings))


def test_a_run_that_crashed_before_its_first_checkpoint_starts_again(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train("a2c", "CartPole-v1", out=tmp_path / "a", callbacks=[CrashAt(80)], **ON | NEVER)
    run, unbroken = fastrl.resume(tmp_path / "a"), train("a2c", "CartPole-v1", **ON | NEVER)
    assert_same_learner(run, unbroken)
    assert untimed_rows(run) == untimed_rows(unbroken)


def test_more_steps_extend_a_finished_run(train):
    settings = OFF | {"lr_schedule": "constant", "epsilon_start": 0.3, "epsilon_end": 0.3}
    short = train("dqn", "CartPole-v1", **settings | {"steps": 100})
    run = fastrl.resume(short, steps="3e2")
    assert_same_learner(run, train("dqn", "CartPole-v1", **settings))
    assert run.summary["train_seconds"] > short.summary["train_seconds"]
    assert "steps = 300" in (run.path / "config.toml").read_text()


def test_a_run_that_was_interrupted_in_its_last_evaluation_still_extends_exactly(train, tmp_path):
    class CtrlC(fastrl.Callback):
        def on_evaluation(self, run, evaluation):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("a2c", "CartPole-v1", out=tmp_path / "a", callbacks=[CtrlC()], **ON | {"steps": 100})
    assert fastrl.resume(tmp_path / "a").summary["status"] == "finished"
    assert_same_learner(fastrl.resume(tmp_path / "a", steps=300), train("a2c", "CartPole-v1", **ON))


def test_the_replay_counts_the_steps_that_the_run_counts(train):
    class Replayed(fastrl.Callback):
        def on_replay(self, steps, total):
            seen.append((steps, total))

    seen, env = [], partial(Scripted, 3)  # Every fourth row only resets.
    stopped = train("a2c", env, steps=96, num_envs=1, horizon=8)
    fastrl.resume(stopped, env=env, steps=97, callbacks=[Replayed()])
    assert seen == [(48, 96), (96, 96)]


def test_a_finished_run_is_left_as_it_is(train, caplog):
    run = train("a2c", "CartPole-v1", **ON)
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    again = fastrl.resume(run)
    assert (again.summary, again.env_steps) == (run.summary, run.env_steps)
    assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == before
    assert "already ended" in caplog.text


def test_resuming_leaves_torch_as_it_found_it(train):
    stopped, state = train("a2c", "CartPole-v1", callbacks=[StopAt(1)], **ON), torch.get_rng_state()
    fastrl.resume(stopped)
    assert torch.equal(torch.get_rng_state(), state)
