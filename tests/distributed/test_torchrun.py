"""PPO on two ranks of a real torchrun, which trains, resumes, and resumes a finished run."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchrun_ranks
from learners import Rig, learn_from, weights_of
from numpy.testing import assert_allclose
from ray_nodes import end_family
from torchrun_ranks import SETTINGS

import fastrl
from fastrl.errors import UsageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ranks"), torchrun_ranks.__file__
    for rank in "01":
        (folder / rank).mkdir()
    with subprocess.Popen([sys.executable, script, script, folder]) as torchrun:
        try:
            assert torchrun.wait(300) == 0
        finally:
            end_family(torchrun)
    return folder


@pytest.fixture
def ranks(folder):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in "01"]


def test_ranks_keep_identical_weights_and_get_the_same_run(ranks):
    (ours, unbroken, our_ends), (theirs, _, their_ends) = ranks
    assert len(ours) > unbroken > 2
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one["weights"], other["weights"])
        assert not np.array_equal(one["given"][1]["obs"]["obs"], other["given"][1]["obs"]["obs"])
    assert our_ends == their_ends
    valid = sum(update["given"][1]["valid"].sum() for update in ours + theirs)
    assert our_ends[1][0] == valid


def test_ranks_that_choose_different_devices_share_the_cpu_or_say_so(folder):
    for rank in "01":
        steps, refusal = pickle.loads((folder / f"{rank}.devices").read_bytes())
        assert steps >= 20
        assert "rank 1 has device cuda, but rank 0 learns on the CPU" in refusal


def test_a_curriculum_reaches_every_rank_and_outlives_a_mistake(folder):
    levels, errors = zip(*pickle.loads((folder / "0.levels").read_bytes()), strict=True)
    assert levels == ([1] * 4, [2] * 4)
    assert "unknown method of the env 'nothing'" in errors[0]


def test_only_rank_0_writes(folder):
    assert (folder / "0" / "run" / "summary.json").is_file()
    assert not any((folder / "1").iterdir())


def test_ranks_match_one_process_on_the_same_total_batch(folder, ranks):
    (ours, unbroken, _), (theirs, _, _) = ranks
    rig = Rig("ppo", fastrl.load_policy(folder / "0" / "run").spec, **SETTINGS)
    rig.learner.network.load_state_dict(ours[0]["given"][0])
    whole, epochs = rig.data, []
    whole.minibatches = lambda size, rng: epochs.pop(0)
    for pair in list(zip(ours, theirs, strict=True))[:unbroken]:
        _, parts, last_obs, progress = zip(*(update["given"] for update in pair), strict=True)
        whole["obs"]["obs"][:] = np.concatenate([part["obs"]["obs"] for part in parts], 1)
        for name in "action", "log_prob", "reward", "terminated", "truncated", "valid":
            whole[name][:] = np.concatenate([part[name] for part in parts], 1)
        for left, right in zip(pair[0]["epochs"], pair[1]["epochs"], strict=True):
            epochs.append(np.hstack([left // 2 * 4 + left % 2, right // 2 * 4 + right % 2 + 2]))
        joined = {"obs": np.concatenate([each["obs"] for each in last_obs])}
        rig.learner.meter.pop_means()
        learn_from(whole, rig.learner, joined, progress[0])
        assert_allclose(weights_of(rig.learner.network), pair[1]["weights"], rtol=1e-4, atol=1e-5)
        assert rig.learner.meter.total("kl") == pytest.approx(pair[1]["kl"], rel=1e-3)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("a2c", {}, "only ppo"),
        ("ppo", {"workers": 2}, "leave out --workers"),
        ("ppo", {"num_envs": 3}, "equally among 2"),
    ],
)
def test_what_cannot_be_parallel_is_refused(train, monkeypatch, algo, settings, message):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=message):
        train(algo, "CartPole-v1", **settings)
