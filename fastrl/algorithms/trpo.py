"""Trust region policy optimisation (Schulman et al. 2015).

    repeat:                                                      training/loops/online.py
        collect a rollout with the policy                        collect/synchronous.py
        update the running statistics                            training/normalizers.py
        estimate advantages A and value targets R                common/advantages.py
        find the natural gradient, by conjugate gradients        common/trust_region.py
        shrink that step until it lowers the loss within max_kl  common/trust_region.py
        fit the baseline V, for critic_epochs                    vpg.py

    policy loss = -pi(a | s) / pi_old(a | s) * A - entropy_coef * entropy
    value loss  = (V(s) - R)^2

`_loss_and_kl` is recorded, so a `print` or a Python `if` in it does not run at each step.
"""

import torch
from torch import Tensor

from fastrl.algorithms.common.actor_critic import ActorCritic
from fastrl.algorithms.common.learner import Setup, learning_rates, require_same_shape
from fastrl.algorithms.common.trust_region import TrustRegion
from fastrl.algorithms.vpg import Objective
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.policy_search import TRPOConfig
from fastrl.saved import Saved
from fastrl.spec import Observations


def surrogate_loss(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    """The objective of eq. 14, negated. [B], [B] -> [B]."""
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    return -log_ratio.exp() * advantage


class TRPO:
    """The policy stays in evaluation mode: with dropout, no KL would hold from call to call."""

    saved: Saved = ("network", "objective", "region", "gradient_steps")

    def __init__(self, config: TRPOConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.network = ActorCritic(config, setup)
        self.policy = self.network.policy
        self.objective = Objective(config, setup, self.network, rollout)
        with torch.no_grad():
            self._anchor = self.policy(self.objective.samples.obs).statistics()
        self.region = TrustRegion(config, setup, self.network.optimizers[0], self._loss_and_kl)
        self.gradient_steps = 0
        self._has_batch_norm = config.network_setting("norm") == "batch"

    def _loss_and_kl(self, *, anchor: bool) -> tuple[Tensor, Tensor]:
        objective, batch = self.objective, self.objective.samples
        distribution = self.policy(batch.obs)
        if anchor:
            self._anchor.copy_(distribution.statistics().detach())
        loss = surrogate_loss(batch.log_ratio(distribution), objective.advantage())
        loss = loss - objective.entropy_bonus(distribution)
        return batch.mean(loss), batch.mean(distribution.kl_from(self._anchor))

    def update(self, last_obs: Observations, progress: float) -> None:
        self.network.follow_schedules(progress)
        self.objective.estimator.refresh(last_obs)
        self.region.step()
        self.gradient_steps += 1
        if self._has_batch_norm:
            self.policy.trunk.follow_batch_statistics(
                self.policy.inputs(self.objective.samples.obs)
            )
        self.objective.fit_baseline()

    def pop_metrics(self) -> dict[str, float]:
        rate = learning_rates(self.network.optimizers[1])
        return self.region.meter.pop_means() | self.objective.pop_metrics() | rate
