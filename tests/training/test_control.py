"""Ending a run early, watching it, and choosing its episodes."""

import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from learners import weights_of
from probe_envs import Drift
from stored_runs import StopAt, rows_of
from toy_envs import Scripted

import fastrl
from fastrl import UsageError
from fastrl.envs import make_envs


def test_a_run_stops_at_its_target_and_only_a_higher_one_moves_it(train):
    settings = {"steps": 400, "eval_every": 100, "eval_episodes": 3}  # Every episode pays 6.
    run = train("a2c", Scripted, target_return=6, **settings)
    assert (run.summary["status"], run.summary["stopped_by"]) == ("stopped", "target_return")
    assert 100 <= run.steps < 140
    assert fastrl.resume(run, env=Scripted).steps == run.steps
    assert fastrl.resume(run, env=Scripted, target_return=6.1).summary["status"] == "finished"
    with pytest.raises(UsageError, match="eval_every 0"):
        train("a2c", Scripted, target_return=6)


def test_a_time_limit_stops_each_process_and_the_next_goes_on(train):
    start = time.perf_counter()
    run = train("a2c", "CartPole-v1", steps=10**12, time_limit=0.3)
    assert time.perf_counter() - start >= 0.3
    assert (run.summary["status"], run.stopped_by) == ("stopped", "time_limit")
    longer = fastrl.resume(run, steps=run.steps + 100, time_limit="none")
    assert longer.summary["status"] == "finished"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"steps": 1}, ("finished", None)), ({"target_return": 6}, ("stopped", "target_return"))],
)
def test_a_time_limit_is_not_blamed_for_a_run_that_has_ended(train, settings, expected):
    class Late(fastrl.Callback):
        def on_update(self, run):
            run.stop("time_limit")

    run = train("a2c", Scripted, eval_every=1, callbacks=[Late()], **settings)
    assert (run.summary["status"], run.summary["stopped_by"]) == expected


class Everything(fastrl.Callback):
    def __init__(self):
        self.batches, self.episodes, self.updates, self.threads = [], [], [], set()

    def on_transitions(self, run, batch):
        self.batches.append(batch)
        self.threads.add(threading.current_thread())

    def on_episode(self, run, episode):
        self.episodes.append(episode)
        run.log("mine", episode.length)

    def on_update(self, run):
        self.updates.append(run.gradient_steps)

    def of_env(self, number, name):
        rows = [getattr(batch, name)[batch.env_ids == number] for batch in self.batches]
        return np.concatenate(rows)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"collect": "async"}),
        ("gym:Pendulum-v1", {}),
    ],
)
def test_callbacks_see_every_transition_episode_and_update(train, env, settings):
    seen = Everything()
    short = {"steps": 90, "num_envs": 2, "max_episode_steps": 7, "log_every": 30}
    run = train("a2c", env, callbacks=[seen], **short | settings)
    assert seen.threads == {threading.current_thread()}
    assert seen.updates == list(range(1, run.gradient_steps + 1))
    count = sum(len(batch.reward) for batch in seen.batches)
    assert count == run.env_steps or (settings and count > run.env_steps)

    obs, next_obs, action, reward, truncated = (
        seen.of_env(1, name) for name in ("obs", "next_obs", "action", "reward", "truncated")
    )
    assert (truncated == (np.arange(len(obs)) % 7 == 6)).all()
    assert ((obs[1:] == next_obs[:-1]).all(1) == ~truncated[:-1]).all()
    cost = np.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2
    np.testing.assert_allclose(reward, -cost, atol=1e-4)
    first = next(episode for episode in seen.episodes if episode.env == 1)
    assert (first.score, first.length) == (pytest.approx(reward[:7].sum()), 7)
    assert {(row["mine"], row["episode/length"]) for row in rows_of(run)} == {("7.0", "7.0")}


@pytest.mark.parametrize("workers", [0, 1])
def test_info_arrives_whole(train, workers):
    def info(time):  # It goes to the worker by value, which spares that this file's imports.
        return {"word": "a" * time, "in": {"time": time}} if time > 1 else {}

    seen, wordy = Everything(), partial(Scripted, info=info)
    train("a2c", wordy, steps=1, num_envs=2, env_workers=workers, callbacks=[seen])
    infos = [{key: list(values) for key, values in batch.info.items()} for batch in seen.batches]
    assert infos[:2] == [{}, {"word": ["aa", "aa"], "in.time": [2, 2]}]


def test_envpool_gives_its_info(train):
    seen = Everything()
    train("a2c", "HalfCheetah-v5", steps=1, callbacks=[seen])
    batch = seen.batches[0]
    parts = batch.info["reward_run"] + batch.info["reward_ctrl"]
    np.testing.assert_allclose(parts, batch.reward, atol=1e-5)


def test_watching_changes_nothing_and_replayed_steps_are_not_shown_again(train):
    first, second = Everything(), Everything()
    stopped = train("a2c", Drift, steps=200, log_every=1, callbacks=[first, StopAt(100)])
    run = fastrl.resume(stopped, env=Drift, callbacks=[second])
    assert sum(len(batch.reward) for batch in first.batches + second.batches) == run.env_steps
    assert len(first.episodes + second.episodes) == run.env_steps // 48 * 8
    assert weights_of(run.policy).equal(weights_of(train("a2c", Drift, steps=200).policy))


def test_a_callback_that_is_not_overridden_is_never_called(train, monkeypatch):
    for method in "on_transitions", "on_episode", "on_update":
        monkeypatch.setattr(fastrl.Callback, method, lambda *_: pytest.fail("it was called"))
    assert train("a2c", Drift, steps=100, callbacks=[fastrl.Callback()]).steps >= 100


@pytest.mark.parametrize(("name", "value"), [("x", "high"), ("x", np.ones(2)), ("env_steps", 1)])
def test_what_cannot_be_logged_is_refused(train, name, value):
    class Logs(fastrl.Callback):
        def on_update(self, run):
            run.log(name, value)

    with pytest.raises(UsageError, match="log"):
        train("a2c", Drift, steps=1, callbacks=[Logs()])


class Lottery(gymnasium.Env):
    """The seed decides the one reward of an episode."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.random(), True, False, {}


@pytest.mark.parametrize(("below", "most"), [(None, 0.45), (0.1, 0.1)])
def test_only_seeds_with_low_returns_come_again(below, most):
    with make_envs(Lottery, num_envs=1, seed=0, retry_seeds=0.5, retry_below=below) as envs:
        envs.reset()
        for _ in range(2000):
            envs.step(np.zeros((1, 1), int))
        scores = [episode.score for episode in envs.pop_episodes()]
    values, counts = np.unique(scores[400:], return_counts=True)
    assert values[counts > 1].max() < most
    assert 1 - len(set(scores)) / len(scores) == pytest.approx(0.5, abs=0.06)


def test_evaluation_retries_nothing_and_envpool_cannot(train):
    retrying = partial(train, "a2c", steps=1, retry_seeds=1, retry_below=2)
    assert len(set(fastrl.evaluate(retrying(Lottery), env=Lottery, episodes=40).returns)) == 40
    with pytest.raises(UsageError, match="gym:CartPole-v1"):
        retrying("CartPole-v1")
