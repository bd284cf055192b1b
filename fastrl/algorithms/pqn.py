"""Parallelised Q-learning (Gallici et al. 2024): Q(lambda) with no replay and no target network.

    repeat:                                               training/loops/online.py
        collect a rollout, at random with chance epsilon  nets/heads.py
        update the running statistics                     training/normalizers.py
        work out the targets R below                      common/advantages.py
        for each epoch and shuffled minibatch:            common/samples.py
            descend the loss below                        PQN._gradient_step
        set epsilon for the next rollout                  PQN.update

    R[t] = r[t] + gamma * (lambda * R[t + 1] + (1 - lambda) * max over legal b of Q(s[t + 1], b))
    loss = (Q(s, a) - R)^2 / 2

R is GAE's value target where a state's value is its best action's. What keeps Q from diverging is
the LayerNorm in each layer. With memory, a minibatch is whole sequences.
The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from torch import Tensor

from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.algorithms.common.extension import EXTENSION, Extensible, Extension
from fastrl.algorithms.common.learner import GradientStep, Setup, learning_rates
from fastrl.algorithms.common.samples import DeviceRollout, RowSampler
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.on_policy import PQNConfig
from fastrl.nets.batch_norm import settle_batch_statistics
from fastrl.nets.heads import EpsilonGreedyHead
from fastrl.nets.inputs import Tensors
from fastrl.nets.trunk import training_mode
from fastrl.optim import Meter, Optimizer
from fastrl.saved import Saved
from fastrl.spec import Observations


class PQN(Extensible):
    """The learner for a `PQNConfig`. Its `policy(obs).values` is Q."""

    config: PQNConfig
    saved: Saved = ("policy", "optimizer", "estimator", "meter", "gradient_steps", EXTENSION)
    critic = None

    def __init__(self, config: PQNConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.config = config
        place = setup.place
        self.policy = policy = setup.make_policy(
            config, "epsilon_greedy", dueling=config.dueling, candidates=config.candidates
        )
        settle_batch_statistics(policy)
        place.adopt(policy)
        assert isinstance(policy.head, EpsilonGreedyHead)
        self._epsilon = policy.head.epsilon.fill_(config.epsilon_start)
        self.optimizer = Optimizer(policy.parameters(), config.main_optimizer, place)
        self.rollout = DeviceRollout(rollout, place, config.sequencing)
        self.estimator = AdvantageEstimator(config, self, self.rollout, lam=config.q_lambda)
        self.meter = Meter("critic_loss", "q", "grad_norm", place=place)
        self.sampler = RowSampler(self.rollout, config.minibatch_size, setup.rng, place)
        self.gradient_steps = 0
        self.extension = Extension(self, setup, self.optimizer)
        self.estimator.intrinsic_rewards = self.extension.rewards_for(self.rollout)
        step = GradientStep(self._gradient_step, [self.optimizer], self.meter, self.sampler)
        self._compiled_step = setup.compile_gradient_step(step)

    def value(self, obs: Tensors) -> Tensor:
        values = self.policy(obs)
        return values.of(values.best())

    def _gradient_step(self) -> None:
        batch = self.sampler.minibatch()
        with training_mode(self.policy):
            values = self.policy(batch.obs)
        q = values.of(batch.action)
        loss = batch.mean((q - batch.target).square()) / 2
        norm = self.extension.minimize(loss, self.optimizer, batch=batch, output=values)
        self.meter.add(critic_loss=loss, q=batch.mean(q), grad_norm=norm)

    def update(self, last_obs: Observations, progress: float) -> None:
        config = self.config
        self.optimizer.follow_schedule(progress)
        self.extension.follow_schedule(progress)
        self.estimator.refresh(last_obs)
        self.gradient_steps += self.sampler.run(self._compiled_step, config.epochs)
        self.meter.require_finite()
        env_steps = progress * config.steps + config.horizon * config.num_envs
        self._epsilon.fill_(config.epsilon_at(env_steps))

    def pop_metrics(self) -> dict[str, float]:
        own = self.meter.pop_means() | {"epsilon": self._epsilon.item()}
        return own | self.estimator.explained_variance() | learning_rates(self.optimizer)
