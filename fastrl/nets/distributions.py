"""Distributions over actions. Noise is passed in, so that sampling is a pure function."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_QUADRATURE_POINTS = 241
_FORBIDDEN = -1e30  # Finite, so that 0 * log 0 is 0 and an empty mask gives no NaN.


class Distribution(Protocol):
    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Actions [B, width] and their log-probabilities [B]. Without noise, deterministic ones."""


def forbid(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, _FORBIDDEN)


def select(scores: Tensor, index: Tensor) -> Tensor:
    """[B, A], [B, 1] -> [B]. Unlike `gather`, its backward pass fuses with its neighbours."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    return torch.where(index == columns, scores, 0.0).sum(1)


class Categorical:
    """Independent choices, with `sizes[k]` logits for choice k. Its noise is uniform."""

    def __init__(self, logits: Tensor, sizes: Sequence[int], mask: Tensor | None = None) -> None:
        parts = forbid(logits, mask).split(list(sizes), dim=1)
        self.log_probs = [part.log_softmax(1) for part in parts]

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        if noise is None:
            choices = [part.argmax(1) for part in self.log_probs]
        else:
            pairs = zip(self.log_probs, noise.split(1, dim=1), strict=True)
            choices = [_draw(part.exp(), uniform) for part, uniform in pairs]
        action = torch.stack(choices, dim=1)
        return action, self.log_prob(action)

    def log_prob(self, action: Tensor) -> Tensor:
        indices = action.split(1, dim=1)
        return total([select(*pair) for pair in zip(self.log_probs, indices, strict=True)])

    def entropy(self) -> Tensor:
        return total([-(part.exp() * part).sum(1) for part in self.log_probs])

    def statistics(self) -> Tensor:
        """[B, K]: all that `kl_from` needs to know of a distribution."""
        return torch.cat(self.log_probs, dim=1)

    def kl_from(self, old: Tensor) -> Tensor:
        """KL(old, self), from the old one's `statistics`. [B, K] -> [B]."""
        return (old.exp() * (old - self.statistics())).sum(1)


def _draw(probability: Tensor, uniform: Tensor) -> Tensor:
    cumulative = probability.cumsum(1)
    # Dividing makes the last allowed action end at exactly 1, above any noise.
    return (cumulative / cumulative[:, -1:] <= uniform).sum(1)


def total(terms: list[Tensor]) -> Tensor:
    """The sum, with no stacked copy in between."""
    return sum(terms[1:], terms[0])


class Gaussian:
    """A diagonal normal distribution. Its noise is standard normal."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std.expand_as(mean)

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        noise = torch.zeros_like(self.mean) if noise is None else noise
        return self.mean + self.log_std.exp() * noise, self._log_density(noise)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_density((action - self.mean) * (-self.log_std).exp())

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TWO_PI)).sum(1)

    def statistics(self) -> Tensor:
        return torch.cat([self.mean, self.log_std], dim=1)

    def kl_from(self, old: Tensor) -> Tensor:
        mean, log_std = old.chunk(2, dim=1)
        shift, log_ratio = (mean - self.mean) * (-self.log_std).exp(), log_std - self.log_std
        return (0.5 * (shift.square() + (2 * log_ratio).exp() - 1) - log_ratio).sum(1)

    def _log_density(self, standardised: Tensor) -> Tensor:
        return (-0.5 * standardised.square() - self.log_std - _HALF_LOG_TWO_PI).sum(1)


class Mixed:
    """Independent choices and real numbers, in that order in actions, noise and statistics."""

    def __init__(self, choices: Categorical, numbers: Gaussian) -> None:
        self.choices, self.numbers = choices, numbers

    def split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self.choices.log_probs)
        return action[:, :count], action[:, count:]

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        uniform, normal = (None, None) if noise is None else self.split(noise)
        indices, log_chance = self.choices.sample(uniform)
        values, log_density = self.numbers.sample(normal)
        return torch.cat([indices.float(), values], dim=1), log_chance + log_density

    def log_prob(self, action: Tensor) -> Tensor:
        indices, values = self.split(action)
        return self.choices.log_prob(indices.long()) + self.numbers.log_prob(values)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def statistics(self) -> Tensor:
        return torch.cat([self.choices.statistics(), self.numbers.statistics()], dim=1)

    def kl_from(self, old: Tensor) -> Tensor:
        logits = sum(part.shape[1] for part in self.choices.log_probs)
        return self.choices.kl_from(old[:, :logits]) + self.numbers.kl_from(old[:, logits:])


# Those that give any action a log-probability, as the on-policy learners need.
Density: TypeAlias = Categorical | Gaussian | Mixed


class SquashedGaussian:
    """tanh of a Gaussian. It only scores its own samples: inverting tanh fails at saturation."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._gaussian = Gaussian(mean, log_std)

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        unsquashed, log_density = self._gaussian.sample(noise)
        # log(1 - tanh(u)^2), in a form that does not round to log 0.
        size = unsquashed.abs()
        log_slope = 2 * (math.log(2) - size - (-2 * size).exp().log1p())
        return unsquashed.tanh(), log_density - log_slope.sum(1)

    def mean_and_std(self) -> tuple[Tensor, Tensor]:
        """Of the squashed actions, which have no closed form, by the trapezoidal rule."""
        noise = torch.linspace(-6, 6, _QUADRATURE_POINTS, dtype=torch.float64)
        weights = (-0.5 * noise.square()).softmax(0)
        centre, std = (
            self._gaussian.mean.double().cpu(),
            self._gaussian.log_std.exp().double().cpu(),
        )
        mean, square = torch.zeros_like(centre), torch.zeros_like(centre)
        for draw, weight in zip(noise, weights, strict=True):
            action = (centre + std * draw).tanh()
            mean, square = mean + weight * action, square + weight * action.square()
        return mean, (square - mean.square()).clamp(min=0).sqrt()


