import math

import numpy as np
import pytest
import torch
from learners import Rig, discrete, set_layer, spec_of, vector
from torch.testing import assert_close

from fastrl.algorithms.reps import dual, solve_dual, weights_kl

# Of weights 0.5 and 1.5, which rewards of 0 and 1 get at a temperature of 1 / log 3.
QUARTER_KL = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)


def random_problem(rows=200):
    """Episodes that never end, with a discount of 0.9 and a constant feature."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    change = torch.cat([drawn[:, 1:] * torch.tensor([1, 100, 0.01]), drawn[:, :1] * 0 - 0.1], 1)
    return drawn[:, 0] + drawn[:, 1].square(), change


def test_the_dual_by_hand():
    error = torch.tensor([0, 2 * math.log(2)])
    assert dual(error, torch.tensor(2.0), 0.1) == pytest.approx(2 * (0.1 + (1 - math.log(2)) / 2))
    assert dual(torch.tensor([1e30]), torch.tensor(1.0).double(), 0.1).isnan().logical_not()


def test_at_the_optimum_the_bound_is_met_and_the_flow_of_features_is_kept():
    reward, change = random_problem()
    temperature, coefficients = solve_dual(reward, change, max_kl=0.3, l2=0, steps=100)
    error = reward + change @ coefficients
    weight = (error / temperature).exp()
    assert (weight * weight.log()).mean() == pytest.approx(0.3, abs=5e-3)
    assert ((weight - 1) @ change / change.abs().sum(0)).abs().max() < 5e-3
    papers = temperature * (0.3 + weight.mean().log())
    assert dual(error, temperature, 0.3) + error.mean() == pytest.approx(papers.item(), abs=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_the_bound_holds_even_after_one_iteration(scale):
    reward, change = random_problem()
    temperature, coefficients = solve_dual(scale * reward, change, max_kl=0.3, l2=0, steps=1)
    assert 0.299 < weights_kl((scale * reward + change @ coefficients) / temperature) <= 0.3


def test_the_l2_term_is_part_of_what_is_minimised():
    reward, change = random_problem()
    temperature, coefficients = solve_dual(reward, change, max_kl=0.3, l2=0.5, steps=100)
    coefficients.requires_grad_()
    (slope,) = torch.autograd.grad(
        dual(reward + change @ coefficients, temperature, 0.3), coefficients
    )
    size = change.abs().mean(0)
    assert (slope / size).abs().max() > 0.1
    pull = -2 * torch.tensor([0.5, 0.5, 0.5, 0]) * coefficients.detach()
    assert_close(slope / size, pull / size, atol=0.005, rtol=0)


def test_with_an_l2_term_a_constant_added_to_all_rewards_still_changes_no_weight():
    reward, change = random_problem()

    def weights(reward):
        temperature, coefficients = solve_dual(reward, change, max_kl=0.3, l2=0.01, steps=100)
        return ((reward + change @ coefficients) / temperature).softmax(0) * len(reward)

    assert_close(weights(reward - 10), weights(reward), atol=0.02, rtol=0.02)


def bandit(rewards=(0, 1), bias=0, **settings):
    """Each of two actions once, in one-step episodes with no state, and then their reset rows."""
    shape = {"num_envs": 2, "horizon": 2, "hidden": (), "max_kl": QUARTER_KL}
    rig = Rig("reps", spec_of(discrete(2), vector(1)), **shape | {"optimizer": "sgd"} | settings)
    set_layer(rig.policy.head.output, 0, bias)
    obs, yes, zeros = rig.spec.zeros(2), np.ones(2, bool), np.zeros(2)
    same = {"obs": obs, "log_prob": zeros, "truncated": ~yes}
    rig.data.add(action=[[0], [1]], reward=rewards, terminated=yes, valid=yes, **same)
    rig.data.add(action=[[0], [0]], reward=[99, 99], terminated=~yes, valid=~yes, **same)
    rig.learner.update(obs, 0)
    return rig.learner


def test_a_bandit_by_hand():
    learner = bandit(lr=2, epochs=40)
    assert learner.weight.tolist() == pytest.approx([0.5, 1.5, 0, 0], abs=1e-3)
    assert learner.pop_metrics()["temperature"] == pytest.approx(1 / math.log(3), rel=1e-3)
    assert learner.policy.head.output.bias.softmax(0)[1].item() == pytest.approx(0.75, abs=1e-3)


@pytest.mark.parametrize("reward", [0, 1])
def test_equal_rewards_get_equal_weights(reward):
    assert bandit((reward, reward)).weight.tolist() == pytest.approx([1, 1, 0, 0])


def test_weight_decay_is_the_fit_s_l2_term():
    learner = bandit(bias=2, lr=1, epochs=1, weight_decay=0.1)
    assert learner.policy.head.output.bias.tolist() == pytest.approx([1.55, 2.05], abs=1e-3)


def test_only_a_termination_drops_the_next_state_s_value(monkeypatch):
    seen = []

    def spy(reward, change, **settings):
        seen.extend(change.tolist())
        return solve_dual(reward, change, **settings)

    monkeypatch.setattr("fastrl.algorithms.reps.solve_dual", spy)
    rig = Rig("reps", spec_of(discrete(2), vector(1)), num_envs=2, horizon=1, hidden=(), gamma=0.5)
    ends = {"terminated": [True, False], "truncated": [False, True], "valid": [True, True]}
    rig.data.add(obs={"obs": [[2], [2]]}, action=[[0], [1]], log_prob=[0, 0], reward=[0, 1], **ends)
    rig.learner.update({"obs": np.float32([[6], [6]])}, 0)
    assert seen == [[-2, -4, -1], [1, 14, -0.5]]
