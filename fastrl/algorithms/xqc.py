"""XQC (Palenicek et al. 2025): SAC with batch-normalised, categorical critics.

    as in sac.py, except:
        (s, a) and (s', b) pass as one batch, in training mode   XQC._critic_loss
        each unit's weights return to a norm of 1 after a step   XQC._critic_step, XQC._actor_step
        the actor learns once in policy_delay steps              XQC._compile
        rewards are divided by the return's standard deviation   training/normalizers.py

    Z'          = Z_target(s', b) of the critic with the lowest mean, with b drawn from pi
    critic loss = KL(project(r + discount * (Z' - temperature * log pi(b | s'))), Z(s, a))

One batch gives both halves the same statistics, so that Z is one function in the estimate and in
its target. Behind a BatchNorm the size of weights changes nothing but how far a step moves them.
The gradient steps are recorded once, so a `print` or a Python `if` in them runs only then.
"""

import functools
from typing import cast

import torch
from torch import Tensor

from fastrl.algorithms.common.distributional import expectation, lowest_by_mean
from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.temporal_difference import CategoricalTD, Transitions
from fastrl.algorithms.sac import SAC
from fastrl.config.continuous import XQCConfig
from fastrl.engine import Update
from fastrl.nets.blocks import init_orthogonal, project_to_unit_norm
from fastrl.nets.critic import Critics
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import Trunk, training_mode
from fastrl.optim import Meter
from fastrl.saved import Saved


class XQC(SAC):
    """The learner for an `XQCConfig`. Its `critics` output logits over `categorical.atoms`."""

    saved: Saved = (*SAC.saved, "categorical", "actor_meter")
    metric_names = ("critic_loss", "q")
    entropy_per_action = -0.5
    config: XQCConfig

    def __init__(self, config: XQCConfig, setup: Setup, batch: Transitions) -> None:
        self.categorical = CategoricalTD(config, batch, setup.place)
        self.actor_meter = Meter("policy_loss", "entropy", "temperature", place=setup.place)
        super().__init__(config, setup, batch)

    def _make_networks(self, setup: Setup) -> tuple[Policy, Critics]:
        config = self.config
        policy = setup.make_policy(config, "squashed_gaussian", scale_free=True)
        critics = setup.make_critics(policy, config.critics, with_action=True, outputs=config.atoms)
        # An encoder's weights have no BatchNorm of their own, and keep their size.
        self._actor_layers = policy.trunk.layers, policy.head
        self._critic_layers = (
            *(cast(Trunk, trunk).layers for trunk in critics.trunks),
            critics.outputs,
        )
        for layers in *self._actor_layers, *self._critic_layers:
            init_orthogonal(layers, gain=1)
            project_to_unit_norm(layers)
        return policy, critics

    def _compile(self, setup: Setup) -> Update:
        def both() -> None:
            self._critic_step()
            self._actor_step()

        def compiled(step: Update) -> Update:
            return setup.compile(self.extension.rewarding(step, self.batch))

        delay, full_step = self.config.policy_delay, compiled(both)
        critic_step = compiled(self._critic_step) if delay > 1 else full_step
        return lambda: (critic_step if self.gradient_steps % delay else full_step)()

    def _critic_loss(self) -> tuple[Tensor, Tensor]:
        batch, atoms = self.batch, self.categorical.atoms
        with torch.no_grad():
            action, log_prob = self._next_action()
        obs = {key: torch.cat([batch.obs[key], batch.next_obs[key]]) for key in batch.obs}
        doubled = self.critics.inputs(obs), torch.cat([batch.action, action])
        with training_mode(self.critics):
            log_probs = [each.chunk(2)[0].log_softmax(1) for each in self.critics(*doubled)]
        with torch.no_grad(), training_mode(self.target.network):
            targets = [each.chunk(2)[1].softmax(1) for each in self.target.network(*doubled)]
        next_returns = atoms - self._temperature * log_prob.unsqueeze(1)
        lowest = lowest_by_mean(targets, atoms)
        loss = self.categorical.categorical_loss(log_probs, next_returns, lowest)
        return loss, expectation(atoms, log_probs[0].exp())

    def _q(self, prepared: Tensors, action: Tensor) -> Tensor:
        atoms, logits = self.categorical.atoms, self.critics(prepared, action)
        return functools.reduce(torch.minimum, [expectation(atoms, x.softmax(1)) for x in logits])

    def _critic_step(self) -> None:
        self.meter.add(**self._train_critics())
        project_to_unit_norm(*self._critic_layers)
        self.target.follow(self.knobs.tau)

    def _actor_step(self) -> None:
        self.actor_meter.add(**self._train_actor()[0])
        project_to_unit_norm(*self._actor_layers)

    def update(self) -> None:
        super().update()
        self.actor_meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        own = self.actor_meter.pop_means() | self.categorical.meter.pop_means()
        return own | super().pop_metrics()
