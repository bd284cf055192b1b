"""The distributional losses and the learners that use them, on cases worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Rig, blank_transitions, continuous, discrete, fill, set_layer, spec_of, vector
from torch import tensor
from torch.testing import assert_close

from fastrl.algorithms.common import distributional
from fastrl.algorithms.common.temporal_difference import CategoricalTD
from fastrl.config import DQNConfig
from fastrl.cuda.placement import HOST
from fastrl.engine import Compiler

ATOMS = tensor([-2.0, 0, 2])
NEVER = -100.0  # As a logit.


@pytest.mark.parametrize(
    ("returns", "probabilities", "projected", "outside"),
    [
        ([0.5], [1.0], [0, 0.75, 0.25], 0),
        ([-2.0, 0, 2], [0.2, 0.3, 0.5], [0.2, 0.3, 0.5], 0),
        ([-1.0, -1, 1], [0.25, 0.25, 0.5], [0.25, 0.5, 0.25], 0),
        ([-9.0, 2.000001, 2.001], [0.1, 0.6, 0.3], [0.1, 0, 0.9], 0.4),
        ([-math.inf, math.inf], [0.5, 0.5], [0.5, 0, 0.5], 1),
    ],
)
def test_projection(returns, probabilities, projected, outside):
    target = tensor([returns]), tensor([probabilities]), ATOMS
    assert_close(distributional.project(*target), tensor([projected]))
    assert distributional.mass_outside(*target).item() == pytest.approx(outside)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 40), st.integers(1, 40), st.integers(0, 99))
def test_projection_agrees_with_the_papers_formula(atoms, count, seed):
    generator, atoms = torch.Generator().manual_seed(seed), torch.linspace(-3, 5, atoms)
    returns, logits = 4 * torch.randn(2, 3, count, generator=generator)
    distance = (returns.clamp(-3, 5).unsqueeze(2) - atoms).abs() / (atoms[1] - atoms[0])
    expected = ((1 - distance).clamp(min=0) * logits.softmax(1).unsqueeze(2)).sum(1)
    assert_close(distributional.project(returns, logits.softmax(1), atoms), expected)


def test_cross_entropy_and_entropy():
    target = tensor([[0.5, 0.5, 0]])
    found = distributional.cross_entropy(tensor([[0.5, 0.25, 0.25]]).log(), target)
    assert found.item() == pytest.approx(1.5 * math.log(2))
    assert distributional.entropy(target).item() == pytest.approx(math.log(2))


def test_the_lowest_distribution_is_taken_whole_row_by_row():
    spread, middle, low = [0.4, 0, 0.6], [0, 1.0, 0], [0.5, 0.5, 0]
    critics = [tensor([spread, low]), tensor([middle, middle]), tensor([spread, spread])]
    assert_close(distributional.lowest_by_mean(critics, ATOMS), tensor([middle, low]))


def test_truncation_drops_the_highest_and_counts_equal_ones_once():
    returns = tensor([[3.0, 1, 4, 2], [5, 5, 5, 0]])
    assert distributional.truncate(returns, 2).tolist() == [[0, 0.5, 0, 0.5], [0.5, 0, 0, 0.5]]


def test_quantile_huber_loss_and_its_gradient():
    """Levels 1/4 and 3/4. The first quantile's errors are 0.5 and 3, the second's -1.5 and 1."""
    quantiles = tensor([[0.0, 2]], requires_grad=True)
    loss = distributional.quantile_huber_loss(quantiles, tensor([[0.5, 3]]), tensor([[0.8, 0.2]]))
    first, second = 0.25 * (0.8 * 0.125 + 0.2 * 2.5), 0.25 * 0.8 * 1 + 0.75 * 0.2 * 0.5
    assert loss.item() == pytest.approx((first + second) / 2)
    pulls = 0.25 * (0.8 * 0.5 + 0.2), -0.25 * 0.8 + 0.75 * 0.2
    assert_close(torch.autograd.grad(loss, quantiles)[0], -tensor([pulls]) / 2)


def rainbow(next_mask=(1, 1), reward=1, compiler=None, **more):
    """The network prefers action 1, to which the target gives -2 or 0. To action 0 it gives 2."""
    more = {"atoms": 3, "min_return": -2, "max_return": 2, "batch_size": 1, "hidden": ()} | more
    rig = Rig("dqn", spec_of(discrete(2, masked=True)), compiler=compiler, **more)
    set_layer(rig.policy.head.output, 0, [0, 0, 0, 0, 0, 1])
    set_layer(rig.learner.target.network.head.output, 0, [NEVER, NEVER, 0, 0, 0, NEVER])
    fill(rig.data, reward=reward, discount=0.5, weight=0.25, next_obs={"action_mask": next_mask})
    return rig


@pytest.mark.parametrize(
    ("more", "target", "outside"),
    [
        ({}, [0.75, 0.25], 0),  # The returns 0 and 1.
        ({"target": "max"}, [1], 0),
        ({"next_mask": (1, 0)}, [1], 0),
        ({"reward": 2.5}, [0.125, 0.875], 0.5),  # The returns 1.5 and 2.5.
    ],
)
def test_dqns_loss_and_priority_are_the_kl_to_the_projected_target(more, target, outside):
    rig = rainbow(**more)
    rig.learner.update()
    kl, metrics = sum(p * math.log(3 * p) for p in target), rig.learner.pop_metrics()
    assert rig.data.td_error.item() == pytest.approx(kl)
    assert metrics["critic_loss"] == pytest.approx(0.25 * kl)
    assert metrics["outside_atoms"] == outside


@pytest.mark.parametrize("mode", ["off", "native"])
def test_a_reward_that_is_no_number_ends_the_run_and_indexes_nothing(mode):
    with pytest.raises(FloatingPointError, match="non-finite critic_loss"):
        rainbow(reward=math.nan, compiler=Compiler(mode)).learner.update()


def test_dueling_atoms_centre_on_the_legal_actions():
    spec = spec_of(discrete(3, masked=True))
    policy = Rig("dqn", spec, hidden=(), dueling=True, atoms=2).policy
    set_layer(policy.head.output, 0, [0, math.log(9), 0, 0, 50, 0])
    set_layer(policy.head.state_value, 0, [0, math.log(3)])
    obs = {"obs": torch.zeros(1, 3), "action_mask": tensor([[True, True, False]])}
    assert_close(policy(obs).values[0, :2], tensor([8.0, 0]))  # Odds of 9 and of 1 for +10.


def test_in_a_sequence_the_probabilities_come_from_the_step_that_is_bootstrapped_from():
    """With two-step returns: the first two rows reach the second's and the third's next state."""
    config = DQNConfig(atoms=5, min_return=0, max_return=4, n_step=2)
    is_real = tensor([[True, True, True, False]])
    batch = replace(blank_transitions(spec_of(discrete(2)), 4), is_real=is_real, is_learned=is_real)
    fill(batch, reward=[1, 1, 0, 9], discount=1)
    td, log_probs = CategoricalTD(config, batch, HOST), torch.zeros(4, 5, requires_grad=True)
    next_probabilities = torch.eye(5)[[4, 0, 2, 3]]
    td.categorical_loss([log_probs], td.atoms.expand(4, 5), next_probabilities).backward()
    assert_close(-3 * log_probs.grad[:3], torch.eye(5)[[1 + 1 + 0, 1 + 0 + 2, 0 + 2]])


def test_tqc_pools_the_critics_quantiles_before_it_drops_the_highest():
    more = {"quantiles": 2, "drop_quantiles": 1, "temperature": 1e-30, "learn_temperature": False}
    rig = Rig("sac", spec_of(continuous(1)), hidden=(), batch_size=1, lr=0, **more)
    critics, targets = rig.learner.critics.outputs, rig.learner.target.network.outputs
    for layer, bias in zip([*critics, *targets], [[0, 0], [2, 6], [2, 4], [8, 9]], strict=True):
        set_layer(layer, 0, bias)
    fill(rig.data, reward=1, discount=0.5)  # So the targets are 2 and 3.
    rig.learner.update()
    metrics = rig.learner.pop_metrics()
    first, second = (0.25 + 0.75) * (1.5 + 2.5) / 4, 0.25 * (0 + 0.5 + 3.5 + 2.5) / 4
    assert metrics["critic_loss"] == pytest.approx(first + second)
    assert rig.data.td_error.item() == pytest.approx((2.5 + 1.5) / 2)
    assert metrics["policy_loss"] == pytest.approx(-2)


def test_xqcs_target_is_the_lower_critics_distribution_shifted_by_the_entropy_term():
    more = {"atoms": 3, "min_return": -2, "max_return": 2, "normalize_reward": False}
    rig = Rig("xqc", spec_of(continuous(1), vector(1)), batch_size=2, temperature=0.5, **more)
    learner = rig.learner
    for layer in learner.critics.outputs:
        set_layer(layer, 0, 0)
    for layer, bias in zip(learner.target.network.outputs, ([0, 0, 9], [0, 0, NEVER]), strict=True):
        set_layer(layer, 0, bias)
    learner._next_action = lambda: (torch.zeros(2, 1), tensor([-4.0, -4]))
    fill(rig.data, reward=0.5, discount=0.5)  # -2 and 0 become 0.5 and 1.5.
    learner.update()
    assert rig.data.td_error.tolist() == pytest.approx([math.log(1.5)] * 2)


def test_xqcs_actor_climbs_the_lower_critics_mean():
    rig = Rig("xqc", spec_of(continuous(1), vector(1)), batch_size=2, atoms=3)
    critics, batch = rig.learner.critics, rig.data
    for layer, bias in zip(critics.outputs, ([NEVER, 0, 0], [0, 0, NEVER]), strict=True):
        set_layer(layer, 0, bias)
    assert rig.learner._q(critics.inputs(batch.obs), batch.action).tolist() == [-2.5, -2.5]


def test_xqcs_target_uses_the_batchs_statistics_and_not_its_running_ones():
    def errors(running_mean):
        rig = Rig("xqc", spec_of(continuous(1), vector(1)), batch_size=8)
        for trunk in rig.learner.target.network.trunks:
            trunk.input_norm.running_mean.fill_(running_mean)
        rig.update()
        return rig.data.td_error

    assert_close(errors(0), errors(50))


@pytest.mark.parametrize("draw", range(3))
def test_each_of_rainbows_three_passes_has_noise_of_its_own(draw):
    rig = Rig("dqn", spec_of(discrete(4)), atoms=5, noisy=True, batch_size=64, lr=0)
    rig.update()
    before = rig.data.td_error.clone()
    rig.learner._gradient_step()
    assert rig.data.td_error.equal(before)
    rig.learner.noise.array[draw] *= -9
    rig.learner._gradient_step()
    assert not rig.data.td_error.equal(before)


def test_xqc_normalises_both_halves_of_its_batch_together():
    rig = Rig("xqc", spec_of(continuous(1), vector(1)), batch_size=2, policy_delay=1)
    fill(rig.data, obs={"obs": [[1], [3]]}, next_obs={"obs": [[5], [7]]})
    rig.learner.update()
    assert rig.learner.critics.trunks[0].input_norm.running_mean[0].item() == pytest.approx(0.04)
    assert rig.policy.trunk.input_norm.running_mean.item() == pytest.approx(0.02)


def test_xqc_keeps_unit_weights_and_delays_its_actor():
    rig = Rig("xqc", spec_of(continuous(2)), batch_size=8, lr=0.1, lr_schedule="constant")
    has_moved = []
    for _ in range(7):
        before = rig.policy.head.output.weight.clone()
        rig.update()
        has_moved.append(not before.equal(rig.policy.head.output.weight))
    assert np.flatnonzero(has_moved).tolist() == [0, 3, 6]
    modules = *rig.policy.modules(), *rig.learner.critics.modules()
    norms = [each.weight.norm(dim=1) for each in modules if isinstance(each, torch.nn.Linear)]
    assert len(norms) == 9
    assert_close(torch.cat(norms), torch.ones(sum(map(len, norms))))
    assert rig.learner.knobs.get("target_entropy") == -1
