"""Deep Q-learning (Mnih et al. 2015), double (van Hasselt et al. 2016) or with SARSA targets.

    repeat:                                             training/loops/online.py
        act greedily, or at random with chance epsilon  collect/exploration.py
        step the envs, and store the transitions        collect/synchronous.py
        for each gradient step that is due:
            draw a batch of (s, a, r, s')               training/batch_samplers.py
            choose the next action a', and value it     DQN._next_value
            descend the loss below                      DQN._gradient_step
        every target_every steps, update the target     DQN.begin_burst

    a'   = the best by Q (double), the best by Q_target (max), or the one taken (sarsa)
    loss = huber(Q(s, a) - (r + discount * Q_target(s', a')))

`discount` is gamma^n, or 0 after a termination.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import torch
from torch import Tensor

from fastrl.algorithms.common.learner import Setup, learning_rates
from fastrl.algorithms.common.temporal_difference import TemporalDifference, Transitions
from fastrl.config.off_policy import DQNConfig
from fastrl.nets.distributions import ActionValues
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, Target, minimize
from fastrl.saved import Saved


class DQN:
    saved: Saved = ("policy", "optimizer", "target", "meter", "gradient_steps", "_target_updates")

    def __init__(self, config: DQNConfig, setup: Setup, batch: Transitions) -> None:
        self.config = config
        self.batch = batch
        place = setup.place
        self.policy = setup.make_policy(
            config, "q", dueling=config.dueling, candidates=config.candidates
        )
        place.adopt(self.policy)
        self.optimizer = Optimizer(self.policy.parameters(), config.main_optimizer, place)
        self.target = Target(self.policy, self.optimizer, shared=self.policy.inputs)
        self.td = TemporalDifference(config, batch, place)
        self.knobs = Knobs(place, tau=config.tau)
        self.meter = Meter("critic_loss", "q", "grad_norm", place=place)
        self.gradient_steps = 0
        self._target_updates = 0
        self._compiled_step = setup.compile(self._gradient_step)

    @torch.no_grad()
    def _next_value(self) -> Tensor:
        next_values = self.target.network(self.batch.next_obs)
        if self.config.target == "sarsa":
            return next_values.of(self.batch.next_action)
        chooser = (
            self.policy(self.batch.next_obs) if self.config.target == "double" else next_values
        )
        return next_values.of(chooser.best())

    def _loss(self, values: ActionValues, next_value: Tensor) -> Tensor:
        return self.td.loss([values.of(self.batch.action)], next_value)

    def _gradient_step(self) -> None:
        next_value = self._next_value()
        with training_mode(self.policy):
            values = self.policy(self.batch.obs)
        loss, q = self._loss(values, next_value), self.batch.mean(values.of(self.batch.action))
        self.meter.add(critic_loss=loss, q=q, grad_norm=minimize(loss, self.optimizer))
        if self.config.target_every is None:
            self.target.follow(self.knobs.tau)

    def begin_burst(self, env_steps: int) -> None:
        config = self.config
        self.optimizer.follow_schedule(config.progress_at(env_steps))
        if config.target_every and env_steps // config.target_every > self._target_updates:
            self._target_updates = env_steps // config.target_every
            self.target.follow(self.knobs.tau)

    def update(self) -> None:
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means() | learning_rates(self.optimizer)
