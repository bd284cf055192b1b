"""Proximal policy optimisation (Schulman et al. 2017).

    repeat:                                             training/loops/online.py
        collect a rollout with the policy               collect/synchronous.py
        update the running statistics                   training/normalizers.py
        estimate advantages A and value targets R       common/advantages.py
        for each epoch:                                 PPO.update
            for each shuffled minibatch:                common/samples.py
                descend the loss below                  PPO._gradient_step
            adapt the learning rate or stop, by the KL  PPO.update

    ratio       = pi(a | s) / pi_old(a | s)
    policy loss = -min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)
    value loss  = (V(s) - R)^2
    loss        = policy loss + value_coef * value loss - entropy_coef * entropy

With memory, a minibatch is whole sequences, and nets/memory.py backpropagates through each.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import torch
from torch import Tensor

from fastrl.algorithms.common.actor_critic import ActorCritic
from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import GradientStep, Setup, learning_rates, require_same_shape
from fastrl.algorithms.common.samples import DeviceRollout, RowSampler
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.on_policy import PPOConfig
from fastrl.config.optimizer import scheduled
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter
from fastrl.saved import Saved
from fastrl.spec import Observations

_ADAPTIVE_LR_RANGE = 1e-6, 1e-2


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, *, clip: Tensor) -> Tensor:
    """PPO's clipped surrogate objective (eq. 7 of the paper), negated.

    Args:
        log_ratio, advantage: [B] each.
        clip: How far the probability ratio may move from 1.

    Returns:
        [B].

    Raises:
        ValueError: If the [B] tensors differ in shape.
    """
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, *, clip: Tensor | None) -> Tensor:
    """PPO's clipped value loss: the larger squared error of the clipped and unclipped values.

    Args:
        value, old_value, target: [B] each.
        clip: How far the clipped value may be from `old_value`. None gives plain squared error.

    Returns:
        [B].

    Raises:
        ValueError: If the [B] tensors differ in shape.
    """
    require_same_shape(value=value, old_value=old_value, target=target)
    error = (value - target).square()
    if clip is None:
        return error
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, (clipped - target).square())


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new) from the old policy's samples, never negative.

    Args:
        log_ratio: [B], log(new probability / old probability) of each action.

    Returns:
        [B].
    """
    return log_ratio.exp() - 1 - log_ratio


def adapted_lr(lr: float, kl: float, desired_kl: float) -> float:
    lowest, highest = _ADAPTIVE_LR_RANGE
    if kl > 2 * desired_kl:
        return max(lr / 1.5, min(lr, lowest))
    if kl < desired_kl / 2:
        return min(lr * 1.5, max(lr, highest))
    return lr


class PPO(Extensible):
    """The learner for a `PPOConfig`. Its `network.value(obs)` is V."""

    config: PPOConfig
    saved: Saved = ("network", "estimator", "meter", "gradient_steps", EXTENSION)

    def __init__(self, config: PPOConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.config = config
        place = setup.place
        self.network = ActorCritic(config, setup)
        self.policy = self.network.policy
        self.rollout = DeviceRollout(rollout, place, config.sequencing)
        self.estimator = AdvantageEstimator(
            config, self.network, self.rollout, lam=config.gae_lambda
        )
        self.knobs = Knobs(
            place,
            clip=config.clip,
            value_clip=config.value_clip or 0,
            value_coef=config.value_coef,
            entropy_coef=config.entropy_coef,
        )
        names = "policy_loss", "value_loss", "entropy", "kl", "clipped", "grad_norm"
        self.meter = Meter(*names, place=place)
        self.sampler = RowSampler(self.rollout, config.minibatch_size, setup.rng, place)
        self.gradient_steps = 0
        self.extension = Extension(self, setup, *self.network.optimizers)
        self.estimator.intrinsic_rewards = self.extension.rewards_for(self.rollout)
        step = GradientStep(self._gradient_step, self.network.optimizers, self.meter, self.sampler)
        self._compiled_step = setup.compile_gradient_step(step)

    def _gradient_step(self) -> None:
        config, knobs, batch = self.config, self.knobs, self.sampler.minibatch()
        with training_mode(self.network):
            distribution, value = self.network(batch.obs)
        log_ratio = batch.log_ratio(distribution)
        advantage = batch.advantages(standardize=config.normalize_advantage)
        value_clip = knobs.value_clip if config.value_clip else None

        actor = batch.mean(clipped_policy_loss(log_ratio, advantage, clip=knobs.clip))
        critic = batch.mean(value_loss(value, batch.value, batch.target, clip=value_clip))
        entropy = batch.mean(distribution.entropy())
        loss = actor + knobs.value_coef * critic - knobs.entropy_coef * entropy
        norm = self.extension.minimize(
            loss, *self.network.optimizers, batch=batch, output=distribution
        )
        self.meter.add(
            policy_loss=actor,
            value_loss=critic,
            entropy=entropy,
            kl=batch.mean(approximate_kl(log_ratio)),
            clipped=batch.mean(((log_ratio.exp() - 1).abs() > knobs.clip).float()),
            grad_norm=norm,
        )

    def update(self, last_obs: Observations, progress: float) -> None:
        config = self.config
        self.network.follow_schedules(progress)
        self.extension.follow_schedule(progress)
        self.knobs.set("clip", scheduled(config.clip, config.clip_schedule, progress))
        self.estimator.refresh(last_obs)
        optimizers = *self.network.optimizers, *self.extension.optimizers
        adapting = [each for each in optimizers if each.config.schedule == "adaptive"]
        for _ in range(config.epochs):
            if not adapting and not config.target_kl:
                self._epoch()
                continue
            kl = self._kl_of_epoch()
            for optimizer in adapting:
                lr = adapted_lr(optimizer.knobs.get("lr"), kl, config.desired_kl)
                optimizer.knobs.set("lr", lr)
            if config.target_kl and kl > config.target_kl:
                break
        self.meter.require_finite()

    def _epoch(self) -> int:
        """One pass over the rollout. Gives its number of steps."""
        steps = self.sampler.run(self._compiled_step, epochs=1)
        self.gradient_steps += steps
        return steps

    def _kl_of_epoch(self) -> float:
        """Runs an epoch, and gives its mean KL, which waits for a GPU."""
        before = self.meter.total("kl")
        steps = self._epoch()
        return (self.meter.total("kl") - before) / steps

    def pop_metrics(self) -> dict[str, float]:
        rates = learning_rates(*self.network.optimizers)
        return self.meter.pop_means() | self.estimator.explained_variance() | rates
