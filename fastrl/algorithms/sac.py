"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905).

    repeat:                                          training/loops/online.py
        act by sampling from the policy              collect/exploration.py
        step the envs, and store the transitions     collect/synchronous.py
        for each gradient step that is due:
            draw a batch of (s, a, r, s')            training/batch_samplers.py
            draw the noise for the policy's samples  SAC.update
            descend the critic loss                  SAC._train_critics
            descend the other two losses, in turn    SAC._train_actor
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

from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import Setup, learning_rates, require_same_shape
from fastrl.algorithms.common.temporal_difference import TemporalDifference, Transitions
from fastrl.config.continuous import MaxEntropyConfig
from fastrl.engine import Update
from fastrl.nets.critic import Critics
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, Target, minimize
from fastrl.saved import Saved


def soft_value(q: Tensor, log_prob: Tensor, *, temperature: Tensor) -> Tensor:
    """A one-sample estimate of the soft state value, `q - temperature * log_prob` (SAC's eq. 3).

    Args:
        q, log_prob: [B] each, for actions sampled from the policy.
        temperature: The entropy coefficient.

    Returns:
        [B].

    Raises:
        ValueError: If the [B] tensors differ in shape.
    """
    require_same_shape(q=q, log_prob=log_prob)
    return q - temperature * log_prob


def temperature_loss(log_temperature: Tensor, log_prob: Tensor, *, entropy: Tensor) -> Tensor:
    """SAC's temperature loss. It raises the temperature while entropy is below the target.

    Args:
        log_temperature, entropy: Scalars. `entropy` is the target entropy.
        log_prob: [B], for actions sampled from the policy.

    Returns:
        [B].
    """
    return -log_temperature * (log_prob.detach() + entropy)


class SAC(Extensible):
    """The learner for a `SACConfig`. `critics(critics.inputs(obs), action)` is a list of Qs."""

    config: MaxEntropyConfig
    saved: Saved = (
        *("policy", "critics", "log_temperature", "target"),
        *("optimizers", "meter", "gradient_steps", EXTENSION),
    )
    metric_names: tuple[str, ...] = ("critic_loss", "q", "policy_loss", "entropy", "temperature")
    entropy_per_action = -1.0  # The target for each dimension, unless one is given.

    def __init__(self, config: MaxEntropyConfig, setup: Setup, batch: Transitions) -> None:
        self.config = config
        self.batch = batch
        place = setup.place
        self.rng = setup.rng
        self.policy, self.critics = self._make_networks(setup)
        place.adopt(self.policy, self.critics, *self._make_more_networks(setup))
        log_temperature = torch.tensor(math.log(config.temperature))
        self.log_temperature = nn.Parameter(log_temperature.to(place.device))

        main, critic = config.main_optimizer, config.optimizers[-1]
        self.actor_optimizer = Optimizer(self.policy.parameters(), main, place)
        self.critic_optimizer = Optimizer(self.critics.parameters(), critic, place)
        undecayed = replace(main, weight_decay=0, max_grad_norm=None)
        self.temperature_optimizer = Optimizer([self.log_temperature], undecayed, place)
        self.optimizers = [self.actor_optimizer, self.critic_optimizer, self.temperature_optimizer]
        self.target = self._make_target(setup)

        if (entropy := config.target_entropy) is None:
            entropy = self.entropy_per_action * setup.spec.actions.width
        self.knobs = Knobs(place, tau=config.critic_tau or config.tau, target_entropy=entropy)
        self.td = TemporalDifference(config, batch, place)
        self.noise = place.feed(np.zeros((2, *batch.action.shape), np.float32))
        self.meter = Meter(*self.metric_names, place=place)
        self.gradient_steps = 0
        self.extension = Extension(self, setup, *self.optimizers)
        self._compiled_step = self._compile(setup)

    def _make_networks(self, setup: Setup) -> tuple[Policy, Critics]:
        policy = setup.make_policy(self.config, "squashed_gaussian")
        return policy, setup.make_critics(policy, self.config.critics, with_action=True)

    def _make_more_networks(self, setup: Setup) -> list[Critics]:
        return []

    def _make_target(self, setup: Setup) -> Target[Critics]:
        return Target(self.critics, self.critic_optimizer)

    def _compile(self, setup: Setup) -> Update:
        return setup.compile(self.extension.rewarding(self._gradient_step, self.batch))

    @property
    def _temperature(self) -> Tensor:
        return self.log_temperature.detach().exp()

    def _next_action(self) -> tuple[Tensor, Tensor]:
        """With its log-probability."""
        return self.policy(self.batch.next_obs).sample(self.noise.tensor[1])

    def _next_value(self) -> Tensor:
        prepared = self.critics.inputs(self.batch.next_obs)
        action, log_prob = self._next_action()
        q = self.target.network.min_q(prepared, action)
        return soft_value(q, log_prob, temperature=self._temperature)

    def _critic_loss(self) -> tuple[Tensor, Tensor]:
        """With the first critic's Q [B]."""
        with training_mode(self.critics):
            estimates = self.critics(self.critics.inputs(self.batch.obs), self.batch.action)
        with torch.no_grad():
            next_value = self._next_value()
        return self.td.loss(estimates, next_value), estimates[0]

    def _q(self, prepared: Tensors, action: Tensor) -> Tensor:
        """What the policy climbs, [B]."""
        return self.critics.min_q(prepared, action)

    def _gradient_step(self) -> None:
        metrics = self._train_critics() | self._train_actor()[0]
        self.target.follow(self.knobs.tau)
        self.meter.add(**metrics)

    def _train_critics(self) -> dict[str, Tensor]:
        loss, q = self._critic_loss()
        self.extension.minimize(loss, self.critic_optimizer, batch=self.batch, only="critic")
        return {"critic_loss": loss, "q": self.batch.mean(q)}

    def _train_actor(self) -> tuple[dict[str, Tensor], Tensor]:
        """Gives its metrics, and the soft values [B] of the batch's observations."""
        batch, temperature = self.batch, self._temperature
        with training_mode(self.policy):
            distribution = self.policy(batch.obs)
        action, log_prob = distribution.sample(self.noise.tensor[0])
        q = self._q(self.critics.inputs(batch.obs), action)
        value = soft_value(q, log_prob, temperature=temperature)
        metrics = {"policy_loss": -batch.mean(value), "entropy": -batch.mean(log_prob)}
        self.extension.minimize(
            metrics["policy_loss"],
            self.actor_optimizer,
            batch=batch,
            output=distribution,
            only="policy",
        )

        if self.config.learn_temperature:
            entropy = self.knobs.target_entropy
            loss = temperature_loss(self.log_temperature, log_prob, entropy=entropy)
            minimize(batch.mean(loss), self.temperature_optimizer)
        return metrics | {"temperature": temperature}, value.detach()

    def begin_burst(self, env_steps: int) -> None:
        progress = self.config.progress_at(env_steps)
        self.extension.follow_schedule(progress)
        for optimizer in self.optimizers:
            optimizer.follow_schedule(progress)

    def update(self) -> None:
        self.rng.standard_normal(dtype=np.float32, out=self.noise.array)
        self.noise.send()
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means() | learning_rates(self.actor_optimizer, self.critic_optimizer)
