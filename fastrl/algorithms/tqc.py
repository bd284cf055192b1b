"""Truncated quantile critics (Kuznetsov et al. 2020): SAC, whose critics give quantiles.

    as in sac.py, except:
        the target pools all critics' quantiles, less the highest   TQC._critic_loss
        the policy climbs the mean of all quantiles                 TQC._q

    Z'          = the pooled Z_target(s', b), without the top drop_quantiles * critics
    critic loss = quantile huber(Z(s, a), r + discount * (Z' - temperature * log pi(b | s')))

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import torch
from torch import Tensor

from fastrl.algorithms.common.distributional import truncate
from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.sac import SAC
from fastrl.config.continuous import SACConfig
from fastrl.nets.critic import Critics
from fastrl.nets.distributions import total
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import training_mode


class TQC(SAC):
    """The learner for a `SACConfig` with `quantiles`. Its `critics` output return quantiles."""

    config: SACConfig

    def _make_networks(self, setup: Setup) -> tuple[Policy, Critics]:
        config = self.config
        assert config.quantiles
        policy = setup.make_policy(config, "squashed_gaussian")
        return policy, setup.make_critics(
            policy, config.critics, with_action=True, outputs=config.quantiles
        )

    def _critic_loss(self) -> tuple[Tensor, Tensor]:
        config, batch, prepare = self.config, self.batch, self.critics.inputs
        with training_mode(self.critics):
            estimates = self.critics(prepare(batch.obs), batch.action)
        with torch.no_grad():
            action, log_prob = self._next_action()
            pooled = torch.cat(self.target.network(prepare(batch.next_obs), action), dim=1)
            kept = truncate(pooled, pooled.shape[1] - config.drop_quantiles * config.critics)
            next_returns = pooled - self._temperature * log_prob.unsqueeze(1)
        return self.td.quantile_loss(estimates, next_returns, kept), estimates[0].mean(1)

    def _q(self, prepared: Tensors, action: Tensor) -> Tensor:
        return total(self.critics(prepared, action)).mean(1) / self.config.critics
