"""`norm="batch"` is one function in learning and in acting."""

import pytest
import torch
from learners import Rig, discrete, spec_of
from torch import nn

from fastrl.nets.batch_norm import BatchNorm, settle_batch_statistics


@pytest.mark.parametrize("settles", [False, True])
def test_training_mode_gives_the_values_that_acting_gave(settles):
    torch.manual_seed(0)
    norm = BatchNorm(3)
    norm.settles = settles
    for _ in range(3):
        batch = 5 * torch.randn(16, 3) + 2
        acted = nn.BatchNorm1d.forward(norm.eval(), batch)
        torch.testing.assert_close(norm(batch), acted)
        torch.testing.assert_close(norm.train()(batch), acted)


def test_its_gradient_is_torchs_where_the_batch_has_the_running_statistics():
    torch.manual_seed(0)
    batch, weights = (5 * torch.randn(16, 3) + 2).requires_grad_(), torch.randn(16, 3)
    ours, theirs = BatchNorm(3), nn.BatchNorm1d(3)
    ours(batch)
    slopes = (torch.autograd.grad((norm(batch) * weights).sum(), batch) for norm in (ours, theirs))
    torch.testing.assert_close(*slopes)


def test_statistics_are_those_of_all_rows_only_if_they_settle():
    torch.manual_seed(0)
    rows = torch.randn(300, 8, 1) + torch.linspace(0, 10, 300)[:, None, None]
    recent, settled = BatchNorm(1), BatchNorm(1)
    settle_batch_statistics(settled)
    for batch in rows:
        recent(batch), settled(batch)
    assert settled.running_mean.item() == pytest.approx(rows.mean().item(), rel=1e-4)
    assert settled.running_var.item() == pytest.approx(rows.var(correction=0).item(), rel=1e-4)
    assert recent.running_mean.item() > 6.5


@pytest.mark.parametrize(("algo", "settles"), [("ppo", True), ("reps", True), ("dqn", False)])
def test_they_settle_on_policy(algo, settles):
    policy = Rig(algo, spec_of(discrete(2)), norm="batch").policy
    assert {each.settles for each in policy.modules() if isinstance(each, BatchNorm)} == {settles}


def test_ppo_learns_with_it(train):
    settings = {"preset": "auto", "steps": 60_000, "compile": "native", "eval_episodes": 5}
    assert train("ppo", "CartPole-v1", norm="batch", **settings).summary["eval_return"] > 300
