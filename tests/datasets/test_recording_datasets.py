"""What is recorded is what happened, once, in a form that Minari opens."""

import math
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from probe_envs import Drift, Match, Shop
from stored_runs import CrashAt, StopAt

import fastrl
from fastrl.cli import main
from fastrl.datasets.loading import read_dataset
from fastrl.nets.inputs import as_tensors

A2C = {"steps": 120, "num_envs": 2, "horizon": 4, "hidden": (8,), "log_every": 8}
DQN = {"steps": 120, "num_envs": 2, "learning_starts": 60, "hidden": (8,), "log_every": 8}


class Transitions(fastrl.Callback):
    """Each env's steps, as rows of numbers."""

    def __init__(self):
        self.of_env = defaultdict(list)

    def on_transitions(self, run, batch):
        parts = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated
        for env, row in zip(batch.env_ids, flat(*parts), strict=True):
            self.of_env[env].append(row)


def flat(*parts):
    return np.hstack([part.reshape(len(part), -1) for part in parts]).tolist()


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("a2c", "CartPole-v1", A2C),
        ("dqn", "CartPole-v1", DQN | {"collect": "async", "num_envs": 4}),
        ("td3", "Pendulum-v1", DQN | {"max_episode_steps": 9, "history": 3, "batch_size": 4}),
    ],
)
def test_a_run_records_each_of_its_transitions(train, algo, env, settings):
    watched = Transitions()
    run = train(algo, env, record_from=0, callbacks=[watched], **settings)
    dataset = read_dataset(str(run.path), run.policy.spec)
    steps = np.arange(len(dataset))
    obs, following = (dataset.observed(steps, after=after)["obs"] for after in (False, True))
    recorded = flat(obs, dataset.action, dataset.reward, following, dataset.terminated)
    taken = [row for rows in watched.of_env.values() for row in rows]
    assert len(taken) >= 120
    if "collect" in settings:  # The collector may be ahead of what callbacks have seen.
        assert all(recorded.count(row) == 1 for row in taken)
    else:
        assert sorted(recorded) == sorted(taken)


def test_a_run_in_a_relative_folder_records(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train("a2c", Drift, record_from=0, out="runs/source", **A2C)
    assert len(fastrl.load_dataset("runs/source")) == run.env_steps


def test_recording_fills_the_working_directory_without_replacing_it(train, tmp_path, monkeypatch):
    run = train("dqn", "CartPole-v1", steps=4)
    (tmp_path / "empty" / ".killed.unfinished").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "empty")
    assert main(["record", str(run.path), "--dataset", ".", "--episodes", "2"]) == 0
    assert len(fastrl.load_dataset(".").lengths) == 2


def test_resuming_clears_what_a_kill_left_of_a_dataset(train):
    stopped = train("a2c", "CartPole-v1", record_from=0, callbacks=[StopAt(50)], **A2C)
    (stopped.path / "dataset" / "data").rename(stopped.path / "dataset" / ".killed.unfinished")
    run = fastrl.resume(stopped)
    assert [each.name for each in (run.path / "dataset").iterdir()] == ["data"]
    assert len(fastrl.load_dataset(run)) == run.env_steps


def test_the_log_that_an_earlier_version_stored_goes_on(tmp_path):
    """Never regenerate it."""
    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "run")
    run = fastrl.resume(folder, steps=16)
    dataset = fastrl.load_dataset(run)
    assert len(dataset) == run.env_steps
    second = dataset.episode == 1
    assert dataset.observed(second.nonzero()[0], after=True)["obs"].tolist() == [0, 4, 8, 12]
    assert dataset.action[second].tolist() == [3, 1, 2, 2]
    assert dataset.terminated[second].tolist() == [False, False, False, True]
    assert_allclose(dataset.log_prob[second], [-1.38126, -1.38527, -1.38812, -1.38548], atol=1e-5)


def test_recording_starts_at_the_chosen_episode(train, caplog):
    whole, late = (fastrl.load_dataset(train("a2c", Drift, record_from=n, **A2C)) for n in (0, 5))
    assert_array_equal(late.returns, whole.returns[5:])
    train("a2c", Drift, record_from=1000, **A2C)
    assert "Nothing is recorded" in caplog.text


