"""What the off-policy learners share: their batch, and regressing on a bootstrapped target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.algorithms.common import distributional
from fastrl.algorithms.common.learner import require_same_shape
from fastrl.algorithms.common.samples import masked_mean
from fastrl.config.off_policy import CriticLoss, OffPolicyConfig
from fastrl.cuda.placement import HOST, Placement
from fastrl.nets.distributions import total
from fastrl.nets.inputs import Tensors
from fastrl.optim import Knobs, Meter


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """A replay batch of tensors, [B, ...] each, refilled in place before every gradient step.

    For recurrent networks the rows are sequences of single steps, and the observations are
    `Recalled` dicts, which also carry the recurrent state.

    Attributes:
        obs, next_obs: Dicts of raw observations.
        action: [B, width]. Discrete actions are indices, and bounded ones are scaled to -1..1.
        reward: The discounted n-step sum.
        discount: gamma^n, or 0 after a termination.
        weight: The importance weight, which corrects the bias of prioritized replay.
        td_error: The learner writes each absolute TD error here, to become the row's priority.
            Categorical critics write their KL loss instead.
    """

    obs: Tensors
    action: Tensor
    reward: Tensor
    next_obs: Tensors
    discount: Tensor
    weight: Tensor
    next_action: Tensor | None = None
    td_error: Tensor
    # Only for sequences, bool [sequences, steps]: the rows that are no padding, and of these the
    # ones that are past the burn-in.
    is_real: Tensor | None = None
    is_learned: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the rows, without any padding and burn-in steps of sequences.

        Args:
            values: [B].

        Returns:
            A scalar.
        """
        if self.is_learned is None:
            return values.mean()
        return masked_mean(values, self.is_learned.flatten())


def n_step_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, is_real: Tensor, n_step: int
) -> Tensor:
    """From single steps in sequences, with fewer towards each one's end. [B, L, ...] each."""
    target = reward + discount * next_value
    for _ in range(n_step - 1):
        later = torch.where(is_real[:, 1:], target[:, 1:], next_value[:, :-1])
        target = reward + discount * torch.cat([later, next_value[:, -1:]], dim=1)
    return target


def td_loss(error: Tensor, weight: Tensor, kind: CriticLoss) -> Tensor:
    """The weighted loss of a TD error.

    Args:
        error, weight: The TD errors and their importance weights, [B] each.
        kind: "squared" or "huber".

    Returns:
        [B].

    Raises:
        ValueError: If the [B] tensors differ in shape.
    """
    require_same_shape(error=error, weight=weight)
    if kind == "squared":
        return weight * error.square()
    return weight * torch.where(error.abs() < 1, 0.5 * error.square(), error.abs() - 0.5)


class TemporalDifference:
    def __init__(
        self, config: OffPolicyConfig, batch: Transitions, place: Placement = HOST
    ) -> None:
        self._batch = batch
        self._kind, self._n_step = config.critic_loss, config.n_step
        self._knobs = Knobs(
            place,
            low=-torch.inf if config.min_return is None else config.min_return,
            high=torch.inf if config.max_return is None else config.max_return,
        )

    def loss(self, estimates: list[Tensor], next_value: Tensor) -> Tensor:
        """The sum of the estimates' mean losses. Also leaves their errors in the batch."""
        batch = self._batch
        require_same_shape(reward=batch.reward, next_value=next_value, estimate=estimates[0])
        target = self._clipped(self._returns(next_value.unsqueeze(1)).squeeze(1))
        errors = [estimate - target for estimate in estimates]
        self._leave_errors([error.abs() for error in errors])
        return batch.mean(total([td_loss(error, batch.weight, self._kind) for error in errors]))

    def quantile_loss(
        self, estimates: list[Tensor], next_returns: Tensor, next_probabilities: Tensor
    ) -> Tensor:
        """As `loss`, for quantiles [B, Q]. The errors are those of their means."""
        returns = self._clipped(self._returns(next_returns))
        target = returns, self._probabilities(next_probabilities)
        mean = distributional.expectation(*target)
        self._leave_errors([(estimate.mean(1) - mean).abs() for estimate in estimates])
        losses = [distributional.quantile_huber_loss(estimate, *target) for estimate in estimates]
        return self._batch.mean(self._batch.weight * total(losses))

    def _clipped(self, returns: Tensor) -> Tensor:
        return returns.clamp(self._knobs.low, self._knobs.high)

    def _leave_errors(self, errors: list[Tensor]) -> None:
        self._batch.td_error.copy_(total([error.detach() for error in errors]) / len(errors))

    def _returns(self, next_returns: Tensor) -> Tensor:
        """[B, M] -> [B, M]."""
        return self._backed_up(self._batch.reward, self._batch.discount, next_returns.detach())

    def _probabilities(self, of_next: Tensor) -> Tensor:
        """Those that belong to `_returns`, which in a sequence come from a later row."""
        if self._batch.is_real is None:
            return of_next.detach()
        nothing = torch.zeros_like(self._batch.reward)
        return self._backed_up(nothing, nothing + 1, of_next.detach())

    def _backed_up(self, reward: Tensor, discount: Tensor, next_values: Tensor) -> Tensor:
        if (is_real := self._batch.is_real) is None:
            return reward.unsqueeze(1) + discount.unsqueeze(1) * next_values
        reward, discount, next_values, is_real = (
            each.reshape(*is_real.shape, -1) for each in (reward, discount, next_values, is_real)
        )
        return n_step_targets(reward, discount, next_values, is_real, self._n_step).flatten(0, 1)


class CategoricalTD(TemporalDifference):
    """For critics that give probabilities to `atoms`. It measures what falls outside those."""

    saved = ("meter",)

    def __init__(self, config: OffPolicyConfig, batch: Transitions, place: Placement) -> None:
        super().__init__(config, batch, place)
        support = config.return_support
        assert support
        self.atoms = torch.linspace(support.low, support.high, support.atoms).to(place.device)
        self.meter = Meter("outside_atoms", "cut_targets", place=place)

    def categorical_loss(
        self, log_probs: list[Tensor], next_returns: Tensor, next_probabilities: Tensor
    ) -> Tensor:
        """As `loss`, for log-probabilities [B, K]. Losses and errors are KL divergences."""
        batch = self._batch
        unprojected = self._returns(next_returns), self._probabilities(next_probabilities)
        outside = distributional.mass_outside(*unprojected, self.atoms)
        is_cut = (outside > 0.5).float()
        self.meter.add(outside_atoms=batch.mean(outside), cut_targets=batch.mean(is_cut))

        target = distributional.project(*unprojected, self.atoms)
        least = distributional.entropy(target)
        losses = [distributional.cross_entropy(each, target) - least for each in log_probs]
        self._leave_errors([loss.abs() for loss in losses])  # Rounding can take one below 0.
        return batch.mean(batch.weight * total(losses))
