"""Feeds a replay buffer with the steps of an exploring policy."""

import numpy as np

from fastrl.buffers import ReplayBuffer
from fastrl.collect.actor import make_actor
from fastrl.collect.exploration import Decision, exploration_parts
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.envs import Envs
from fastrl.nets.policy import Policy
from fastrl.spec import Array, Observations


def shaped_reward(reward: Array, config: OffPolicyConfig) -> Array:
    if config.reward_clip is not None:
        reward = np.clip(reward, -config.reward_clip, config.reward_clip)
    return reward if config.reward_scale == 1 else reward * config.reward_scale


class TransitionCollector:
    """Chooses each action as soon as its observation is there, so SARSA can store the two."""

    def __init__(
        self, envs: Envs, policy: Policy, config: OffPolicyConfig, rng: np.random.Generator
    ) -> None:
        self._envs = envs
        self._policy = policy
        self._config = config
        self._rng = rng
        self._actor = make_actor(policy)
        self._parts = exploration_parts(config, policy, rng)
        self._all_envs = np.arange(envs.num_envs)
        self._obs = envs.reset()
        self._action = self._choose(self._obs)

    def collect(self, out: ReplayBuffer) -> None:
        """Takes one step in every environment."""
        envs, config, obs, action = self._envs, self._config, self._obs, self._action
        steps_before = envs.steps
        step = envs.step(self._policy.mapping.in_env_units(action))
        if envs.steps - steps_before < envs.num_envs:
            for part in self._parts:
                part.begin_episodes(np.flatnonzero(~step.valid))
        self._policy.inputs.observe(obs, step.valid)
        self._obs, self._action = step.obs, self._choose(step.obs)
        out.add(
            obs=obs,
            action=action,
            reward=shaped_reward(step.reward, config),
            next_obs=step.obs,
            terminated=step.terminated,
            truncated=step.truncated,
            valid=step.valid,
            next_extras={"action": self._action} if config.learns_next_action else None,
        )

    def _choose(self, obs: Observations) -> Array:
        noise = self._policy.draw_noise(self._rng, self._envs.num_envs)
        action = self._actor(obs, noise)[0]
        decision = Decision(self._all_envs, obs, noise, self._envs.steps)
        for part in self._parts:
            action = part(action, decision)
        return action
