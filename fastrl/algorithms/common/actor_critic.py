"""A stochastic policy beside a state-value network, as the on-policy algorithms share it."""

from typing import Any, cast

from torch import Tensor, nn

from fastrl.algorithms.common.learner import Setup
from fastrl.config.base import RunConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.nets.batch_norm import settle_batch_statistics
from fastrl.nets.blocks import init_orthogonal
from fastrl.nets.critic import Critics
from fastrl.nets.distributions import Density
from fastrl.nets.heads import GaussianHead, Head, MixedHead
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import Trunk
from fastrl.optim import Optimizer
from fastrl.spec import BoxActions, DiscreteActions, MixedActions


def stochastic_policy(config: RunConfig, setup: Setup, **options: Any) -> Policy:
    heads = {DiscreteActions: "categorical", BoxActions: "gaussian", MixedActions: "mixed"}
    return setup.make_policy(config, heads[type(setup.spec.actions)], **options)


def start_near_uniform(head: Head, log_std: float) -> None:
    init_orthogonal(head, gain=0.01)
    if isinstance(head, GaussianHead | MixedHead):
        nn.init.constant_(head.log_std, log_std)


def lone_policy(config: RunConfig, setup: Setup, log_std: float, **options: Any) -> Policy:
    """As `ActorCritic` has it, for an algorithm with no value network."""
    policy = stochastic_policy(config, setup, **options)
    policy.trunk.init_orthogonal()
    start_near_uniform(policy.head, log_std)
    settle_batch_statistics(policy)
    setup.place.adopt(policy)
    return policy


class ActorCritic(nn.Module):
    """A stochastic policy and a state-value network.

    Args:
        config: An `OnPolicyConfig`.
        setup: The learner's `Setup`.

    Attributes:
        policy: The actor.
        optimizers: One joint optimizer, or the actor's and the critic's. The actor's optimizer
            trains a shared trunk.
    """

    saved = ("optimizers",)

    def __init__(self, config: OnPolicyConfig, setup: Setup) -> None:
        super().__init__()
        self.policy = policy = stochastic_policy(config, setup)
        self.shares_trunk = config.shared_trunk
        if config.shared_trunk:
            self.critic = Critics([policy.trunk], policy.inputs)
        else:
            self.critic = setup.make_critics(policy, 1, with_action=False)

        policy.trunk.init_orthogonal()
        cast(Trunk, self.critic.trunks[0]).init_orthogonal()
        start_near_uniform(policy.head, config.initial_log_std)
        init_orthogonal(self.critic.outputs, gain=1)
        settle_batch_statistics(self)

        place = setup.place
        place.adopt(self)
        actor = list(policy.parameters())
        critic = list(self.parameters())[len(actor) :]
        groups = [actor, critic] if len(config.optimizers) == 2 else [actor + critic]
        pairs = zip(groups, config.optimizers, strict=True)
        self.optimizers = [Optimizer(group, settings, place) for group, settings in pairs]

    def forward(self, obs: Tensors) -> tuple[Density, Tensor]:
        """Runs the actor and the critic. Calling the module does the same.

        Args:
            obs: Raw observations.

        Returns:
            The distribution over actions, with `log_prob(action)` and `entropy()`, and the values
            [B].
        """
        policy, critic = self.policy, self.critic
        prepared = policy.inputs(obs)
        features = policy.trunk(prepared)
        distribution = policy.head(features, obs)
        if self.shares_trunk:
            return distribution, critic.outputs[0](features).squeeze(1)
        return distribution, self.value(obs) if critic.own_inputs else critic.first(prepared)

    def value(self, obs: Tensors) -> Tensor:
        """Runs the critic alone.

        Args:
            obs: Raw observations.

        Returns:
            The state values, [B].
        """
        return self.critic.first(self.critic.inputs(obs))

    def follow_schedules(self, progress: float) -> None:
        """Sets the optimizers' learning rates from their schedules.

        Args:
            progress: The fraction of the run completed, from 0 to 1.
        """
        for optimizer in self.optimizers:
            optimizer.follow_schedule(progress)
