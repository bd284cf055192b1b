import pytest
import torch
from torch import distributions as reference
from torch.testing import assert_close

from fastrl.nets.distributions import Categorical, Gaussian, SquashedGaussian


def test_masked_probabilities_and_entropy():
    mask = torch.tensor([[True, False, True]])
    distribution = Categorical(torch.tensor([[1.0, 2, 3]]), [3], mask)
    assert distribution.log_probs[0].exp()[0].tolist() == pytest.approx(
        [0.1192, 0, 0.8808], abs=1e-4
    )
    assert distribution.entropy().item() == pytest.approx(0.3653, abs=1e-4)


def test_an_empty_mask_gives_no_nan():
    logits = torch.tensor([[1.0, 2]], requires_grad=True)
    distribution = Categorical(logits, [2], torch.zeros(1, 2, dtype=torch.bool))
    total = distribution.entropy() + distribution.log_prob(torch.tensor([[0]]))
    assert total.isfinite().all()
    assert torch.autograd.grad(total, logits)[0].isfinite().all()


def test_extreme_noise_never_draws_a_masked_action():
    mask = torch.tensor([False, True, True, False]).expand(2, 4)
    noise = torch.tensor([[0.0], [1 - 2**-24]])
    assert Categorical(torch.ones(2, 4), [4], mask).sample(noise)[0].tolist() == [[1], [2]]


def test_several_choices_agree_with_torch():
    torch.manual_seed(0)
    logits = torch.randn(1, 5).expand(20_000, 5)
    distribution = Categorical(logits, [2, 3])
    action, log_prob = distribution.sample(torch.rand(20_000, 2))
    first, second = (reference.Categorical(logits=part) for part in logits.split([2, 3], 1))
    assert_close(log_prob, first.log_prob(action[:, 0]) + second.log_prob(action[:, 1]))
    assert_close(distribution.entropy(), first.entropy() + second.entropy())
    assert_close(action[:, 1].bincount() / 20_000, second.probs[0], atol=0.015, rtol=0)


def test_gaussians_agree_with_torch():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 50, 2, dtype=torch.float64) / 2
    normal = reference.Independent(reference.Normal(mean, log_std.exp()), 1)
    action, log_prob = Gaussian(mean, log_std).sample(noise)
    assert_close(log_prob, normal.log_prob(action))
    assert_close(Gaussian(mean, log_std).log_prob(action), log_prob)
    assert_close(Gaussian(mean, log_std).entropy(), normal.entropy())

    action, log_prob = SquashedGaussian(mean, log_std).sample(noise)
    squashed = reference.TransformedDistribution(normal, reference.TanhTransform())
    assert_close(log_prob, squashed.log_prob(action))


@pytest.mark.parametrize("sign", [1, -1])
def test_tanh_log_probability_at_saturation(sign):
    distribution = SquashedGaussian(torch.tensor([[sign * 10.0]]), torch.tensor([[0.1]]).log())
    assert distribution.sample(torch.zeros(1, 1))[1].item() == pytest.approx(19.9974, abs=1e-4)
