"""Replay and rollout buffers. Importing them loads NumPy and the extensions, and nothing else."""

from fastrl.buffers.batch import Batch, SequenceBatch
from fastrl.buffers.hindsight import HindsightReplayBuffer
from fastrl.buffers.prioritized import PrioritizedReplayBuffer
from fastrl.buffers.replay import ReplayBuffer
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.buffers.sum_tree import SumTree

__all__ = [
    "Batch",
    "HindsightReplayBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
    "SequenceBatch",
    "SumTree",
]
