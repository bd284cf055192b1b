"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905).

    repeat:                                          training/loops/online.py
        act by sampling from the policy              collect/exploration.py
        step the envs, and store the transitions     collect/synchronous.py
        for each gradient step that is due:
            draw a batch of (s, a, r, s')            training/batch_samplers.py
            draw the noise for the policy's samples  SAC.update
            descend the three losses below, in turn  SAC._train_critics_and_actor
            move the target critics by tau           SAC._gradient_step

    V(Q, s)          = min Q(s, b) - temperature * log pi(b | s), with b drawn from pi
    critic loss      = sum over critics of (Q(s, a) - (r + discount * V(Q_target, s')))^2
    policy loss      = -V(Q, s)
    temperature loss = -log(temperature) * (log pi(b | s) + target_entropy)

`discount` is gamma^n, or 0 after a termination.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.algorithms.common.learner import Setup, learning_rates, require_same_shape
from fastrl.algorithms.common.temporal_difference import TemporalDifference, Transitions
from fastrl.config.off_policy import SACConfig
from fastrl.nets.critic import Critics
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, Target, minimize
from fastrl.saved import Saved


def soft_value(q: Tensor, log_prob: Tensor, *, temperature: Tensor) -> Tensor:
    """A sample of the state's value with its entropy bonus (eq. 3). [B], [B] -> [B]."""
    require_same_shape(q=q, log_prob=log_prob)
    return q - temperature * log_prob


def temperature_loss(log_temperature: Tensor, log_prob: Tensor, *, entropy: Tensor) -> Tensor:
    """Raises the temperature while the policy has less than this entropy. [], [B] -> [B]."""
    return -log_temperature * (log_prob.detach() + entropy)


class SAC:
    saved: Saved = (
        *("policy", "critics", "log_temperature", "target"),
        *("optimizers", "meter", "gradient_steps"),
    )
    metric_names: tuple[str, ...] = ("critic_loss", "q", "policy_loss", "entropy", "temperature")

    def __init__(self, config: SACConfig, setup: Setup, batch: Transitions) -> None:
        self.config = config
        self.batch = batch
        place = setup.place
        self.rng = setup.rng
        self.policy = policy = setup.make_policy(config, "squashed_gaussian")
        self.critics = setup.make_critics(policy, config.critics, with_action=True)
        place.adopt(policy, self.critics, *self._make_more_networks(setup))
        log_temperature = torch.tensor(math.log(config.temperature))
        self.log_temperature = nn.Parameter(log_temperature.to(place.device))

        main, critic = config.main_optimizer, config.optimizers[-1]
        self.actor_optimizer = Optimizer(policy.parameters(), main, place)
        self.critic_optimizer = Optimizer(self.critics.parameters(), critic, place)
        undecayed = replace(main, weight_decay=0, max_grad_norm=None)
        self.temperature_optimizer = Optimizer([self.log_temperature], undecayed, place)
        self.optimizers = [self.actor_optimizer, self.critic_optimizer, self.temperature_optimizer]
        self.target = self._make_target(setup)

        entropy = config.target_entropy
        self.knobs = Knobs(
            place,
            tau=config.critic_tau or config.tau,
            target_entropy=-setup.spec.actions.width if entropy is None else entropy,
        )
        self.td = TemporalDifference(config, batch, place)
        self.noise = place.feed(np.zeros((2, *batch.action.shape), np.float32))
        self.meter = Meter(*self.metric_names, place=place)
        self.gradient_steps = 0
        self._compiled_step = setup.compile(self._gradient_step)

    def _make_more_networks(self, setup: Setup) -> list[Critics]:
        return []

    def _make_target(self, setup: Setup) -> Target[Critics]:
        return Target(self.critics, self.critic_optimizer)

    def _next_value(self, noise: Tensor, temperature: Tensor) -> Tensor:
        prepared = self.critics.inputs(self.batch.next_obs)
        action, log_prob = self.policy(self.batch.next_obs).sample(noise)
        q = self.target.network.min_q(prepared, action)
        return soft_value(q, log_prob, temperature=temperature)

    def _gradient_step(self) -> None:
        metrics, _ = self._train_critics_and_actor()
        self.target.follow(self.knobs.tau)
        self.meter.add(**metrics)

    def _train_critics_and_actor(self) -> tuple[dict[str, Tensor], Tensor]:
        """Gives the step's metrics, and the soft values [B] of the batch's observations."""
        batch, (noise, next_noise) = self.batch, self.noise.tensor
        temperature = self.log_temperature.detach().exp()
        prepared = self.critics.inputs(batch.obs)

        with training_mode(self.critics):
            estimates = self.critics(prepared, batch.action)
        with torch.no_grad():
            next_value = self._next_value(next_noise, temperature)
        critic_loss = self.td.loss(estimates, next_value)
        minimize(critic_loss, self.critic_optimizer)

        with training_mode(self.policy):
            action, log_prob = self.policy(batch.obs).sample(noise)
        value = soft_value(self.critics.min_q(prepared, action), log_prob, temperature=temperature)
        losses = {"critic_loss": critic_loss, "policy_loss": -batch.mean(value)}
        minimize(losses["policy_loss"], self.actor_optimizer)

        if self.config.learn_temperature:
            entropy = self.knobs.target_entropy
            loss = temperature_loss(self.log_temperature, log_prob, entropy=entropy)
            minimize(batch.mean(loss), self.temperature_optimizer)
        means = {"q": batch.mean(estimates[0]), "entropy": -batch.mean(log_prob)}
        return losses | means | {"temperature": temperature}, value.detach()

    def begin_burst(self, env_steps: int) -> None:
        for optimizer in self.optimizers:
            optimizer.follow_schedule(self.config.progress_at(env_steps))

    def update(self) -> None:
        self.rng.standard_normal(dtype=np.float32, out=self.noise.array)
        self.noise.send()
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means() | learning_rates(self.actor_optimizer, self.critic_optimizer)
