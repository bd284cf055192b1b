"""A critic that is described apart from the actor, and advantages as a function of their own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from learners import Rig, continuous, random_obs, spec_of, vector, weights_of

from fastrl.algorithms.common.advantages import estimate_advantages
from fastrl.algorithms.common.learner import Setup
from fastrl.nets.inputs import as_tensors
from fastrl.optim import Target
from fastrl.training.normalizers import Normalizers

SPEC = spec_of(continuous(2), state=vector(3), secret=vector(5))


@pytest.fixture
def own_critic(monkeypatch):
    describe, own = Setup.describe_critic, {"keys": ("secret",), "normalize_obs": True}
    monkeypatch.setattr(
        Setup, "describe_critic", lambda *both: replace(describe(*both), hidden=(7,), **own)
    )


@pytest.mark.usefixtures("own_critic")
@pytest.mark.parametrize("algo", ["ppo", "a2c", "trpo", "td3", "sac"])
def test_a_critic_has_its_own_keys_normaliser_and_widths(algo):
    is_q = algo in ("td3", "sac")
    rig = Rig(algo, SPEC, **{"batch_size": 8} if is_q else {"horizon": 4})
    critics = rig.learner.critics if is_q else rig.learner.network.critic
    (layer,) = critics.trunks[0].layers
    assert layer.weight.shape == (7, 5 + 2 * is_q)
    assert rig.policy.inputs.normalizer is None

    obs = random_obs(SPEC, rig.rng, 200)
    Normalizers(rig.learner).observe(obs)
    np.testing.assert_allclose(critics.inputs.normalizer.mean, obs["secret"].mean(0), atol=1e-5)
    before = weights_of(layer)
    rig.update()
    assert not torch.equal(weights_of(layer), before)

    action = torch.zeros(200, 2) if is_q else None
    assert critics.first(critics.inputs(as_tensors({"secret": obs["secret"]})), action).shape == (
        200,
    )


def test_a_critic_may_give_several_numbers():
    policy = Rig("sac", SPEC).policy
    setup = Setup(spec=SPEC, encoder=None, rng=None, compile=None)
    critics = setup.make_critics(policy, 2, with_action=False, outputs=9)
    assert [each.shape for each in critics(critics.inputs(as_tensors(SPEC.zeros(4))))] == [
        (4, 9)
    ] * 2


def test_a_target_of_critics_sees_the_present_statistics():
    learner = Rig("sac", SPEC, normalize_obs=True).learner
    target = Target(learner.critics, learner.critic_optimizer)
    obs = random_obs(SPEC, np.random.default_rng(0), 50)
    Normalizers(learner).observe(obs)
    assert target.network.inputs(as_tensors(obs))["state"].mean().abs() < 1e-5


def test_advantages_bootstrap_a_time_limit_but_not_a_termination():
    steps = {
        "reward": np.float32([[1, 1], [0, 0]]),
        "terminated": np.array([[True, False], [False, False]]),
        "truncated": np.array([[False, True], [False, False]]),
        "valid": np.array([[True, True], [False, False]]),
    }
    values = np.float32([[2, 2], [10, 10], [99, 99]])
    advantage, target = estimate_advantages(steps, values[:-1], values[1:], gamma=0.5, lam=0.9)
    np.testing.assert_array_equal(advantage, [[1 - 2, 1 + 0.5 * 10 - 2], [0, 0]])
    np.testing.assert_array_equal(target[0], [1, 6])
    halved = np.full((2, 2), np.log(0.5), np.float32)
    corrected, _ = estimate_advantages(
        steps, values[:-1], values[1:], log_ratio=halved, gamma=0.5, lam=0.9
    )
    np.testing.assert_allclose(corrected, advantage / 2)
