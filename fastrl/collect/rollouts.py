"""Fills rollouts with a policy's own samples."""

import numpy as np

from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.actor import make_actor
from fastrl.envs import Envs
from fastrl.nets.policy import Policy
from fastrl.spec import EnvSpec, Observations


def empty_rollout(spec: EnvSpec, horizon: int, num_envs: int) -> RolloutBuffer:
    numbers, flags = np.zeros(num_envs, np.float32), np.zeros(num_envs, bool)
    example = {
        "obs": spec.zeros(num_envs),
        "action": spec.zero_actions(num_envs),
        "log_prob": numbers,
        "reward": numbers,
        "terminated": flags,
        "truncated": flags,
        "valid": flags,
    }
    return RolloutBuffer(horizon, num_envs, example=example)


class RolloutCollector:
    def __init__(self, envs: Envs, policy: Policy, rng: np.random.Generator) -> None:
        self._envs = envs
        self._policy = policy
        self._actor = make_actor(policy)
        self._rng = rng
        self._obs = envs.reset()

    def collect(self, out: RolloutBuffer) -> Observations:
        """Refills the rollout. Gives the observations that its last step led to."""
        envs, actor, obs = self._envs, self._actor, self._obs
        in_env_units = self._policy.mapping.in_env_units
        noises = self._policy.draw_noise(self._rng, out.horizon, out.num_envs)
        assert noises is not None
        out.clear()
        for noise in noises:
            action, log_prob = actor(obs, noise)
            next_obs, reward, terminated, truncated, valid = envs.step(in_env_units(action))
            out.add(
                obs=obs,
                action=action,
                log_prob=log_prob,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                valid=valid,
            )
            obs = next_obs
        self._obs = obs
        return obs
