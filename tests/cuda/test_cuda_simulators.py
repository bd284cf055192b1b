"""A tensor simulator on the learner's device, against the same run by way of the host."""

# ruff: noqa: E402
from functools import partial

import pytest
import torch

# The other tests here need none of a whole run's dependencies.
for needed in "fastrl.api.training", "tensorboard":
    pytest.importorskip(needed)

from batched_envs import IsaacLab, ManiSkill, RslRl
from learners import weights_of
from placed_learners import leave_out_inductor
from stored_runs import rows_of

import fastrl
from fastrl.collect.on_device import DeviceRolloutCollector
from fastrl.envs.batched.tensors import TensorEnvs


class Watching(fastrl.Callback):
    def on_episode(self, run, episode):
        """Needs each episode's info, and so keeps the run on the host's path."""


@pytest.fixture
def on_device(train, device, monkeypatch):
    leave_out_inductor(monkeypatch, device)
    monkeypatch.setattr("fastrl.training.resources.find_torch_gpu", lambda _: device)

    def on_device(algo, env, options=(), **settings):
        options = {"device": str(device.place), **dict(options)}
        settings = {"steps": 96, "horizon": 4, "num_envs": 8, "log_every": 32} | settings
        return train(algo, env, device="cuda", env_option=options, log_info=["from"], **settings)

    return on_device


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("ppo", IsaacLab, {"continuous": True}),
        ("ppo", IsaacLab, {"keeps_final": False}),
        ("a2c", ManiSkill, {}),
        ("trpo", RslRl, {"continuous": True}),
        ("reps", IsaacLab, {}),
    ],
)
def test_it_learns_and_logs_what_the_host_would(on_device, algo, env, options, monkeypatch, caplog):
    settings = {"normalize_obs": True, "optimizer": "sgd", "lr": 0.01, "eval_every": 64}
    settings |= {} if algo == "reps" else {"normalize_reward": True, "normalize_value": True}
    slow = on_device(algo, env, options, callbacks=[Watching()], **settings)
    assert "goes through the host, because of on_episode" in caplog.text
    caplog.clear()
    monkeypatch.setattr("fastrl.training.site.RolloutCollector", None)
    fast = on_device(algo, env, options, **settings)
    assert ("compute_final_obs" in caplog.text) == ("keeps_final" in options)
    torch.testing.assert_close(weights_of(fast.policy), weights_of(slow.policy), atol=1e-3, rtol=0)
    for name in "env_steps", "episode/return", "episode/success_rate", "info/from":
        found, expected = ([float(row[name]) for row in rows_of(run)] for run in (fast, slow))
        assert found == pytest.approx(expected)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_state_of_memory_stays_on_the_device_too(on_device, memory, monkeypatch):
    settings = {"memory": memory, "memory_size": 8, "optimizer": "sgd", "lr": 0.05}
    slow = on_device("ppo", IsaacLab, callbacks=[Watching()], **settings)
    monkeypatch.setattr("fastrl.training.site.RolloutCollector", None)
    fast = on_device("ppo", IsaacLab, **settings)
    torch.testing.assert_close(weights_of(fast.policy), weights_of(slow.policy), atol=1e-4, rtol=0)


def test_no_step_reads_from_the_device(on_device, monkeypatch):
    events = []

    def noted(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(name) or method(*a, **k))

    reads = "cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"
    for owner, names in (
        (torch.Tensor, reads),
        (TensorEnvs, ["step"]),
        (DeviceRolloutCollector, ["collect"]),
    ):
        for name in names:
            noted(owner, name)
    run = on_device("ppo", IsaacLab, steps=32)
    first = events.index("step")
    assert events[first : first + 4] == ["step"] * 4
    assert fastrl.resume(run, env=IsaacLab, steps=64).steps == 64


def test_a_non_finite_observation_ends_the_run_before_its_update(on_device):
    class Exploding(IsaacLab):
        def step(self, actions):
            obs, *rest = super().step(actions)
            return {"policy": obs["policy"] / 0}, *rest

    with pytest.raises(fastrl.TrainingError, match="non-finite observation in 'policy'"):
        on_device("ppo", partial(Exploding, continuous=True))
