"""Advantage actor-critic (Mnih et al. 2016), with V-trace where collection is async.

    repeat:                                          training/loops/online.py
        collect a rollout with the policy            collect/synchronous.py
        update the running statistics                training/normalizers.py
        estimate advantages A and value targets R    common/advantages.py
        descend the loss once, on the whole rollout  A2C._gradient_step

    policy loss = -log pi(a | s) * A
    value loss  = (V(s) - R)^2
    loss        = policy loss + value_coef * value loss - entropy_coef * entropy

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from torch import Tensor

from fastrl.algorithms.common.actor_critic import ActorCritic
from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import GradientStep, Setup, learning_rates, require_same_shape
from fastrl.algorithms.common.samples import DeviceRollout
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.on_policy import A2CConfig
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter
from fastrl.saved import Saved
from fastrl.spec import Observations


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The policy gradient loss, `-log_prob * advantage`.

    Args:
        log_prob, advantage: [B] each.

    Returns:
        [B].

    Raises:
        ValueError: If the [B] tensors differ in shape.
    """
    require_same_shape(log_prob=log_prob, advantage=advantage)
    return -log_prob * advantage


class A2C(Extensible):
    """The learner for an `A2CConfig`. Its `network.value(obs)` is V."""

    config: A2CConfig
    saved: Saved = ("network", "estimator", "meter", "gradient_steps", EXTENSION)

    def __init__(self, config: A2CConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.config = config
        place = setup.place
        self.network = ActorCritic(config, setup)
        self.policy = self.network.policy
        self.rollout = DeviceRollout(rollout, place, config.sequencing)
        self.estimator = AdvantageEstimator(
            config,
            self.network,
            self.rollout,
            lam=config.gae_lambda,
            use_vtrace=config.collect == "async",
        )
        self.knobs = Knobs(place, value_coef=config.value_coef, entropy_coef=config.entropy_coef)
        self.meter = Meter("policy_loss", "value_loss", "entropy", "grad_norm", place=place)
        self.gradient_steps = 0
        self.extension = Extension(self, setup, *self.network.optimizers)
        self.estimator.intrinsic_rewards = self.extension.rewards_for(self.rollout)
        step = GradientStep(self._gradient_step, self.network.optimizers, self.meter)
        self._compiled_step = setup.compile_gradient_step(step)

    def _gradient_step(self) -> None:
        config, knobs, batch = self.config, self.knobs, self.rollout.whole()
        with training_mode(self.network):
            distribution, value = self.network(batch.obs)
        advantage = batch.advantages(standardize=config.normalize_advantage)

        actor = batch.mean(policy_gradient_loss(distribution.log_prob(batch.action), advantage))
        critic = batch.mean((value - batch.target).square())
        entropy = batch.mean(distribution.entropy())
        loss = actor + knobs.value_coef * critic - knobs.entropy_coef * entropy
        grad_norm = self.extension.minimize(
            loss, *self.network.optimizers, batch=batch, output=distribution
        )
        self.meter.add(policy_loss=actor, value_loss=critic, entropy=entropy, grad_norm=grad_norm)

    def update(self, last_obs: Observations, progress: float) -> None:
        self.network.follow_schedules(progress)
        self.extension.follow_schedule(progress)
        self.estimator.refresh(last_obs)
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        rates = learning_rates(*self.network.optimizers)
        return self.meter.pop_means() | self.estimator.explained_variance() | rates
