"""Puts a dataset into a replay buffer, and into a policy's statistics."""

from collections.abc import Iterator

import numpy as np

from fastrl.buffers import ReplayBuffer
from fastrl.collect.transitions import add_step
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.datasets.dataset import Dataset
from fastrl.envs import Step
from fastrl.errors import UsageError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.policy import Policy
from fastrl.spec import Array

_CHUNK_BYTES = 1 << 22


def _chunks(dataset: Dataset) -> Iterator[Array]:
    """All steps in order, so few at a time that their stacked observations stay small."""
    size = max(1, _CHUNK_BYTES // (dataset.spec.nbytes + 64))
    for first in range(0, len(dataset), size):
        yield np.arange(first, min(first + size, len(dataset)))


def standardize_by(policy: Policy, dataset: Dataset) -> None:
    if policy.inputs.normalizer is not None:
        for steps in _chunks(dataset):
            policy.inputs.observe(dataset.observed(steps))


def fill(buffer: ReplayBuffer, dataset: Dataset, config: OffPolicyConfig) -> None:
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
