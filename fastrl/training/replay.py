"""A run's replay buffer, and the batch through which its learner reads it."""

from collections.abc import Callable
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
from fastrl.spec import Array
from fastrl.training.seeds import Stream

# Achieved goals [B, G], desired goals [B, G] -> rewards [B]
GoalReward: TypeAlias = Callable[[Array, Array], Array]

_GOAL_KEYS = "achieved_goal", "desired_goal"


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
        return HindsightReplayBuffer(
            capacity,
            reward_fn=_hindsight_reward(config, envs, reward),
            strategy=config.her,
            relabel_probability=config.her_probability,
            **options,
        )
    if config.replay == "prioritized":
        return PrioritizedReplayBuffer(capacity, alpha=config.priority_alpha, **options)
    return ReplayBuffer(capacity, **options)


def _hindsight_reward(config: OffPolicyConfig, envs: Envs, given: GoalReward | None) -> GoalReward:
    achieved, desired = (envs.spec.fields.get(key) for key in _GOAL_KEYS)
    if achieved is None or achieved != desired:
        raise UsageError(
            f"her needs observations with an {' and a '.join(_GOAL_KEYS)} of one shape and dtype, "
            f"but {envs.name} has {list(envs.spec.fields)}"
        )
    reward = given or envs.goal_reward()
    if reward is None:
        raise UsageError(
            f"her must work out rewards for other goals, and {envs.name} has no compute_reward; "
            "give a function of (achieved, desired) in --goal-reward module:name or goal_reward="
        )
    goals = np.zeros((2, *achieved.shape), achieved.dtype)
    try:
        np.asarray(reward(goals, goals), np.float32).reshape(2)
    except Exception as error:
        raise UsageError(
            f"the goal reward must map two arrays {goals.shape} to 2 rewards, but: {error!r}"
        ) from error
    return lambda achieved, desired: shaped_reward(np.asarray(reward(achieved, desired)), config)
