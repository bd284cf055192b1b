"""What the off-policy learners share: their batch, and regressing on a bootstrapped target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.algorithms.common.learner import require_same_shape
from fastrl.algorithms.common.samples import masked_mean
from fastrl.config.off_policy import CriticLoss, OffPolicyConfig
from fastrl.cuda.placement import HOST, Placement
from fastrl.nets.distributions import total
from fastrl.nets.inputs import Tensors
from fastrl.optim import Knobs


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """[B, ...] each, refilled in place before every gradient step.

    With memory the rows are sequences of single steps, and the observations are `Recalled`.
    """

    obs: Tensors
    action: Tensor
    reward: Tensor  # Summed over n steps.
    next_obs: Tensors
    discount: Tensor  # gamma^n, or 0 after a termination.
    weight: Tensor  # Undoes the bias of prioritized replay.
    next_action: Tensor | None = None
    td_error: Tensor  # Its size is written back by the learner, to become the priority.
    # Only for sequences, bool [sequences, steps]: the rows that are no padding, and of these the
    # ones that are past the burn-in.
    is_real: Tensor | None = None
    is_learned: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        """Over the rows that are learned from."""
        if self.is_learned is None:
            return values.mean()
        return masked_mean(values, self.is_learned.flatten())


def n_step_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, is_real: Tensor, n_step: int
) -> Tensor:
    """From single steps in sequences, with fewer towards each one's end. [B, L] each -> [B, L]."""
    target = reward + discount * next_value
    for _ in range(n_step - 1):
        later = torch.where(is_real[:, 1:], target[:, 1:], next_value[:, :-1])
        target = reward + discount * torch.cat([later, next_value[:, -1:]], dim=1)
    return target


def td_loss(error: Tensor, weight: Tensor, kind: CriticLoss) -> Tensor:
    """[B], [B] -> [B]."""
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
        target = self._target(next_value.detach()).clamp(self._knobs.low, self._knobs.high)
        errors = [estimate - target for estimate in estimates]
        batch.td_error.copy_(total([error.detach().abs() for error in errors]) / len(errors))
        return batch.mean(total([td_loss(error, batch.weight, self._kind) for error in errors]))

    def _target(self, next_value: Tensor) -> Tensor:
        batch = self._batch
        if batch.is_real is None:
            return batch.reward + batch.discount * next_value
        reward, discount, next_value = (
            each.view_as(batch.is_real) for each in (batch.reward, batch.discount, next_value)
        )
        return n_step_targets(reward, discount, next_value, batch.is_real, self._n_step).flatten()
