"""Strategies that stray from a policy's actions, and the actor that combines any of them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from fastrl.collect.actor import Actor, Extras
from fastrl.config.continuous import ContinuousConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.nets.critic import CriticMemory
from fastrl.nets.policy import Policy
from fastrl.saved import SavedKey
from fastrl.spec import MASK_KEY, Actions, Array, DiscreteActions, Observations

_CALLS_PER_ADAPTATION = 50
_ADAPTATION_FACTOR = 1.05
_MAX_WEIGHT_STD = 10.0  # Some distances are out of reach, as with one legal action.


@dataclass(slots=True)
class ActContext:
    """What the policy had when it chose, a row for each of `envs`."""

    envs: Array
    obs: Observations
    noise: Array | None
    env_steps: int


class ExplorationStrategy:
    saved: tuple[str, ...] = ()

    def __call__(self, action: Array, context: ActContext) -> Array:
        """The actions [N, width] to take instead. `action` is left as it is."""
        raise NotImplementedError

    def reset(self, envs: Array) -> None:
        """The next action of each of these environments is an episode's first."""


class RandomActions(ExplorationStrategy):
    """With the chance `epsilon(env_steps) ** exponents[env]`, any legal action is taken."""

    def __init__(
        self,
        actions: Actions,
        epsilon: Callable[[int], float],
        rng: np.random.Generator,
        exponents: Array | None = None,
    ) -> None:
        self._actions = actions
        self._epsilon = epsilon
        self._exponents = exponents
        self._rng = rng

    def __call__(self, action: Array, context: ActContext) -> Array:
        chance: float | Array = self._epsilon(context.env_steps)
        if not chance:
            return action
        draws = self._rng.random((len(action), 1))
        if draws.item(draws.argmin()) >= chance:  # Exponents are at least 1, so they only lower it.
            return action
        if self._exponents is not None:
            chance = chance ** self._exponents[context.envs]
        strays = draws < chance
        if not np.count_nonzero(strays):
            return action
        return np.where(strays, self._draw(action, context.obs), action)

    def _draw(self, like: Array, obs: Observations) -> Array:
        if not isinstance(self._actions, DiscreteActions):
            return 2 * self._rng.random(like.shape, np.float32) - 1
        scores = self._rng.random((len(like), *self._actions.sizes))
        if MASK_KEY in obs:
            scores += obs[MASK_KEY]
        return scores.argmax(1, keepdims=True)


class GaussianNoise(ExplorationStrategy):
    def __init__(self, std: float, rng: np.random.Generator) -> None:
        self._std = std
        self._rng = rng

    def __call__(self, action: Array, context: ActContext) -> Array:
        return _within_range(
            action + self._std * self._rng.standard_normal(action.shape, np.float32)
        )


class OrnsteinUhlenbeckNoise(ExplorationStrategy):
    """A random walk for each environment that is pulled towards 0, and restarts there."""

    saved_with_episodes = ("_walk",)

    def __init__(
        self, std: float, theta: float, shape: tuple[int, int], rng: np.random.Generator
    ) -> None:
        self._std = std
        self._theta = theta
        self._walk = np.zeros(shape, np.float32)
        self._rng = rng

    def __call__(self, action: Array, context: ActContext) -> Array:
        kick = self._std * self._rng.standard_normal(action.shape, np.float32)
        walk = self._walk[context.envs] = (1 - self._theta) * self._walk[context.envs] + kick
        return _within_range(action + walk)

    def reset(self, envs: Array) -> None:
        self._walk[envs] = 0


def _within_range(action: Array) -> Array:
    return np.minimum(np.maximum(action, -1), 1)


class ParameterNoise(ExplorationStrategy):
    """Acts with a perturbed copy of the policy (Plappert et al. 2018).

    The perturbation grows or shrinks until actions move by `distance`: the root mean square
    change of continuous ones, or the share of discrete ones that change. All environments use
    one direction, which is redrawn after as many episodes as there are environments.
    """

    saved = ("_perturbed", "_direction", "deviation", "_changes", "_episodes")

    def __init__(
        self, policy: Policy, distance: float, num_envs: int, rng: np.random.Generator
    ) -> None:
        self._policy = policy
        self._perturbed = copy.deepcopy(policy, {id(policy.inputs): policy.inputs})
        self._actor = Actor(self._perturbed)
        self._is_discrete = isinstance(policy.spec.actions, DiscreteActions)
        self._wanted = distance if self._is_discrete else distance**2
        self._num_envs = num_envs
        self._rng = rng
        self.deviation = distance / 10  # The standard deviation of the noise on each weight.
        self._changes: list[float] = []
        self._redraw()

    def __call__(self, action: Array, context: ActContext) -> Array:
        perturbed = self._actor.forward(context.obs, context.noise)[0]
        change = perturbed != action if self._is_discrete else np.square(perturbed - action)
        self._changes.append(float(change.sum() / change.size))
        if len(self._changes) == _CALLS_PER_ADAPTATION:
            too_far = np.mean(self._changes) > self._wanted
            self.deviation *= 1 / _ADAPTATION_FACTOR if too_far else _ADAPTATION_FACTOR
            self.deviation = min(self.deviation, _MAX_WEIGHT_STD)
            self._changes.clear()
            self._perturb()
        return perturbed

    def reset(self, envs: Array) -> None:
        self._episodes += len(envs)
        if self._episodes >= self._num_envs:
            self._redraw()

    def _redraw(self) -> None:
        self._episodes = 0
        self._direction = [
            self._policy.place.tensor(self._rng.standard_normal(weights.shape, np.float32))
            for weights in self._policy.parameters()
        ]
        self._perturb()

    @torch.no_grad()
    def _perturb(self) -> None:
        self._perturbed.load_state_dict(self._policy.state_dict())
        for weights, direction in zip(self._perturbed.parameters(), self._direction, strict=True):
            if weights.requires_grad:  # The frozen parts of an encoder stay as they are.
                weights.add_(direction, alpha=self.deviation)


