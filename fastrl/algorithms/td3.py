"""TD3 (Fujimoto et al. 2018).

With one critic, no delay and no smoothing it is DDPG (Lillicrap et al. 2016).

    repeat:                                       training/loops/online.py
        act with the policy, and add noise        collect/exploration.py
        step the envs, and store the transitions  collect/synchronous.py
        for each gradient step that is due:
            draw a batch of (s, a, r, s')         training/batch_samplers.py
            descend the critic loss               TD3._train_critics
            every policy_delay steps:             TD3.update
                descend the policy loss           TD3._train_both
                move the targets by tau           TD3._train_both

    a'          = pi_target(s') + clipped noise
    critic loss = sum over critics of (Q(s, a) - (r + discount * min Q_target(s', a')))^2
    policy loss = -Q_1(s, pi(s))

`discount` is gamma^n, or 0 after a termination.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import numpy as np
import torch
from torch import Tensor

from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import Setup, learning_rates
from fastrl.algorithms.common.temporal_difference import TemporalDifference, Transitions
from fastrl.config.continuous import TD3Config
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, Target
from fastrl.saved import Saved


def smooth_target_action(action: Tensor, noise: Tensor, *, std: Tensor, clip: Tensor) -> Tensor:
    """Target policy smoothing (TD3's eq. 14).

    Args:
        action, noise: [B, D] each. The noise is standard normal.
        std, clip: The noise is multiplied by `std`, then clipped to -`clip`..`clip`.

    Returns:
        [B, D], within -1 to 1.
    """
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


class TD3(Extensible):
    """The learner for a `TD3Config` or a `DDPGConfig`. Its `critics` are called like SAC's."""

    config: TD3Config
    saved: Saved = (
        *("policy", "actor_optimizer", "actor_target", "actor_meter"),
        *("critics", "critic_optimizer", "critic_target", "critic_meter", "gradient_steps"),
        EXTENSION,
    )

    def __init__(self, config: TD3Config, setup: Setup, batch: Transitions) -> None:
        self.config = config
        self.batch = batch
        place = setup.place
        self.rng = setup.rng
        self.policy = policy = setup.make_policy(config, "deterministic")
        self.critics = setup.make_critics(policy, config.critics, with_action=True)
        place.adopt(policy, self.critics)
        main, critic = config.main_optimizer, config.optimizers[-1]
        self.actor_optimizer = Optimizer(policy.parameters(), main, place)
        self.critic_optimizer = Optimizer(self.critics.parameters(), critic, place)
        self.actor_target = Target(policy, self.actor_optimizer, shared=policy.inputs)
        self.critic_target = Target(self.critics, self.critic_optimizer)
        self.td = TemporalDifference(config, batch, place)
        self.knobs = Knobs(
            place,
            tau=config.tau,
            critic_tau=config.critic_tau or config.tau,
            std=config.target_noise,
            clip=config.target_noise_clip,
        )
        self.noise = place.feed(np.zeros(batch.action.shape, np.float32))
        self.critic_meter = Meter("critic_loss", "q", "critic_grad_norm", place=place)
        self.actor_meter = Meter("policy_loss", "grad_norm", place=place)
        self.gradient_steps = 0
        self.extension = Extension(self, setup, self.actor_optimizer, self.critic_optimizer)
        both, critics = (
            self.extension.rewarding(x, batch) for x in (self._train_both, self._train_critics)
        )
        self._full_step = setup.compile(both)
        self._critic_step = setup.compile(critics) if config.policy_delay > 1 else None

    def _train_critics(self) -> None:
        batch, knobs, prepare = self.batch, self.knobs, self.critics.inputs
        with torch.no_grad():
            next_action = smooth_target_action(
                self.actor_target.network(batch.next_obs).action,
                self.noise.tensor,
                std=knobs.std,
                clip=knobs.clip,
            )
            next_value = self.critic_target.network.min_q(prepare(batch.next_obs), next_action)
        with training_mode(self.critics):
            estimates = self.critics(prepare(batch.obs), batch.action)
        loss = self.td.loss(estimates, next_value)
        norm = self.extension.minimize(loss, self.critic_optimizer, batch=batch, only="critic")
        self.critic_meter.add(critic_loss=loss, q=batch.mean(estimates[0]), critic_grad_norm=norm)

    def _policy_loss(self, q: Tensor, action: Tensor) -> Tensor:
        return -self.batch.mean(q)

    def _train_both(self) -> None:
        self._train_critics()
        with training_mode(self.policy):
            output = self.policy(self.batch.obs)
        q = self.critics.first(self.critics.inputs(self.batch.obs), output.action)
        loss = self._policy_loss(q, output.action)
        norm = self.extension.minimize(
            loss, self.actor_optimizer, batch=self.batch, output=output, only="policy"
        )
        self.actor_meter.add(policy_loss=loss, grad_norm=norm)
        self.actor_target.follow(self.knobs.tau)
        self.critic_target.follow(self.knobs.critic_tau)

    def begin_burst(self, env_steps: int) -> None:
        for follower in self.actor_optimizer, self.critic_optimizer, self.extension:
            follower.follow_schedule(self.config.progress_at(env_steps))

    def update(self) -> None:
        if self.config.target_noise:
            self.rng.standard_normal(dtype=np.float32, out=self.noise.array)
            self.noise.send()
        self.gradient_steps += 1
        if self._critic_step and self.gradient_steps % self.config.policy_delay:
            self._critic_step()
        else:
            self._full_step()
        self.critic_meter.require_finite()
        self.actor_meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        rates = learning_rates(self.actor_optimizer, self.critic_optimizer)
        return self.critic_meter.pop_means() | self.actor_meter.pop_means() | rates
