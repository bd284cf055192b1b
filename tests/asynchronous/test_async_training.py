import csv
import threading

import pytest
import torch
from probe_envs import Match
from toy_envs import Goals

import fastrl

ACTIVITIES = "env", "actor", "buffer", "update", "waiting", "saving"


@pytest.fixture(autouse=True)
def leaves_no_collector():
    yield
    assert "fastrl-collector" not in [thread.name for thread in threading.enumerate()]


def logged(run, column):
    with (run.path / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"horizon": 16, "epochs": 2, "lr": 3e-3, "normalize_obs": True}),
        ("a2c", {"lr": 3e-3}),
        ("dqn", {"learning_starts": 64, "train_every": 16, "lr": 1e-2}),
        ("pqn", {"horizon": 16, "lr": 3e-3}),
    ],
)
def test_learns(algo, settings, train):
    few = {"steps": 1500, "num_envs": 8, "env_workers": 0, "log_every": 500}
    run = train(algo, Match, collect="async", eval_episodes=20, **few, **settings)
    assert run.summary["eval_return"] == 1
    assert logged(run, "episode/return")[-1] > 0.85  # So the collector has the new weights too.


def test_ppo_learns_cartpole_on_envpool(train):
    settings = {"num_envs": 16, "horizon": 32, "epochs": 5, "lr": 2e-3, "log_every": 2000}
    run = train("ppo", "CartPole-v1", collect="async", steps=16_000, **settings)
    assert max(logged(run, "episode/return")) > 70  # Random play gets 22.
    assert all(0 <= lag <= 1 for lag in logged(run, "async/lag"))
    assert max(logged(run, "async/lag")) > 0


@pytest.mark.parametrize(("algo", "env"), [("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")])
@pytest.mark.parametrize("num_envs", [1, 5])
def test_off_policy_runs_hold_their_ratio_all_along(algo, env, num_envs, train):
    ratio = {"learning_starts": 40, "train_every": 30, "gradient_steps": 2, "log_every": 50}
    run = train(algo, env, collect="async", steps=400, num_envs=num_envs, hidden=[8], **ratio)
    steps = logged(run, "env_steps")
    assert logged(run, "gradient_steps") == [max(n - 40, 0) // 30 * 2 for n in steps]
    assert 400 <= steps[-1] == run.summary["env_steps"] < 400 + num_envs


def test_hindsight_replay_asks_a_worker_that_is_stepping(train):
    settings = {"steps": 200, "num_envs": 2, "learning_starts": 100, "her": "future"}
    run = train("dqn", Goals, collect="async", **settings)
    assert run.summary["gradient_steps"] == 25


def test_torch_actor_leaves_the_learner_its_threads(train):
    settings = {"steps": 16, "num_envs": 2, "horizon": 4, "env_workers": 0, "threads": 2}
    before = torch.get_num_threads()
    run = train("a2c", lambda: Match("image"), collect="async", **settings)
    assert (run.summary["torch_threads"], torch.get_num_threads()) == (2, before)


def test_callback_stops_a_run_that_evaluates_and_saves(train):
    class Stop(fastrl.Callback):
        def on_evaluation(self, run, evaluation):
            if run.env_steps >= 200:
                run.stop()

    settings = {"eval_every": 100, "checkpoint_every": 100, "callbacks": [Stop()]}
    run = train("a2c", "CartPole-v1", collect="async", **settings)
    assert (run.summary["status"], run.summary["env_steps"] // 100) == ("stopped", 2)


@pytest.mark.parametrize("collect", ["sync", "async"])
@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_time_breakdown_is_logged_and_adds_up(algo, collect, train):
    settings = {"learning_starts": 0, "train_every": 16} if algo == "dqn" else {}
    run = train(algo, "CartPole-v1", collect=collect, steps=400, log_every=200, **settings)
    seconds, total = run.summary["time_breakdown"], run.summary["train_seconds"]
    assert tuple(seconds) == ACTIVITIES
    assert all(seconds[name] > 0 for name in ACTIVITIES[:4])
    assert (seconds["waiting"] > 0) == (collect == "async")
    one_thread = ACTIVITIES if collect == "sync" else ("update", "waiting")
    assert sum(seconds[name] for name in one_thread) <= total
    ends = logged(run, "train_seconds")
    periods = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    shares = zip(logged(run, "time/update"), periods, strict=True)
    assert sum(share * period for share, period in shares) == pytest.approx(seconds["update"])
