"""Vanilla policy gradient (Williams 1992), and the parts of it that TRPO shares.

    repeat:                                                 training/loops/online.py
        collect a rollout with the policy                   collect/synchronous.py
        update the running statistics                       training/normalizers.py
        estimate advantages A and value targets R           common/advantages.py
        descend the policy loss once, on the whole rollout  VPG._gradient_step
        fit the baseline V, for critic_epochs               Objective.fit_baseline

    policy loss = -log pi(a | s) * A - entropy_coef * entropy
    value loss  = (V(s) - R)^2

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrl.algorithms.a2c import policy_gradient_loss
from fastrl.algorithms.common.actor_critic import ActorCritic
from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.algorithms.common.learner import Setup, learning_rates
from fastrl.algorithms.common.samples import DeviceRollout, RowSampler
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.policy_search import VPGConfig
from fastrl.nets.distributions import Density
from fastrl.nets.inputs import Tensors
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, minimize
from fastrl.saved import Saved
from fastrl.spec import Observations


class Objective:
    """What a policy step climbs: advantages over a learned baseline, and an entropy bonus."""

    saved = ("estimator", "_meter")

    def __init__(
        self,
        config: VPGConfig,
        setup: Setup,
        network: ActorCritic,
        rollout: RolloutBuffer,
        *,
        use_vtrace: bool = False,
    ) -> None:
        self._config = config
        self._network = network
        self._knobs = Knobs(
            setup.place, value_coef=config.value_coef, entropy_coef=config.entropy_coef
        )
        bonus = self._entropy_reward if config.entropy_in == "reward" else None
        placed = DeviceRollout(rollout, setup.place)
        self.estimator = AdvantageEstimator(
            config, network, placed, use_vtrace=use_vtrace, lam=config.gae_lambda, bonus=bonus
        )
        self.samples = placed.samples
        self._meter = Meter("value_loss", place=setup.place)
        self._sampler = RowSampler(placed, config.minibatch_size, setup.rng, setup.place)
        self._compiled_step = setup.compile(self._baseline_step)

    def advantage(self) -> Tensor:
        """[B]."""
        config, samples = self._config, self.samples
        advantage = samples.advantages(standardize=config.normalize_advantage)
        if config.positive_advantage:
            lowest = torch.where(samples.valid, advantage, advantage.amax()).amin()
            return advantage - lowest
        return advantage

    def entropy_bonus(self, distribution: Density) -> Tensor:
        """[B]."""
        entropy = distribution.entropy()
        entropy = softplus(entropy) if self._config.entropy_softplus else entropy
        entropy = entropy if self._config.entropy_gradient else entropy.detach()
        return self._knobs.entropy_coef * entropy

    def fit_baseline(self) -> None:
        self._sampler.run(self._compiled_step, self._config.critic_epochs)
        self._meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self._meter.pop_means() | self.estimator.explained_variance()

    def _entropy_reward(self, obs: Tensors) -> Tensor:
        return self.entropy_bonus(self._network.policy(obs))

    def _baseline_step(self) -> None:
        network, batch = self._network, self._sampler.minibatch()
        # A shared trunk is the policy's, so not even its batch statistics may move here.
        with training_mode(network.critic.outputs if network.shares_trunk else network.critic):
            value = network.value(batch.obs)
        loss = batch.mean((value - batch.target).square())
        minimize(self._knobs.value_coef * loss, network.optimizers[1])
        self._meter.add(value_loss=loss)


class VPG:
    saved: Saved = ("network", "objective", "meter", "gradient_steps")

    def __init__(self, config: VPGConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.network = ActorCritic(config, setup)
        self.policy = self.network.policy
        self.objective = Objective(
            config, setup, self.network, rollout, use_vtrace=config.collect == "async"
        )
        self.meter = Meter("policy_loss", "entropy", "grad_norm", place=setup.place)
        self.gradient_steps = 0
        self._compiled_step = setup.compile(self._gradient_step)

    def _gradient_step(self) -> None:
        objective, batch = self.objective, self.objective.samples
        with training_mode(self.policy):
            distribution = self.policy(batch.obs)
        log_prob = distribution.log_prob(batch.action)
        actor = batch.mean(policy_gradient_loss(log_prob, objective.advantage()))
        loss = actor - batch.mean(objective.entropy_bonus(distribution))
        self.meter.add(
            policy_loss=actor,
            entropy=batch.mean(distribution.entropy()),
            grad_norm=minimize(loss, self.network.optimizers[0]),
        )

    def update(self, last_obs: Observations, progress: float) -> None:
        self.network.follow_schedules(progress)
        self.objective.estimator.refresh(last_obs)
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()
        self.objective.fit_baseline()

    def pop_metrics(self) -> dict[str, float]:
        rates = learning_rates(*self.network.optimizers)
        return self.meter.pop_means() | self.objective.pop_metrics() | rates
