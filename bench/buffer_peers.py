"""Each library's replay buffer behind the same two calls, used as its documentation shows.

`prepare` puts a step in the form that the library takes, and is not timed.
"""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import cpprb
import gymnasium
import numpy as np
import rlox
import tianshou.data
import torch
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer

ALPHA, BETA = 0.6, 0.4
BATCH_SIZE = 256

Step = dict[str, np.ndarray]  # The keywords of fastrl's add.


@dataclass(frozen=True)
class Peer:
    prepare: Callable[[Step], Callable[[], object]]  # Returns the call that adds the step.
    draw: Callable[[np.ndarray], object]  # Samples, and if it can, sets these priorities.


def _space(rows: np.ndarray) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(0, 1, rows.shape[1:], rows.dtype.type)


def fastrl_prioritized(capacity: int, example: Step, **options: Any) -> Peer:
    num_envs = len(example["reward"])
    buffer = PrioritizedReplayBuffer(capacity, num_envs=num_envs, alpha=ALPHA, seed=0, **options)

    def draw(priorities: np.ndarray) -> None:
        buffer.update_priorities(buffer.sample(BATCH_SIZE, beta=BETA).id, priorities)

    return Peer(lambda step: partial(buffer.add, **step), draw)


def fastrl_uniform(capacity: int, example: Step) -> Peer:
    buffer = ReplayBuffer(capacity, num_envs=len(example["reward"]), seed=0)
    return Peer(lambda step: partial(buffer.add, **step), lambda _: buffer.sample(BATCH_SIZE))


def _cpprb_fields(example: Step, *names: str) -> dict[str, Any]:
    return {
        name: {"shape": example[name].shape[1:] or 1, "dtype": example[name].dtype}
        for name in ("obs", "action", "reward", "terminated", *names)
    }


def _cpprb_add(buffer: Any, step: Step) -> Callable[[], object]:
    return partial(buffer.add, **{key: step[key] for key in step if key != "truncated"})


def cpprb_prioritized(capacity: int, example: Step) -> Peer:
    fields = _cpprb_fields(example, "next_obs")
    buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA)

    def draw(priorities: np.ndarray) -> None:
        buffer.update_priorities(buffer.sample(BATCH_SIZE, beta=BETA)["indexes"], priorities)

    return Peer(partial(_cpprb_add, buffer), draw)


def cpprb_uniform(capacity: int, example: Step) -> Peer:
    buffer = cpprb.ReplayBuffer(capacity, _cpprb_fields(example, "next_obs"))
    return Peer(partial(_cpprb_add, buffer), lambda _: buffer.sample(BATCH_SIZE))


def cpprb_frames(capacity: int, example: Step) -> Peer:
    """With its own sharing of frames, which wants the stack axis last."""

    def stack_last(step: Step) -> Step:
        return step | {key: np.moveaxis(step[key], 1, -1) for key in ("obs", "next_obs")}

    fields = _cpprb_fields(stack_last(example))
    buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")

    def add(step: Step) -> None:
        _cpprb_add(buffer, stack_last(step))()
        if step["terminated"].any():
            buffer.on_episode_end()

    return Peer(lambda step: partial(add, step), lambda _: buffer.sample(BATCH_SIZE))


def tianshou_prioritized(capacity: int, example: Step, **options: Any) -> Peer:
    buffer = tianshou.data.PrioritizedVectorReplayBuffer(
        capacity, len(example["reward"]), alpha=ALPHA, beta=BETA, **options
    )
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}

    def prepare(step: Step) -> Callable[[], object]:
        batch = tianshou.data.Batch({names.get(key, key): rows for key, rows in step.items()})
        return partial(buffer.add, batch)

    def draw(priorities: np.ndarray) -> None:
        buffer.update_weight(buffer.sample(BATCH_SIZE)[1], priorities)

    return Peer(prepare, draw)


def _import_torchrl_data() -> Any:
    """TorchRL's sum tree is in an extension that is built for one version of torch.

    Under another, an autograd symbol that its buffers never call is missing. Binding symbols on
    first use lets the extension load all the same.
    """
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        importlib.import_module("torchrl._torchrl")
    finally:
        sys.setdlopenflags(flags)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    return importlib.import_module("torchrl.data")


torchrl_data = _import_torchrl_data()


def torchrl_prioritized(capacity: int, example: Step) -> Peer:
    storage = torchrl_data.LazyTensorStorage(capacity)
    buffer = torchrl_data.PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)

    def prepare(step: Step) -> Callable[[], object]:
        tensors = {key: torch.from_numpy(rows) for key, rows in step.items()}
        return partial(buffer.extend, TensorDict(tensors, batch_size=len(example["reward"])))

    def draw(priorities: np.ndarray) -> None:
        _, info = buffer.sample(BATCH_SIZE, return_info=True)
        buffer.update_priority(info["index"], torch.from_numpy(priorities))

    return Peer(prepare, draw)


def rlox_prioritized(capacity: int, example: Step) -> Peer:
    """It takes one row a call, and priorities as float64."""
    sizes = example["obs"].shape[1], example["action"].shape[1]
    buffer = rlox.PrioritizedReplayBuffer(capacity, *sizes, alpha=ALPHA, beta=BETA)
    seeds = count()

    def add(rows: list[tuple[Any, ...]]) -> None:
        for row in rows:
            buffer.push(*row)

    def prepare(step: Step) -> Callable[[], object]:
        scalars = (step[key].tolist() for key in ("reward", "terminated", "truncated"))
        rows = zip(step["obs"], step["action"], *scalars, step["next_obs"], strict=True)
        return partial(add, list(rows))

    def draw(priorities: np.ndarray) -> None:
        batch = buffer.sample(BATCH_SIZE, next(seeds))
        buffer.update_priorities(batch["indices"], priorities.astype(np.float64))

    return Peer(prepare, draw)


def sb3_uniform(capacity: int, example: Step) -> Peer:
    num_envs = len(example["reward"])
    spaces = _space(example["obs"]), _space(example["action"])
    buffer = sb3.ReplayBuffer(capacity, *spaces, device="cpu", n_envs=num_envs)

    def prepare(step: Step) -> Callable[[], object]:
        arrays = (step[key] for key in ("obs", "next_obs", "action", "reward"))
        infos = [{"TimeLimit.truncated": truncated} for truncated in step["truncated"].tolist()]
        return partial(buffer.add, *arrays, step["terminated"] | step["truncated"], infos)

    return Peer(prepare, lambda _: buffer.sample(BATCH_SIZE))


def fastrl_sequences(count: int, length: int, capacity: int, example: Step) -> Peer:
    buffer = ReplayBuffer(capacity, num_envs=len(example["reward"]), seed=0)
    return Peer(
        lambda step: partial(buffer.add, **step),
        lambda _: buffer.sample_sequences(count, length, to="cpu"),
    )


def torchrl_slices(count: int, length: int, capacity: int, example: Step, **options: Any) -> Peer:
    """Its storage has an axis for the envs and one for time, along which slices run."""
    storage = torchrl_data.LazyTensorStorage(capacity, ndim=2)
    sampler = torchrl_data.SliceSampler(slice_len=length, end_key="done", **options)
    buffer = torchrl_data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=count * length)

    def prepare(step: Step) -> Callable[[], object]:
        step = step | {"done": (step["terminated"] | step["truncated"])[:, None]}
        tensors = {key: torch.from_numpy(rows)[:, None] for key, rows in step.items()}
        return partial(buffer.extend, TensorDict(tensors, batch_size=(len(step["reward"]), 1)))

    return Peer(prepare, lambda _: buffer.sample())