class Deterministic:
    def __init__(self, action: Tensor) -> None:
        self.action = action

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.action, torch.zeros(self.action.shape[0], device=self.action.device)


class ActionValues:
    """Q-values [B, A], of which the best legal one is taken."""

    def __init__(self, values: Tensor, mask: Tensor | None) -> None:
        self.values = values
        self._mask = mask

    def best(self) -> Tensor:
        """[B, 1]. Where nothing is legal it is action 0, whose value is still finite."""
        return forbid(self.values, self._mask).argmax(1, keepdim=True)

    def of(self, action: Tensor) -> Tensor:
        return select(self.values, action)

    def probabilities(self) -> Tensor:
        columns = torch.arange(self.values.shape[1], device=self.values.device)
        return (self.best() == columns).float()

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        return Deterministic(self.best()).sample(noise)


class EpsilonGreedy(ActionValues):
    """With the chance `epsilon`, any legal action is taken. Its noise is uniform."""

    def __init__(self, values: Tensor, mask: Tensor | None, epsilon: Tensor) -> None:
        super().__init__(values, mask)
        self._epsilon = epsilon

    def probabilities(self) -> Tensor:
        uniform = forbid(torch.zeros_like(self.values), self._mask).softmax(1)
        return torch.lerp(super().probabilities(), uniform, self._epsilon)

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        probability = self.probabilities()
        action = self.best() if noise is None else _draw(probability, noise).unsqueeze(1)
        return action, select(probability, action).log()


class ActionReturns(ActionValues):
    """For each action, logits [B, A, K] over the returns `atoms` [K]. Its value is their mean."""

    def __init__(self, logits: Tensor, atoms: Tensor, mask: Tensor | None) -> None:
        super().__init__((logits.softmax(2) * atoms).sum(2), mask)
        self._logits, self.atoms = logits, atoms

    def log_probs_of(self, action: Tensor) -> Tensor:
        """[B, 1] -> [B, K]."""
        index = action.unsqueeze(2).expand(-1, 1, len(self.atoms))
        return self._logits.gather(1, index).squeeze(1).log_softmax(1)


def probabilities_of(distribution: Distribution) -> Tensor | None:
    """Of each value of each choice, side by side. None if it has no choices."""
    if isinstance(distribution, Mixed):
        distribution = distribution.choices
    if isinstance(distribution, Categorical):
        return distribution.statistics().exp()
    return distribution.probabilities() if isinstance(distribution, ActionValues) else None


def moments_of(distribution: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and standard deviation of each real number. None if it has no such."""
    if isinstance(distribution, Mixed):
        distribution = distribution.numbers
    if isinstance(distribution, Gaussian):
        return distribution.mean, distribution.log_std.exp()
    if isinstance(distribution, Deterministic):
        return distribution.action, torch.zeros_like(distribution.action)
    return distribution.mean_and_std() if isinstance(distribution, SquashedGaussian) else None