@pytest.mark.parametrize(("algo", "settings"), [("a2c", A2C), ("dqn", DQN)])
def test_after_crashes_the_dataset_is_that_of_an_unbroken_run(train, tmp_path, algo, settings):
    start = partial(train, algo, "CartPole-v1", record_from=1, checkpoint_every=35, **settings)
    again = partial(start, out=tmp_path / "broken", resume=True)
    for steps in 20, 60, 100:
        with pytest.raises(ZeroDivisionError):
            again(callbacks=[CrashAt(steps)])
    assert fastrl.load_dataset(again()).checksum() == fastrl.load_dataset(start()).checksum()


def test_fresh_episodes_cut_the_open_ones_short_and_lose_no_step(train):
    stopped = train("a2c", "CartPole-v1", record_from=0, callbacks=[StopAt(50)], **A2C)
    before = fastrl.load_dataset(stopped)
    run = fastrl.resume(stopped, fresh_episodes=True)
    after = fastrl.load_dataset(run)
    assert (len(before), len(after)) == (stopped.env_steps, run.env_steps)
    assert_array_equal(after.lengths[: len(before.lengths)], before.lengths)


def test_a_lost_log_stops_a_resume_before_it_can_shorten_the_dataset(train):
    stopped = train("a2c", "CartPole-v1", record_from=0, callbacks=[StopAt(50)], **A2C)
    (stopped.path / "checkpoints" / "recording.bin").unlink()
    with pytest.raises(fastrl.UsageError, match=r"recording\.bin"):
        fastrl.resume(stopped)
    assert len(fastrl.load_dataset(stopped)) == stopped.env_steps


@pytest.mark.parametrize(
    "env",
    [Shop, partial(Match, "image", "multi"), partial(Match, "dict", "binary"), "Taxi-v3"],
)
def test_minari_lists_and_opens_a_recording_and_nothing_is_lost(train, tmp_path, monkeypatch, env):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    run = train("a2c", env, **A2C | {"steps": 8, "max_episode_steps": 5})
    folder = tmp_path / "root" / "toy" / "play-v1"
    recorded = fastrl.record_dataset(run, folder, episodes=3, env=env, sample=True)
    assert list(minari.list_local_datasets()) == ["toy/play-v1"]
    theirs = minari.load_dataset("toy/play-v1")
    assert (theirs.spec.total_episodes, theirs.total_steps) == (3, len(recorded))
    for episode in theirs:
        assert theirs.action_space.contains(episode.actions[0])
        assert episode.terminations[-1] != episode.truncations[-1]
    loaded = read_dataset(str(folder), run.policy.spec)
    assert loaded.checksum() == recorded.checksum()
    assert_array_equal(loaded.log_prob, recorded.log_prob)
    assert fastrl.load_dataset(folder).spec == run.policy.spec


@pytest.mark.parametrize("during", [None, "sync", "async"])
def test_log_probabilities_are_densities_in_the_envs_units(train, tmp_path, during):
    env = partial(Match, action="box")  # From 2 to 10.
    recording = {"record_from": 0, "collect": during, "env_workers": 0} if during else {}
    run = train("a2c", env, initial_log_std=-3, lr=0, **A2C | recording | {"steps": 8})
    if during:
        dataset = fastrl.load_dataset(run)
    else:
        dataset = fastrl.record_dataset(run, tmp_path / "d", episodes=5, env=env, sample=True)
    with torch.no_grad():
        own = run.policy(as_tensors(dataset.observed(np.arange(len(dataset)))))
    density = torch.distributions.Normal(
        6 + 4 * own.mean, (own.log_std.detach() + math.log(4)).exp()
    )
    expected = density.log_prob(torch.tensor(dataset.action))[:, 0]
    assert_allclose(dataset.log_prob, expected, atol=1e-4)


def test_recording_refuses_what_it_cannot_do_and_leaves_nothing(train, tmp_path):
    run = train("dqn", "CartPole-v1", steps=4)
    with pytest.raises(fastrl.UsageError, match="never overwrites"):
        fastrl.record_dataset(run, run.path)
    with pytest.raises(fastrl.UsageError, match="sample needs a policy that draws"):
        fastrl.record_dataset(run, tmp_path / "d", sample=True)
    assert list(tmp_path.iterdir()) == [run.path]
