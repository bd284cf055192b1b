"""The cells and their backward pass, against torch's own cells in a plain loop under autograd."""

import pytest
import torch
from memory_envs import plain_loop
from torch.testing import assert_close

from fastrl.algorithms.common.temporal_difference import n_step_targets
from fastrl.engine import Compiler
from fastrl.nets.memory import Memory
from fastrl.nets.recall import Recall

KINDS = "gru", "lstm"


@pytest.mark.parametrize("mode", ["off", "native"])
@pytest.mark.parametrize(("count", "length", "size"), [(1, 1, 1), (3, 7, 5), (8, 32, 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_those_of_a_plain_loop(kind, count, length, size, mode):
    torch.manual_seed(0)
    memory = Memory(kind, 4, size, index=1)
    torch.nn.init.normal_(memory.from_input.bias)
    features = torch.zeros(count, length, 4, requires_grad=True)
    state, weight = torch.zeros(count, 2, memory.state_size), torch.zeros(count, length, size)
    is_first, leaves = torch.zeros(count, length, dtype=bool), [features, *memory.parameters()]
    found = [torch.zeros_like(each) for each in (weight, *leaves)]

    def results(outputs):
        return outputs.detach(), *torch.autograd.grad((outputs * weight).sum(), leaves)

    def step():
        outputs = memory(features.flatten(0, 1), Recall(state, is_first)).view_as(weight)
        for target, result in zip(found, results(outputs), strict=True):
            target.copy_(result)

    update = Compiler(mode)(step)
    for _ in range(3):  # The later calls replay a plan, on other data than it was recorded with.
        for each in features, state, weight:
            each.detach().normal_()
        is_first.copy_(torch.rand(count, length) < 0.15)
        update()
        expected = results(plain_loop(memory, features, is_first, state[:, 1]))
        assert_close(found, list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_single_steps_reach_the_state_that_a_sequence_does(kind):
    memory, features = Memory(kind, 4, 6, index=0), torch.randn(3, 5, 4)
    state = first = torch.randn(3, 1, memory.state_size)
    for t in range(5):
        last = memory(features[:, t], recall := Recall(state))
        state = recall.state_after()
    whole = Recall(first, torch.zeros(3, 5, dtype=bool), skipped=4)
    assert_close(memory(features.flatten(0, 1), whole), last)
    assert_close(whole.state_after(), state)


@pytest.mark.parametrize("n_step", [1, 2, 4, 6])
def test_targets_sum_rewards_up_to_the_end_of_each_sequence(n_step):
    torch.manual_seed(0)
    lengths = torch.tensor([1, 3, 6, 6])
    is_real = torch.arange(6) < lengths[:, None]
    reward, next_value = torch.randn(2, 4, 6)
    discount = 0.5 * is_real
    discount[[1, 3], [2, 5]] = 0  # These terminate.
    found = n_step_targets(reward * is_real, discount, next_value, is_real, n_step)
    for row, t in is_real.nonzero().tolist():
        last = min(t + n_step, lengths[row]) - 1
        expected = next_value[row, last]
        for k in range(last, t - 1, -1):
            expected = reward[row, k] + discount[row, k] * expected
        assert_close(found[row, t], expected)
