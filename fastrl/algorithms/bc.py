"""Behaviour cloning (Pomerleau 1991), into the policy that the on-policy algorithms train.

    read a dataset, or play an expert  training/loops/offline.py
    repeat:
        draw a batch of (s, a)         training/loops/offline.py
        descend the loss below         BC._gradient_step

    loss = -log pi(a | s), or the squared error between pi(s) and a

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.algorithms.common.actor_critic import lone_policy
from fastrl.algorithms.common.learner import Setup, learning_rates, require_same_shape
from fastrl.config.offline import BCConfig
from fastrl.nets.distributions import Density, Gaussian, Mixed, select, total
from fastrl.nets.inputs import Tensors
from fastrl.nets.trunk import training_mode
from fastrl.optim import Meter, Optimizer, minimize
from fastrl.saved import Saved


@dataclass(frozen=True, kw_only=True)
class Examples:
    """[B, ...] each, refilled in place before every gradient step."""

    obs: Tensors
    action: Tensor


def squared_error(distribution: Density, action: Tensor) -> Tensor:
    """Of the mean from the action, or of the probabilities from its one-hot. [B, D] -> [B]."""
    if isinstance(distribution, Mixed):
        indices, values = distribution.split(action)
        of_choices = squared_error(distribution.choices, indices.long())
        return of_choices + squared_error(distribution.numbers, values)
    if isinstance(distribution, Gaussian):
        require_same_shape(mean=distribution.mean, action=action)
        return (distribution.mean - action).square().sum(1)
    chances = [part.exp() for part in distribution.log_probs]
    pairs = zip(chances, action.split(1, dim=1), strict=True)
    return total([each.square().sum(1) - 2 * select(each, index) + 1 for each, index in pairs])


class BC:
    saved: Saved = ("policy", "optimizer", "meter", "gradient_steps")

    def __init__(self, config: BCConfig, setup: Setup, batch: Examples) -> None:
        self.config = config
        self.batch = batch
        self.policy = policy = lone_policy(config, setup, config.initial_log_std)
        self.optimizer = Optimizer(policy.parameters(), config.main_optimizer, setup.place)
        self.meter = Meter("policy_loss", "entropy", "grad_norm", place=setup.place)
        self.gradient_steps = 0
        self._compiled_step = setup.compile(self._gradient_step)

    def _gradient_step(self) -> None:
        with training_mode(self.policy):
            distribution = self.policy(self.batch.obs)
        if self.config.loss == "squared":
            loss = squared_error(distribution, self.batch.action).mean()
        else:
            loss = -distribution.log_prob(self.batch.action).mean()
        with torch.no_grad():
            entropy = distribution.entropy().mean()
        self.meter.add(policy_loss=loss, entropy=entropy, grad_norm=minimize(loss, self.optimizer))

    def begin_burst(self, env_steps: int) -> None:
        self.optimizer.follow_schedule(self.gradient_steps / self.config.steps)

    def update(self) -> None:
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means() | learning_rates(self.optimizer)
