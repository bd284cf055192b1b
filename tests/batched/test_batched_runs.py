"""Whole runs on batched envs: their size, one instance, resuming, recording and the examples."""

import runpy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from batched_envs import PAY, IsaacLab, Walker, only_once, vector
from gymnasium.vector import AutoresetMode
from inline_ray import run_workers_inline
from stored_runs import StopAt, assert_same_learner, rows_of, untimed_rows

import fastrl
from fastrl import UsageError
from fastrl.algorithms.a2c import A2C
from fastrl.api.training import make_job
from fastrl.config import A2CConfig
from fastrl.config.registry import ALGORITHMS, Algorithm
from fastrl.experiments.autotune import autotune

EXAMPLES = Path(__file__).parents[2] / "examples"
WALKERS = vector(AutoresetMode.SAME_STEP, Walker)
SETTINGS = {
    "ppo": {"horizon": 8, "epochs": 1, "normalize_reward": True},
    "dqn": {"learning_starts": 20, "train_every": 16, "n_step": 3, "normalize_reward": True},
}


def test_a_run_takes_the_size_of_an_env_that_is_made_already(train, tmp_path, monkeypatch):
    line = partial(train, "a2c", WALKERS(3), out=tmp_path / "run", resume=True)
    assert line(steps=30).config.num_envs == 3
    assert line(steps=60).steps == 60
    assert train("a2c", lambda: WALKERS(5), steps=1, collect="async").config.num_envs == 5
    with pytest.raises(UsageError, match="is a batch of 3 envs, and the run needs 4"):
        train("a2c", WALKERS(3), num_envs=4)
    run_workers_inline(monkeypatch)
    assert train("a2c", lambda: WALKERS(3), steps=1, workers=2).config.num_envs == 6


@pytest.mark.parametrize("algo", SETTINGS)
@pytest.mark.parametrize("make", [WALKERS, IsaacLab], ids=["arrays", "tensors"])
def test_an_env_that_exists_once_is_evaluated_and_resumed_exactly(train, algo, make, caplog):
    settings = SETTINGS[algo] | {"num_envs": 4, "steps": 384, "eval_every": 96, "log_every": 32}
    settings |= {"eval_episodes": 6, "record_from": 0}
    whole = train(algo, first := only_once(make), **settings)
    assert first.closes == [True]
    assert sum(bool(row["eval/return"]) for row in rows_of(whole)) == 4
    for stop in 96, 130:
        cut = train(algo, only_once(make), callbacks=[StopAt(stop)], **settings)
        resumed = fastrl.resume(cut, env=only_once(make))
        assert_same_learner(whole, resumed)
        assert untimed_rows(whole) == untimed_rows(resumed)
    assert "fresh episodes" not in caplog.text
    assert ("for want of a second one" in caplog.text) == (make is WALKERS)
    assert fastrl.evaluate(whole, env=only_once(make)).mean_return == whole.summary["eval_return"]
    recorded = [fastrl.load_dataset(run.path) for run in (whole, resumed)]
    assert (len(recorded[0]), recorded[0].checksum()) == (384, recorded[1].checksum())


def test_a_resume_that_diverges_goes_on_with_the_one_instance(train, caplog):
    run = train("a2c", WALKERS, steps=80, num_envs=4)
    other = only_once(partial(WALKERS, level=1.0))
    assert fastrl.resume(run, env=other, steps=160).steps == 160
    assert "is not deterministic" in caplog.text


def test_a_second_instance_leaves_training_as_it_is(train):
    runs = [train("a2c", WALKERS, steps=200, eval_every=every) for every in (0, 40)]
    assert_same_learner(*runs)


def test_evaluations_of_a_shared_env_wait_for_whole_episodes(train, caplog):
    env = gymnasium.make_vec("CartPole-v1", 4, max_episode_steps=25)
    run = train("a2c", env, steps=1000, eval_every=None)
    assert sum(bool(row["eval/return"]) for row in rows_of(run)) == 2  # Every 4 * 25 * 4 steps.
    assert "Raise --eval-every" not in caplog.text
    train("a2c", env, steps=100, eval_every=20)
    assert caplog.text.count("Raise --eval-every") == 1
    with pytest.raises(UsageError, match="an async run cannot pause"):
        train("a2c", env, collect="async", eval_every=20)