class PerEpisodeChance(ExplorationStrategy):
    """Applies a strategy to whole episodes, each with this probability."""

    saved = ("_part", "_active")

    def __init__(
        self, part: ExplorationStrategy, probability: float, num_envs: int, rng: np.random.Generator
    ) -> None:
        self._part = part
        self._probability = probability
        self._rng = rng
        self._active = rng.random((num_envs, 1)) < probability

    def __call__(self, action: Array, context: ActContext) -> Array:
        return np.where(self._active[context.envs], self._part(action, context), action)

    def reset(self, envs: Array) -> None:
        self._active[envs] = self._rng.random((len(envs), 1)) < self._probability
        self._part.reset(envs)


def exploration_strategies(
    config: OffPolicyConfig, policy: Policy, rng: np.random.Generator, share: range | None = None
) -> list[ExplorationStrategy]:
    """In the order in which they apply. They serve this `share` of the run's envs, or all."""
    share = share or range(config.num_envs)
    actions, count = policy.spec.actions, len(share)
    parts: list[ExplorationStrategy] = []

    def use(part: ExplorationStrategy, probability: float = 1.0) -> None:
        parts.append(part if probability == 1 else PerEpisodeChance(part, probability, count, rng))

    if config.parameter_noise:
        perturbed = ParameterNoise(policy, config.parameter_noise, count, rng)
        use(perturbed, config.parameter_noise_probability)
    if isinstance(config, ContinuousConfig):
        if config.gaussian_noise:
            use(GaussianNoise(config.gaussian_noise, rng), config.gaussian_noise_probability)
        if config.ou_noise:
            shape = count, actions.width
            walk = OrnsteinUhlenbeckNoise(config.ou_noise, config.ou_theta, shape, rng)
            use(walk, config.ou_noise_probability)
    if config.epsilon_start or config.epsilon_end:
        spread = config.epsilon_spread
        exponents = np.linspace([1], [1 + spread], config.num_envs)[share] if spread else None
        use(RandomActions(actions, config.epsilon_at, rng, exponents), config.epsilon_probability)
    if warm_up := _warm_up_steps(config):
        use(RandomActions(actions, lambda env_steps: env_steps < warm_up, rng))
    return parts


def _warm_up_steps(config: OffPolicyConfig) -> int:
    return config.learning_starts if config.random_steps is None else config.random_steps


class ExploringActor(Actor):
    """Strays from its policy's actions by the run's strategies, which follow `env_steps()`."""

    saved = ("_rng", SavedKey("parts", attribute="_strategies"))
    extras: ClassVar[Extras] = {}  # The policy's log-probability is not that of the action taken.
    has_state = True

    def __init__(
        self,
        policy: Policy,
        rng: np.random.Generator,
        config: OffPolicyConfig,
        env_steps: Callable[[], int],
        share: range | None = None,
        critics: CriticMemory | None = None,
    ) -> None:
        """`share` says which of the run's environments it acts in, if not all."""
        super().__init__(policy, rng, critics)
        self._env_steps = env_steps
        self._samples = policy.takes_noise
        self._strategies = exploration_strategies(config, policy, rng, share)
        # Until then every action is random, and nothing else depends on the policy's.
        self._needs_policy_from = 0 if config.parameter_noise else _warm_up_steps(config)

    def act(self, env_ids: Array, obs: Observations) -> tuple[Array, Extras]:
        noise = self._next_noise(len(env_ids)) if self._samples else None
        extras: Extras = {}
        context = ActContext(env_ids, obs, noise, self._env_steps())
        if self._memory is not None:
            action, _, extras = self._memory.act(env_ids, obs, noise)
        elif context.env_steps >= self._needs_policy_from:
            action = self.forward(obs, noise)[0]
        else:
            action = self.policy.spec.zero_actions(len(env_ids))
        for strategy in self._strategies:
            action = strategy(action, context)
        return action, extras

    def reset(self, env_ids: Array) -> None:
        super().reset(env_ids)
        for strategy in self._strategies:
            strategy.reset(env_ids)
