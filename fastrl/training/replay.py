"""A run's replay buffer, and the batch through which its learner reads it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from fastrl.algorithms.temporal_difference import Transitions
from fastrl.buffers import Batch, HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from fastrl.buffers.memory import require_memory
from fastrl.collect.transitions import shaped_reward
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.envs import Envs
from fastrl.errors import UsageError
from fastrl.nets.inputs import as_tensors
from fastrl.spec import GOAL_KEYS, Array
from fastrl.training.seeds import Stream

# Achieved goals [B, G], desired goals [B, G] -> rewards [B]
GoalReward: TypeAlias = Callable[[Array, Array], Array]


class Replay:
    def __init__(self, config: OffPolicyConfig, envs: Envs, goal_reward: GoalReward | None) -> None:
        self._config = config
        self.buffer = _make_buffer(config, envs, goal_reward)
        spec, size = envs.spec, config.batch_size
        require_memory(2 * size * spec.nbytes, f"a batch of {size:,}")
        next_extras = {"action": spec.zero_actions(size)} if config.learns_next_action else {}
        self._batch = batch = Batch(
            obs=spec.zeros(size),
            action=spec.zero_actions(size),
            reward=np.zeros(size, np.float32),
            next_obs=spec.zeros(size),
            discount=np.zeros(size, np.float32),
            weight=np.ones(size, np.float32),
            id=np.zeros(size, np.int64),
            next_extras=next_extras,
        )
        self._td_error = np.zeros(size, np.float32)
        self.transitions = Transitions(
            obs=as_tensors(batch.obs),
            action=torch.from_numpy(batch.action),
            reward=torch.from_numpy(batch.reward),
            next_obs=as_tensors(batch.next_obs),
            discount=torch.from_numpy(batch.discount),
            weight=torch.from_numpy(batch.weight),
            next_action=as_tensors(next_extras).get("action"),
            td_error=torch.from_numpy(self._td_error),
        )

    def feed(self, update: Callable[[], None], times: int, env_steps: int) -> None:
        """Calls `update` this many times, each with a new batch in `transitions`."""
        buffer, batch, size = self.buffer, self._batch, self._config.batch_size
        if isinstance(buffer, PrioritizedReplayBuffer):
            beta = self._config.beta_at(env_steps)
            for _ in range(times):
                buffer.sample(size, beta=beta, out=batch)
                update()
                buffer.update_priorities(batch.id, self._td_error)
        else:
            for _ in range(times):
                buffer.sample(size, out=batch)
                update()


def _make_buffer(config: OffPolicyConfig, envs: Envs, reward: GoalReward | None) -> ReplayBuffer:
    spec = envs.spec
    action = spec.zero_actions()
    options: dict[str, Any] = {
        "num_envs": config.num_envs,
        "n_step": config.n_step,
        "gamma": config.gamma,
        "frame_stack": dict.fromkeys(spec.fields, spec.history),
        "schema": {
            "obs": spec.zeros(),
            "action": action,
            "next_extras": {"action": action} if config.learns_next_action else {},
        },
        "seed": Stream.REPLAY.seed(config.seed),
    }
    # A short run need not ask for memory that it can never fill.
    capacity = min(config.buffer_size, config.steps + config.num_envs * config.n_step)
    if config.her:
        pay = _hindsight_reward(envs, reward)
        return HindsightReplayBuffer(
            capacity,
            reward_fn=lambda achieved, desired: shaped_reward(pay(achieved, desired), config),
            terminated_fn=partial(_is_reached, pay) if config.goal_terminates else None,
            strategy=config.her,
            relabel_probability=config.her_probability,
            **options,
        )
    if config.replay == "prioritized":
        return PrioritizedReplayBuffer(capacity, alpha=config.priority_alpha, **options)
    return ReplayBuffer(capacity, **options)


def _is_reached(reward: GoalReward, achieved: Array, desired: Array) -> Array:
    return reward(achieved, desired) >= reward(desired, desired)


def _hindsight_reward(envs: Envs, given: GoalReward | None) -> GoalReward:
    if not envs.spec.has_goals:
        raise UsageError(
            f"her needs observations with an {' and a '.join(GOAL_KEYS)} of one shape and dtype, "
            f"but {envs.name} has {list(envs.spec.fields)}"
        )
    reward = given or envs.goal_reward()
    if reward is None:
        raise UsageError(
            f"her must work out rewards for other goals, and {envs.name} has no compute_reward; "
            "give a function of (achieved, desired) in --goal-reward module:name or goal_reward="
        )
    field = envs.spec.fields[GOAL_KEYS[0]]
    rows = math.prod(field.shape) + 1  # So that a sum over the wrong axis shows.
    goals = np.zeros((rows, *field.shape), field.dtype)
    try:
        np.asarray(reward(goals, goals), np.float32).reshape(rows)
    except Exception as error:
        raise UsageError(
            f"the goal reward must map two arrays {goals.shape} to {rows} rewards, but: {error!r}"
        ) from error

    def checked(achieved: Array, desired: Array) -> Array:
        rewards = np.asarray(reward(achieved, desired), np.float32).ravel()
        if not np.isfinite(rewards).all():
            row = np.isfinite(rewards).argmin()
            raise FloatingPointError(
                f"the goal reward is {rewards[row]} for achieving {achieved[row]} of {desired[row]}"
            )
        return rewards

    return checked
