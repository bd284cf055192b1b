"""The last layer of a policy, and how its outputs become actions."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from fastrl.errors import UsageError, unknown_name
from fastrl.nets.architecture import Architecture
from fastrl.nets.blocks import ACTIVATIONS, dense
from fastrl.nets.distributions import (
    ActionReturns,
    ActionValues,
    Categorical,
    Deterministic,
    Distribution,
    EpsilonGreedy,
    Gaussian,
    Mixed,
    SquashedGaussian,
)
from fastrl.nets.inputs import Tensors
from fastrl.spec import MASK_KEY, EnvSpec, MixedActions

_LOG_STD_RANGE = -20.0, 2.0


class Head(nn.Module):
    """Made from the trunk's width, the spec and the architecture."""

    # What sampling needs. Mixed is uniform for the choices, and normal for the rest.
    noise: ClassVar[Literal["uniform", "normal", "mixed"] | None] = None
    output: nn.Linear

    def forward(self, features: Tensor, obs: Tensors) -> Distribution:
        raise NotImplementedError


def _sizes(spec: EnvSpec) -> tuple[int, ...]:
    assert spec.choices
    return spec.choices.sizes


class CategoricalHead(Head):
    noise = "uniform"

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        self.sizes = _sizes(spec)
        self.output = dense(width, sum(self.sizes))

    def forward(self, features: Tensor, obs: Tensors) -> Categorical:
        return Categorical(self.output(features), self.sizes, obs.get(MASK_KEY))


class GaussianHead(Head):
    """The standard deviation is learned, and the same in every state."""

    noise = "normal"

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        self.output = dense(width, spec.actions.width)
        self.log_std = nn.Parameter(torch.zeros(spec.actions.width))

    def forward(self, features: Tensor, obs: Tensors) -> Gaussian:
        return Gaussian(self.output(features), self.log_std)


class MixedHead(Head):
    """A `CategoricalHead` and a `GaussianHead` that share one layer."""

    noise = "mixed"

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        assert isinstance(spec.actions, MixedActions)
        self.sizes = _sizes(spec)
        self.output = dense(width, sum(self.sizes) + spec.actions.box.width)
        self.log_std = nn.Parameter(torch.zeros(spec.actions.box.width))

    def forward(self, features: Tensor, obs: Tensors) -> Mixed:
        logits, mean = self.output(features).split([sum(self.sizes), len(self.log_std)], dim=1)
        choices = Categorical(logits, self.sizes, obs.get(MASK_KEY))
        return Mixed(choices, Gaussian(mean, self.log_std))


class SquashedGaussianHead(Head):
    noise = "normal"

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        self.output = dense(width, 2 * spec.actions.width)

    def forward(self, features: Tensor, obs: Tensors) -> SquashedGaussian:
        mean, log_std = self.output(features).chunk(2, dim=1)
        return SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))


class DeterministicHead(Head):
    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        self.output = dense(width, spec.actions.width)

    def forward(self, features: Tensor, obs: Tensors) -> Deterministic:
        return Deterministic(self.output(features).tanh())


class CandidateScorer(nn.Module):
    """One network scores each candidate beside the state, whatever its place in the list."""

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture, key: str) -> None:
        super().__init__()
        if key not in spec.fields:
            raise unknown_name("candidates key", key, spec.fields)
        field, (count,) = spec.fields[key], _sizes(spec)
        if field.kind != "vector" or len(field.shape) != 2 or field.shape[0] != count:
            raise UsageError(
                f"candidates {key!r} must be a Box with a row of features for each of the "
                f"{count} actions, not a {field.kind} of shape {field.shape}"
            )
        self.key = key
        self.has_history = spec.history > 1
        self.width = architecture.hidden[-1] if architecture.hidden else width
        self.from_state = dense(width, self.width)
        self.from_candidate = dense(field.shape[1], self.width)
        self.joint = dense(self.width, self.width)
        self.activate = ACTIVATIONS[architecture.activation]()

    def forward(self, features: Tensor, obs: Tensors) -> Tensor:
        """[B, width] -> [B, A, self.width]."""
        candidates = obs[self.key][:, -1] if self.has_history else obs[self.key]
        pairs = self.from_state(features).unsqueeze(1) + self.from_candidate(candidates.float())
        return self.activate(self.joint(self.activate(pairs)))


class QHead(Head):
    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__()
        self.sizes = _sizes(spec)
        key = architecture.candidates
        self.scorer = None if key is None else CandidateScorer(width, spec, architecture, key)
        self.per_action = each = architecture.atoms or 1
        reads, actions = (self.scorer.width, 1) if self.scorer else (width, sum(self.sizes))
        self.output = dense(reads, actions * each)
        self.state_value = dense(width, each) if architecture.dueling else None

    def forward(self, features: Tensor, obs: Tensors) -> ActionValues:
        return ActionValues(self._scores(features, obs).squeeze(2), obs.get(MASK_KEY))

    def _scores(self, features: Tensor, obs: Tensors) -> Tensor:
        """[B, A, per_action]."""
        scores = self.output(self.scorer(features, obs) if self.scorer else features)
        scores = scores.view(scores.shape[0], -1, self.per_action)
        if self.state_value is None:
            return scores
        value = self.state_value(features).unsqueeze(1)
        return value + scores - _mean_of_legal(scores, obs.get(MASK_KEY))


class EpsilonGreedyHead(QHead):
    """Epsilon travels with the weights, so whatever runs a stochastic policy can run this one."""

    noise = "uniform"
    epsilon: Tensor

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__(width, spec, architecture)
        self.register_buffer("epsilon", torch.zeros(()))

    def forward(self, features: Tensor, obs: Tensors) -> EpsilonGreedy:
        values = self._scores(features, obs).squeeze(2)
        return EpsilonGreedy(values, obs.get(MASK_KEY), self.epsilon)


class AtomsHead(QHead):
    atoms: Tensor

    def __init__(self, width: int, spec: EnvSpec, architecture: Architecture) -> None:
        super().__init__(width, spec, architecture)
        low, high = architecture.min_return or 0, architecture.max_return or 0
        self.register_buffer("atoms", torch.linspace(low, high, self.per_action), persistent=False)

    def forward(self, features: Tensor, obs: Tensors) -> ActionReturns:
        return ActionReturns(self._scores(features, obs), self.atoms, obs.get(MASK_KEY))


def _mean_of_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    """[B, A, K], [B, A] -> [B, 1, K]."""
    if mask is None:
        return values.mean(1, keepdim=True)
    mask = mask.unsqueeze(2)
    legal = mask.sum(1, keepdim=True).clamp(min=1)
    return torch.where(mask, values, 0.0).sum(1, keepdim=True) / legal


# Checkpoints store these names.
HEADS: dict[str, type[Head]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "mixed": MixedHead,
    "squashed_gaussian": SquashedGaussianHead,
    "deterministic": DeterministicHead,
    "q": QHead,
    "epsilon_greedy": EpsilonGreedyHead,
    "atoms": AtomsHead,
}
