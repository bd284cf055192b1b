"""Deep Q-learning (Mnih et al. 2015), double (van Hasselt et al. 2016) or with SARSA targets.

    repeat:                                             training/loops/online.py
        act greedily, or at random with chance epsilon  collect/exploration.py
        step the envs, and store the transitions        collect/synchronous.py
        for each gradient step that is due:
            draw a batch of (s, a, r, s')               training/batch_samplers.py
            choose the next action a'                   DQN._at_next_state
            descend the loss below                      DQN._gradient_step
        every target_every steps, update the target     DQN.begin_burst

    a'   = the best by Q (double), the best by Q_target (max), or the one taken (sarsa)
    loss = huber(Q(s, a) - (r + discount * Q_target(s', a')))

With atoms, Q is the mean of a distribution Z over returns (Bellemare et al. 2017), and

    loss = KL(project(r + discount * Z_target(s', a')), Z(s, a))    common/distributional.py

Noisy layers draw for each action, and for each of the three passes of a gradient step. With both,
dueling, prioritized replay and n-step returns, this is Rainbow (Hessel et al. 2018).

`discount` is gamma^n, or 0 after a termination.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastrl.algorithms.common.distributional import expectation
from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import Setup, learning_rates
from fastrl.algorithms.common.temporal_difference import (
    CategoricalTD,
    TemporalDifference,
    Transitions,
)
from fastrl.config.off_policy import DQNConfig
from fastrl.nets.distributions import ActionReturns, ActionValues
from fastrl.nets.inputs import Tensors
from fastrl.nets.noisy import perturbed
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, Target
from fastrl.saved import Saved, SavedKey


def _make_q_network(config: DQNConfig, setup: Setup) -> Policy:
    make = partial(
        setup.make_policy,
        dueling=config.dueling,
        candidates=config.candidates,
        noisy=config.has_noisy_layers,
    )
    if (support := config.return_support) is None:
        return make(config, "q")
    atoms, low, high = support
    return make(config, "atoms", atoms=atoms, min_return=low, max_return=high)


class DQN(Extensible):
    """The learner for a `DQNConfig`. Its `policy(obs).values` is Q."""

    config: DQNConfig
    saved: Saved = (
        *("policy", "optimizer", "target", "meter", "gradient_steps", "_target_updates"),
        SavedKey("categorical", optional=True),
        EXTENSION,
    )

    def __init__(self, config: DQNConfig, setup: Setup, batch: Transitions) -> None:
        self.config = config
        self.batch = batch
        place = setup.place
        self.rng = setup.rng
        self.policy = _make_q_network(config, setup)
        place.adopt(self.policy)
        self.optimizer = Optimizer(self.policy.parameters(), config.main_optimizer, place)
        self.target = Target(self.policy, self.optimizer, shared=self.policy.inputs)
        self.td = TemporalDifference(config, batch, place)
        if config.return_support:
            self.categorical = CategoricalTD(config, batch, place)
        noise = self.policy.draw_noise(self.rng, 3, 1)
        self.noise = None if noise is None else place.feed(noise)
        self.knobs = Knobs(place, tau=config.tau)
        self.meter = Meter("critic_loss", "q", "grad_norm", place=place)
        self.gradient_steps = 0
        self._target_updates = 0
        self.extension = Extension(self, setup, self.optimizer)
        self._compiled_step = setup.compile(self.extension.rewarding(self._gradient_step, batch))

    def _ask(self, network: Policy, obs: Tensors, draw: int) -> ActionValues:
        with perturbed(None if self.noise is None else self.noise.tensor[draw]):
            return network(obs)

    @torch.no_grad()
    def _at_next_state(self) -> tuple[ActionValues, Tensor]:
        """The target network's values, and the action to bootstrap from."""
        batch = self.batch
        next_values = self._ask(self.target.network, batch.next_obs, draw=1)
        if batch.next_action is not None and self.config.target == "sarsa":
            return next_values, batch.next_action
        if self.config.target == "double":
            return next_values, self._ask(self.policy, batch.next_obs, draw=2).best()
        return next_values, next_values.best()

    def _loss(
        self, values: ActionValues, next_values: ActionValues, next_action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With Q [B] of the actions that were taken."""
        if not (isinstance(values, ActionReturns) and isinstance(next_values, ActionReturns)):
            q = values.of(self.batch.action)
            return self.td.loss([q], next_values.of(next_action)), q
        log_probs, atoms = values.log_probs_of(self.batch.action), values.atoms
        next_returns = atoms.expand_as(log_probs), next_values.log_probs_of(next_action).exp()
        loss = self.categorical.categorical_loss([log_probs], *next_returns)
        return loss, expectation(atoms, log_probs.exp())

    def _gradient_step(self) -> None:
        after = self._at_next_state()
        with training_mode(self.policy):
            values = self._ask(self.policy, self.batch.obs, draw=0)
        loss, q = self._loss(values, *after)
        norm = self.extension.minimize(loss, self.optimizer, batch=self.batch, output=values)
        self.meter.add(critic_loss=loss, q=self.batch.mean(q), grad_norm=norm)
        if self.config.target_every is None:
            self.target.follow(self.knobs.tau)

    def begin_burst(self, env_steps: int) -> None:
        config = self.config
        for follower in self.optimizer, self.extension:
            follower.follow_schedule(config.progress_at(env_steps))
        if config.target_every and env_steps // config.target_every > self._target_updates:
            self._target_updates = env_steps // config.target_every
            self.target.follow(self.knobs.tau)

    def update(self) -> None:
        if self.noise is not None:
            self.rng.standard_normal(dtype=np.float32, out=self.noise.array)
            self.noise.send()
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        outside = self.categorical.meter.pop_means() if self.config.return_support else {}
        return self.meter.pop_means() | outside | learning_rates(self.optimizer)