def test_callbacks_and_datasets_get_whole_transitions(train, kind, tmp_path):
    class Check(fastrl.Callback):
        rows = 0

        def on_transitions(self, run, batch):
            obs, after = (
                x["policy"] if isinstance(x, dict) else x for x in (batch.obs, batch.next_obs)
            )
            np.testing.assert_array_equal(obs.argmax(1), batch.info["from"])
            assert (after.argmax(1) == 2).all()
            self.rows += len(obs)

    run = train("a2c", kind, steps=60, num_envs=3, callbacks=[check := Check()])
    assert check.rows == run.steps
    dataset = fastrl.record_dataset(run, tmp_path / "data", env=kind, episodes=8)
    (states,) = (frames.argmax(1) for frames in dataset.obs.values())
    assert states[1::2].tolist() == [2] * 8
    assert dataset.reward == pytest.approx(np.take(PAY, states[::2]))


def test_an_endless_episode_is_cut_in_evaluation(train, monkeypatch, caplog):
    for module in "training.evaluator", "envs.batched.simulator":
        monkeypatch.setattr(f"fastrl.{module}.FALLBACK_EPISODE_LIMIT", 9)
    endless = vector(AutoresetMode.SAME_STEP, lambda: gymnasium.make("Pendulum-v1").unwrapped)
    run = train("a2c", endless, steps=1, num_envs=2, eval_episodes=3)
    assert fastrl.evaluate(run, env=endless).lengths == [9, 9, 9]
    assert "has no known time limit" in caplog.text


def test_a_vector_id_is_trained_evaluated_and_filmed(train, tmp_path):
    run = train("ppo", "vec:CartPole-v1", steps=1, num_envs=512, preset="auto", max_episode_steps=6)
    assert run.summary["preset"] == "many_envs"
    assert fastrl.evaluate(run, episodes=25).lengths == [6] * 25
    assert fastrl.record_video(run, tmp_path / "a.gif", episodes=2).lengths == [6, 6]


def test_a_learner_of_the_users_must_know_of_final_obs(train, monkeypatch):
    # It works as A2C does, but is no subclass, which would be known to read them.
    own = type("Own", (), {"saved": (), "__new__": lambda _, *arguments: A2C(*arguments)})
    monkeypatch.setitem(ALGORITHMS, "own", Algorithm("own", A2CConfig, own))
    assert train("own", "vec:CartPole-v1", steps=1).steps
    with pytest.raises(UsageError, match="reads_final_obs = True"):
        train("own", WALKERS, steps=1)
    own.reads_final_obs = True
    assert train("own", WALKERS, steps=1).steps


@pytest.mark.parametrize(
    ("name", "steps", "least"), [("c_env", 400_000, 180), ("batched_env", 700_000, -9)]
)
def test_the_examples_learn(name, steps, least, tmp_path):
    main = runpy.run_path(EXAMPLES / f"{name}.py")["main"]
    run = main(steps=steps, num_envs=512, out=tmp_path / "run", threads=1, eval_every=0)
    assert run.summary["eval_return"] > least


def test_an_ids_own_preset_does_not_stand_in_the_way_of_many_envs():
    job = make_job("dqn", "vec:CartPole-v1", None, None, None, None, {"num_envs": 65_536})
    assert job.run_spec.preset == "many_envs"


def test_what_a_simulator_draws_while_it_is_made_follows_from_the_seed(train):
    class Randomized(IsaacLab):
        def __init__(self):
            super().__init__()
            self.pay = torch.rand(3)

    run = train("a2c", Randomized, steps=1)
    assert fastrl.evaluate(run, env=Randomized).mean_return == run.summary["eval_return"]


def test_a_failure_to_close_does_not_hide_the_cause(train):
    failing = type("Failing", (IsaacLab,), {"step": lambda *_: 1 / 0, "close": lambda _: [][0]})
    with pytest.raises(fastrl.TrainingError, match="ZeroDivisionError"):
        train("a2c", failing)


def test_autotune_leaves_async_out_for_an_env_that_evaluation_shares():
    job = make_job("a2c", only_once(IsaacLab), None, None, None, None, {"compile": "off"})
    trials = []
    autotune(job, seconds=0.01, fixed=["threads"], report=trials.append)
    assert [trial.settings["collect"] for trial in trials] == ["sync"]
