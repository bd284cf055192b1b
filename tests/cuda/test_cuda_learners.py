"""Learners on a device against the same ones on the host.

The emulator's tensors share no memory with the host's arrays, so a missing transfer shows.
"""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from learners import random_obs
from placed_learners import CASES, PlacedRig, leave_out_inductor
from torch import nn

from fastrl.collect.actor import Actor
from fastrl.collect.weights import PolicyCopy
from fastrl.cuda.placement import HOST, OnDevice
from fastrl.errors import UsageError
from fastrl.nets.normalizer import Normalizer, TensorNormalizer


@pytest.fixture
def place(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device.place.type == "cpu":
        leave_out_inductor(monkeypatch, device)
    return OnDevice(device)


def assert_learn_alike(there, here, *, updates, tolerance=1e-4):
    before = {name: tensor.clone() for name, tensor in here.state().items()}
    torch.testing.assert_close(there.state(), before, rtol=0, atol=0)
    for _ in range(3):
        there.advance(updates)
        here.advance(updates)
    there.learner.policy.place.check()
    moved, expected = (
        torch.cat([(state[name] - before[name]).flatten().float() for name in before])
        for state in (there.state(), here.state())
    )
    assert (moved - expected).norm() < 10 * tolerance * expected.norm()
    metrics = pytest.approx(here.learner.pop_metrics(), rel=10 * tolerance, abs=tolerance)
    assert there.learner.pop_metrics() == metrics


@pytest.mark.parametrize("mode", ["off", "jit"])
@pytest.mark.parametrize("case", CASES)
def test_learns_as_on_the_host(place, case, mode):
    assert_learn_alike(PlacedRig(case, place, mode), PlacedRig(case, HOST), updates=2)


def test_adam_starts_from_an_untouched_state_after_the_warm_up(place):
    there, here = (
        PlacedRig("sac", *where, optimizer="adam", lr=1e-3) for where in [(place, "jit"), (HOST,)]
    )
    assert_learn_alike(there, here, updates=2, tolerance=1e-3)


@pytest.mark.parametrize(("case", "updates"), [("dqn-sarsa", 3), ("sac", 1)])
def test_learns_from_a_buffer_on_the_host(place, case, updates):
    there = PlacedRig(case, place, "jit", prefetches=True)
    assert_learn_alike(there, PlacedRig(case, HOST), updates=updates)


def test_each_prefetched_batch_gets_its_own_priorities(place, monkeypatch):
    sampler, written = PlacedRig("dqn", place, prefetches=True).sampler, []
    step = PlacedRig("dqn", HOST).step()
    sampler.writer.add(**step | {"reward": np.arange(4.0), "valid": None}, next_obs=step["obs"])
    monkeypatch.setattr(sampler.buffer, "update_priorities", lambda *pair: written.append(pair))
    batch, marks = sampler.transitions, iter(range(0, 30, 10))
    sampler.feed(lambda: batch.td_error.copy_(batch.reward + next(marks)), 3, 0)
    assert [set(errors - ids) for ids, errors in written] == [{0}, {10}, {20}]


@pytest.mark.parametrize("case", ["ppo", "sac"])
def test_bf16_is_used_and_stays_close(place, case):
    there, exact = (PlacedRig(case, place, "jit", precision=p) for p in ("bf16", "fp32"))
    assert_learn_alike(there, exact, updates=1, tolerance=0.02)
    assert any(not torch.equal(v, exact.state()[name]) for name, v in there.state().items())


@pytest.mark.parametrize("case", ["a2c-vtrace", "ddpg"])
def test_a_non_finite_update_is_reported_by_the_next_check(place, case):
    rig = PlacedRig(case, place)
    rig.advance(reward_scale=1e30)
    with pytest.raises(FloatingPointError, match="the update gave a non-finite"):
        place.check()


def test_a_policy_acts_alike_on_the_device_and_as_a_host_copy(place):
    rig = PlacedRig("a2c-cnn", place)
    policy, copy = rig.learner.policy, PolicyCopy(rig.learner.policy)
    rig.advance()
    copy.refresh()
    obs, noise = rig.obs(), policy.draw_noise(np.random.default_rng(0), 4)
    assert copy.policy.place.is_host
    torch.testing.assert_close(policy.step(obs, noise), copy.policy.step(obs, noise))


def test_statistics_of_tensors_are_those_of_arrays(place):
    there, here, rng = TensorNormalizer(2), Normalizer(2), np.random.default_rng(0)
    place.adopt(there)
    for count in 0, 1, 5, 8:
        values, valid = rng.normal(100, 3, (8, 2)).astype(np.float32), np.arange(8) < count
        values[~valid] = np.nan
        there.update(place.tensor(values), place.tensor(valid))
        here.update(values, valid)
        torch.testing.assert_close(there.state_dict(), here.state_dict(), check_device=False)


def test_an_encoder_keeps_its_batch_statistics_through_the_warm_up(place):
    def encoder(spec):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    there, here = (PlacedRig("td3", *where, encoder=encoder) for where in [(place, "jit"), (HOST,)])
    assert_learn_alike(there, here, updates=2)


def test_aot_is_refused(place):
    with pytest.raises(UsageError, match="aot is for the CPU"):
        PlacedRig("dqn", place, "aot")


def test_auto_goes_on_without_a_graph_that_cannot_be_recorded(place, monkeypatch, caplog):
    def fail(*arguments, **keywords):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(place.gpu, "capture", fail)
    assert_learn_alike(PlacedRig("sac", place, "auto"), PlacedRig("sac", HOST), updates=2)
    assert caplog.text.count("without a CUDA graph") == 1
    with pytest.raises(UsageError, match="not permitted"):
        PlacedRig("ppo", place, "jit")


def test_auto_does_not_wait_for_a_long_update_to_be_fused(place, monkeypatch, caplog):
    monkeypatch.setattr("fastrl.engine.compiler._MOST_CALLS_TO_FUSE", 100)
    monkeypatch.setattr("fastrl.engine.compiler.just_in_time", Mock(side_effect=TimeoutError))
    assert_learn_alike(PlacedRig("sac", place, "auto"), PlacedRig("sac", HOST), updates=2)
    assert "--compile jit does that" in caplog.text
    with pytest.raises(TimeoutError):
        PlacedRig("sac", place, "jit")


def test_a_recurrent_encoder_stays_in_its_optimizers_vector(place):
    class Recurrent(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.gru = nn.GRU(1, 4, batch_first=True)

        def forward(self, obs):
            self.gru.flatten_parameters()
            return self.gru(obs[:, :, None])[1][0]

    there, here = (PlacedRig("td3", where, encoder=Recurrent) for where in (place, HOST))
    assert_learn_alike(there, here, updates=2)


@pytest.mark.parametrize("case", ["a2c-cnn", "ppo-masks", "sac", "rainbow"])
def test_acting_as_a_graph_follows_the_weights_for_any_number_of_rows(place, case):
    rig, rng = PlacedRig(case, place), np.random.default_rng(0)
    policy, actor = rig.learner.policy, Actor(rig.learner.policy)
    actor.prepare(rig.spec, 4)
    eager_rows, key = [], next(iter(rig.spec.fields))
    policy.register_forward_hook(lambda _, given, __: eager_rows.append(len(given[0][key])))
    for rows in 4, 1, 5, 3:
        rig.advance()
        obs, noise = random_obs(rig.spec, rng, rows), policy.draw_noise(rng, rows)
        expected = policy.step(obs, noise)
        eager_rows.clear()
        torch.testing.assert_close(actor.forward(obs, noise), list(expected))
        assert eager_rows == [5] * (rows == 5)


def test_an_encoder_that_cannot_be_recorded_acts_eagerly_and_says_so(place, caplog):
    class Branching(nn.Linear):
        def forward(self, obs):
            return super().forward(obs if obs.sum() > 0 else -obs)

    rig = PlacedRig("td3", place, encoder=lambda spec: Branching(3, 4))
    policy, obs = rig.learner.policy, rig.obs()
    policy.allow_recording("auto")
    actor = Actor(policy)
    actor.prepare(rig.spec, 4)
    assert "Acting runs without a CUDA graph" in caplog.text
    torch.testing.assert_close(actor.forward(obs, None), list(policy.step(obs, None)))
