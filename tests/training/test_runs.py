"""What a run leaves behind, and what can be done with it."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from learners import weights_of
from probe_envs import Drift, Match
from stored_runs import rows_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toy_envs import Scripted

import fastrl
from fastrl import UsageError
from fastrl.config import A2CConfig


def test_run_folder(train, tmp_path):
    settings = {"steps": 600, "log_every": 30, "eval_every": 200, "log_info": ["time"]}
    run = train("a2c", Drift, out=tmp_path / "é run", **settings)
    summary = json.loads((run.path / "summary.json").read_text())
    assert summary == {"format": 1, **run.summary}
    assert (summary["status"], summary["compile"]) == ("finished", "off")
    assert 600 <= summary["env_steps"] < 640
    assert summary["steps_per_second"] == summary["env_steps"] / summary["train_seconds"]
    assert summary["startup_seconds"] + summary["train_seconds"] < summary["wall_seconds"]

    rows = rows_of(run)
    assert int(rows[-1]["env_steps"]) == summary["env_steps"]
    assert int(rows[-1]["gradient_steps"]) == summary["gradient_steps"]
    assert (rows[0]["episode/length"], rows[0]["info/time"]) == ("", "3.0")
    assert rows[1]["episode/length"] == "6.0"
    evaluations = [float(row["eval/return"]) for row in rows if row["eval/return"]]
    assert len(evaluations) == 3
    assert summary["best_eval_return"] == max(evaluations)
    events = EventAccumulator(str(run.path)).Reload().Scalars("eval/return")
    assert [event.value for event in events] == pytest.approx(evaluations)


def test_periodic_evaluation_has_fixed_seeds_of_its_own_and_leaves_training_alone(train):
    frozen = train("a2c", "CartPole-v1", steps=300, lr=0, eval_every=100, eval_episodes=9)
    (periodic,) = {row["eval/return"] for row in rows_of(frozen)} - {""}
    assert float(periodic) != frozen.summary["eval_return"]
    watched, unwatched = (train("a2c", "CartPole-v1", steps=300, eval_every=n) for n in (50, 0))
    assert torch.equal(weights_of(watched.policy), weights_of(unwatched.policy))


def test_the_best_policy_is_kept(train):
    class Snapshots(fastrl.Callback):
        def on_evaluation(self, run, evaluation):
            seen.append((evaluation.mean_return, len(seen), weights_of(run.policy)))

    seen = []
    run = train("a2c", Drift, steps=800, lr=0.1, eval_every=40, callbacks=[Snapshots()])
    best, last = (fastrl.load_policy(run.path, checkpoint=which) for which in ("best", "last"))
    assert torch.equal(weights_of(best), max(seen)[2])
    assert torch.equal(weights_of(last), weights_of(run.policy))


@pytest.mark.parametrize(("algo", "env"), [("ppo", "HalfCheetah-v5"), ("dqn", "gym:CartPole-v1")])
def test_the_stored_config_repeats_the_run_and_eval_repeats_its_return(train, tmp_path, algo, env):
    settings = {"steps": 1040, "max_episode_steps": 20, "normalize_obs": True, "eval_episodes": 23}
    first = train(algo, env, seed=3, hidden=[8], **settings)
    again = fastrl.train(algo, env, config=first.path / "config.toml", out=tmp_path / "again")
    assert torch.equal(weights_of(first.policy), weights_of(again.policy))
    evaluation = fastrl.evaluate(first.path)
    assert (evaluation.mean_return, len(evaluation.returns)) == (first.summary["eval_return"], 23)
    assert fastrl.evaluate(first.path, seed=9).returns != evaluation.returns


def test_a_config_object_replaces_the_preset_and_keywords_replace_it(train):
    run = train("a2c", "CartPole-v1", preset="auto", config=A2CConfig(steps=1, lr=0.5), lr=0.25)
    assert (run.config.lr, run.config.horizon) == (0.25, A2CConfig().horizon)
    with pytest.raises(UsageError, match="or a PPOConfig, not a A2CConfig"):
        train("ppo", "CartPole-v1", config=A2CConfig())


def test_callbacks_add_metrics_and_stop_the_run(train):
    class Stopper(fastrl.Callback):
        def on_log(self, run, metrics):
            metrics["mine"] = 7
            run.stop()

    run = train("a2c", Drift, steps=10**6, log_every=1, callbacks=[Stopper()])
    assert (run.summary["status"], run.env_steps, rows_of(run)[0]["mine"]) == ("stopped", 40, "7")


def test_training_leaves_torch_as_it_found_it(train):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    fastrl.load_policy(train("a2c", Drift, steps=1, threads=threads + 1).path)
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("num_envs", [1, 3, 16])
def test_the_ratio_of_updates_to_steps_ignores_the_number_of_envs(train, num_envs):
    ratio = {"learning_starts": 20, "train_every": 5, "gradient_steps": 2}
    summary = train("dqn", Drift, steps=96, num_envs=num_envs, **ratio).summary
    assert (summary["env_steps"], summary["gradient_steps"]) == (96, 30)


def test_evaluation_ends_in_an_env_without_a_time_limit(train, monkeypatch, caplog):
    monkeypatch.setattr("fastrl.training.evaluator.FALLBACK_EPISODE_LIMIT", 50)
    run = train("a2c", partial(Scripted, None, reward=lambda _: 1), steps=1)
    assert run.summary["eval_return"] == 50
    assert "--max-episode-steps" in caplog.text


def test_an_env_that_allows_one_instance_trains_and_is_evaluated(train):
    made = []

    def make():
        assert all(env.closed for env in made)
        made.append(Scripted())
        return made[-1]

    run = train("a2c", make, num_envs=1, steps=5, eval_episodes=3)
    assert fastrl.evaluate(run, env=make).returns == [6, 6, 6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "will not learn"), ({"tau": 0.005}, "--target-every none"), ({"momentum": 0.9}, "Adam")],
)
def test_settings_that_are_probably_mistakes_are_pointed_out(train, caplog, settings, message):
    train("dqn", Drift, steps=1, **settings)
    assert message in caplog.text


def test_a_falling_learning_rate_leaves_some_for_the_last_burst(train):
    burst = {"steps": 96, "learning_starts": 48, "train_every": 48}
    run = train("dqn", Drift, lr=0.5, lr_schedule="linear", **burst)
    assert float(rows_of(run)[-1]["train/lr"]) == 0.25


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_atari_trains_on_stacked_frames(train, algo):
    sizes = {"horizon": 8, "epochs": 1} if algo == "ppo" else {"learning_starts": 12}
    run = train(algo, "Qbert-v5", preset="auto", steps=16, num_envs=2, max_episode_steps=9, **sizes)
    assert run.summary["gradient_steps"] == 1
    assert fastrl.load_policy(run.path).act(np.zeros((4, 84, 84), np.uint8)) in range(6)


class Encoder(nn.Module):
    def __init__(self, spec=None):
        super().__init__()
        self.layer = nn.Linear(2, 4)

    def forward(self, obs):
        return self.layer(obs["achieved_goal"] - obs["desired_goal"])


def test_the_users_code_must_be_named_again(train):
    encoder = Encoder()
    run = train("a2c", Drift, steps=100, encoder=encoder)
    assert not torch.equal(run.policy.trunk.encoder.module.layer.weight, encoder.layer.weight)
    with pytest.raises(UsageError, match=r"--encoder .*:Encoder"):
        fastrl.load_policy(run.path)
    with pytest.raises(UsageError, match=r"--encoder .*:Encoder"):
        train("a2c", Drift, config=run.path / "config.toml")
    with pytest.raises(UsageError, match=r"fastrl eval .* --env py:probe_envs:Drift"):
        fastrl.evaluate(run.path, encoder=Encoder)
    evaluation = fastrl.evaluate(run.path, env=Drift, encoder=Encoder)
    assert evaluation.mean_return == run.summary["eval_return"]
    with pytest.raises(UsageError, match="the policy is for"):
        fastrl.evaluate(run.path, env=Match, encoder=Encoder)


def test_hindsight_uses_the_users_reward(train):
    settings = {"steps": 200, "learning_starts": 100, "her": "future", "her_probability": 1}
    run = train("dqn", Drift, goal_reward=lambda a, d: np.full(len(a), 1000), **settings)
    assert float(rows_of(run)[-1]["train/critic_loss"]) == pytest.approx(1000, rel=0.01)
