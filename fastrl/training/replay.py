"""Makes a run's replay buffer, on the host or the GPU, and the sampler that suits it."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from fastrl.buffers.memory import require_memory
from fastrl.collect.collector import TransitionWriter
from fastrl.collect.memory import memory_extras
from fastrl.collect.synchronous import add_step, shaped_reward
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.cuda.devices import Device
from fastrl.cuda.placement import OnDevice, Placement
from fastrl.datasets.dataset import Dataset
from fastrl.envs import Step
from fastrl.envs.simulator import GoalReward
from fastrl.errors import UsageError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.normalizer import BatchRewardScaler
from fastrl.spec import GOAL_KEYS, Array, EnvSpec
from fastrl.training.batch_samplers import (
    BatchSampler,
    DeviceSampler,
    PrefetchingSampler,
    blank_batch,
)
from fastrl.training.normalizers import Normalizers, ReturnScaler
from fastrl.training.seed_streams import SeedStream
from fastrl.training.sequence_sampler import SequenceSampler

_MakeBuffer: TypeAlias = Callable[..., ReplayBuffer]  # From a capacity, and a GPU if it is on one.

_ROW_BYTES = 64  # A generous figure for a transition's reward, flags, links and priority.
_CHUNK_BYTES = 1 << 22

logger = logging.getLogger(__name__)


class EnvFacts(NamedTuple):
    name: str
    spec: EnvSpec
    goal_reward: Callable[[], GoalReward | None] = lambda: None
    transitions_per_step: int = 1  # At most.


def make_sampler(
    config: OffPolicyConfig,
    envs: EnvFacts,
    goal_reward: GoalReward | None,
    place: Placement,
    dataset: Dataset | None,
) -> BatchSampler:
    """Its buffer starts out with `dataset`."""
    stored = 0 if dataset is None else len(dataset)
    if stored > config.buffer_size:
        raise UsageError(
            f"prefill has {stored:,} steps, and buffer_size is {config.buffer_size:,}; raise that"
        )
    # A short run need not ask for memory that it can never fill.
    collected = config.steps * envs.transitions_per_step + config.num_envs * config.window
    needed = min(config.buffer_size, stored + collected)
    rows, copies = config.batch_size, 2
    if sequencing := config.sequencing:
        rows, copies = sequencing.per_batch(rows) * sequencing.steps, 3
    require_memory(copies * rows * envs.spec.nbytes, f"a batch of {rows:,}")
    make_buffer = partial(_make_buffer, config, envs, goal_reward)
    sampler = _empty_sampler(config, envs.spec, make_buffer, place, needed)
    reward = sampler.transitions.reward
    if config.normalize_reward and config.return_support:
        sampler.writer = sampler.reward_scaler = ReturnScaler(config, sampler.writer, reward, place)
    elif config.normalize_reward:
        sampler.reward_scaler = BatchRewardScaler(reward)
    if dataset is not None:
        fill(sampler.writer, dataset, config)
    return sampler


def _empty_sampler(
    config: OffPolicyConfig, spec: EnvSpec, make: _MakeBuffer, place: Placement, needed: int
) -> BatchSampler:
    if config.sequencing:
        return SequenceSampler(config, _as_large_as_fits(make, config, needed), spec, place)
    batch = blank_batch(spec, config)
    if not isinstance(place, OnDevice):
        return BatchSampler(config, _as_large_as_fits(make, config, needed), batch)
    if not config.her:  # Its rewards come from a NumPy function.
        each = spec.nbytes // spec.history + 2 * spec.zero_actions().nbytes + _ROW_BYTES
        # Resuming takes over the stored buffer's capacity, which may be the whole buffer_size.
        if not place.gpu.why_no_kernels and config.buffer_size * each <= place.room_for_data():
            with suppress(MemoryError):
                return DeviceSampler(config, make(needed, place.gpu), batch, place)
        no_room = f"{place.device} has no room for buffer_size {config.buffer_size:,}"
        logger.warning(
            "The replay buffer stays on the host, because %s.", place.gpu.why_no_kernels or no_room
        )
    return PrefetchingSampler(config, _as_large_as_fits(make, config, needed), batch, place)


def _as_large_as_fits(make: _MakeBuffer, config: OffPolicyConfig, needed: int) -> ReplayBuffer:
    """The host's memory is only taken as it fills, and the run may be extended."""
    try:
        return make(config.buffer_size)
    except MemoryError:
        return make(needed)


def _make_buffer(
    config: OffPolicyConfig,
    envs: EnvFacts,
    reward: GoalReward | None,
    capacity: int,
    device: Device | str = "cpu",
) -> ReplayBuffer:
    spec = envs.spec
    action = spec.zero_actions()
    options: dict[str, Any] = {
        "num_envs": config.num_envs,
        "n_step": config.window,  # A sequence is only drawn once it is whole.
        "gamma": config.gamma,
        "frame_stack": dict.fromkeys(spec.fields, spec.history),
        "schema": {
            "obs": spec.zeros(),
            "action": action,
            "extras": memory_extras(config.sequencing, np.float16),
            "next_extras": {"action": action} if config.learns_next_action else {},
        },
        "seed": SeedStream.REPLAY.seed(config.seed),
        "device": device,
    }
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


def _hindsight_reward(envs: EnvFacts, given: GoalReward | None) -> GoalReward:
    if not envs.spec.has_goals:
        raise UsageError(
            f"her needs observations with an {' and a '.join(GOAL_KEYS)} of one shape and dtype, "
            f"but {envs.name} has {list(envs.spec.fields)}"
        )
    reward = given or envs.goal_reward()
    if reward is None:
        raise UsageError(
            f"her must work out rewards for other goals, and {envs.name} has no compute_reward "
            "that can be reached; give a function of (achieved, desired) in "
            "--goal-reward module:name or goal_reward="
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


def _chunks(dataset: Dataset) -> Iterator[Array]:
    """All steps in order, so few at a time that their stacked observations stay small."""
    size = max(1, _CHUNK_BYTES // (dataset.spec.nbytes + 64))
    for first in range(0, len(dataset), size):
        yield np.arange(first, min(first + size, len(dataset)))


def standardize_by(normalizers: Normalizers, dataset: Dataset) -> None:
    if normalizers.inputs:
        for steps in _chunks(dataset):
            normalizers.observe(dataset.observed(steps))


def fill(buffer: TransitionWriter, dataset: Dataset, config: OffPolicyConfig) -> None:
    """As if env 0 had played all the episodes."""
    action = ActionMapping(dataset.spec.actions).from_env(dataset.action)
    is_last, terminated = dataset.is_last, dataset.terminated
    truncated, is_kept = is_last & ~terminated, np.ones(len(dataset), bool)
    if config.learns_next_action:
        # No action follows a time limit, so its step only lends its own to the step before.
        is_kept, truncated = ~truncated, np.roll(truncated, -1) & ~is_last
        if not is_kept.any():
            raise UsageError("sarsa needs the action after each step, and the dataset has none")
    for steps in _chunks(dataset):
        after = dataset.observed(steps, after=True)
        step = Step(
            after, dataset.reward[steps], terminated[steps], truncated[steps], is_kept[steps]
        )
        next_action = action.take(steps + 1, axis=0, mode="clip")
        envs = np.zeros(len(steps), np.int64)
        add_step(buffer, config, dataset.observed(steps), action[steps], step, next_action, envs)
