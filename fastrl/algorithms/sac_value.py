"""Soft actor-critic as first published (Haarnoja et al. 2018), with a state-value network.

    as in sac.py, except:
        Q's target bootstraps from a trailing copy of V   ValueSAC._next_value
        V then learns the soft value                      ValueSAC._gradient_step

    value loss = (V(s) - (min Q(s, a) - temperature * log pi(a | s)))^2, with a drawn from pi

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from torch import Tensor

from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.temporal_difference import td_loss
from fastrl.algorithms.sac import SAC
from fastrl.nets.critic import Critics
from fastrl.nets.trunk import training_mode
from fastrl.optim import Optimizer, Target, minimize
from fastrl.saved import Saved


class ValueSAC(SAC):
    saved: Saved = (*SAC.saved, "value")
    metric_names = (*SAC.metric_names, "value_loss")

    def _make_more_networks(self, setup: Setup) -> list[Critics]:
        self.value = setup.make_critics(self.policy, 1, with_action=False)
        return [self.value]

    def _make_target(self, setup: Setup) -> Target[Critics]:
        settings = self.critic_optimizer.config
        self.value_optimizer = Optimizer(self.value.parameters(), settings, setup.place)
        self.optimizers.append(self.value_optimizer)
        return Target(self.value, self.value_optimizer)

    def _next_value(self) -> Tensor:
        return self.target.network.first(self.value.inputs(self.batch.next_obs))

    def _gradient_step(self) -> None:
        of_critics = self._train_critics()
        of_actor, soft_value = self._train_actor()
        with training_mode(self.value):
            error = self.value.first(self.value.inputs(self.batch.obs)) - soft_value
        loss = self.batch.mean(td_loss(error, self.batch.weight, self.config.critic_loss))
        minimize(loss, self.value_optimizer)
        self.target.follow(self.knobs.tau)
        self.meter.add(**of_critics, **of_actor, value_loss=loss)
