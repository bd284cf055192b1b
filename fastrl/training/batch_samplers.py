"""How batches get from a replay buffer to a learner, wherever each of the two is."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer
from fastrl.buffers.batch import map_arrays
from fastrl.collect.collector import TransitionWriter
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.cuda.placement import OnDevice
from fastrl.engine import StepWrapper, Update
from fastrl.nets.normalizer import BatchRewardScaler
from fastrl.optim import Knobs
from fastrl.spec import Array, EnvSpec
from fastrl.training.normalizers import ReturnScaler


def blank_batch(spec: EnvSpec, config: OffPolicyConfig) -> Batch:
    size = config.batch_size
    return Batch(
        obs=spec.zeros(size),
        action=spec.zero_actions(size),
        reward=np.zeros(size, np.float32),
        next_obs=spec.zeros(size),
        discount=np.zeros(size, np.float32),
        weight=np.ones(size, np.float32),
        id=np.zeros(size, np.int64),
        next_extras={"action": spec.zero_actions(size)} if config.learns_next_action else {},
    )


class BatchSampler:
    """The buffer and the learner are both on the host."""

    wrapper: StepWrapper | None = None  # What the learner's compiled steps must be enclosed in.
    reward_scaler: BatchRewardScaler | ReturnScaler | None = None

    def __init__(self, config: OffPolicyConfig, buffer: ReplayBuffer, batch: Batch) -> None:
        self.buffer = buffer
        self.writer: TransitionWriter = buffer
        self._config = config
        self._batch = batch
        self._td_error = np.zeros(config.batch_size, np.float32)
        self._tensors = tensors = map_arrays(batch, self._tensor_for)
        self.transitions = Transitions(
            obs=tensors.obs,
            action=tensors.action,
            reward=tensors.reward,
            next_obs=tensors.next_obs,
            discount=tensors.discount,
            weight=tensors.weight,
            next_action=tensors.next_extras.get("action"),
            td_error=self._tensor_for(self._td_error),
        )

    def _tensor_for(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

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


class PrefetchingSampler(BatchSampler):
    """The host draws and stages the next batch while the GPU learns from this one.

    So within a burst, priorities are written back one batch late.
    """

    def __init__(
        self, config: OffPolicyConfig, buffer: ReplayBuffer, batch: Batch, place: OnDevice
    ) -> None:
        self._place = place
        self._sends: list[Callable[[], None]] = []
        super().__init__(config, buffer, batch)

    def _tensor_for(self, array: Array) -> Tensor:
        feed = self._place.feed(array)
        if array is not self._td_error and array is not self._batch.id:
            self._sends.append(feed.send)
        return feed.tensor

    def feed(self, update: Callable[[], None], times: int, env_steps: int) -> None:
        buffer, batch, size = self.buffer, self._batch, self._config.batch_size
        if not isinstance(buffer, PrioritizedReplayBuffer):
            super().feed(partial(self._send_and, update), times, env_steps)
            return
        unwritten = []
        for left in reversed(range(times)):
            buffer.sample(size, beta=self._config.beta_at(env_steps), out=batch)
            self._send_and(update)
            unwritten.append((batch.id.copy(), self._place.read_later(self.transitions.td_error)))
            while len(unwritten) > min(left, 1):
                ids, td_error = unwritten.pop(0)
                buffer.update_priorities(ids, td_error())

    def _send_and(self, update: Callable[[], None]) -> None:
        for send in self._sends:
            send()
        update()


class DeviceSampler(BatchSampler):
    """The buffer is on the learner's GPU, and each compiled step draws its own batch there."""

    def __init__(
        self, config: OffPolicyConfig, buffer: ReplayBuffer, batch: Batch, place: OnDevice
    ) -> None:
        self._place = place
        super().__init__(config, buffer, batch)
        place.deferred_checks.append(buffer.check)
        self.wrapper = self._draw_and_write_back
        self.writer = self._locked = _LockedWriter(buffer)
        self._knobs = Knobs(place, beta=config.priority_beta)
        self._beta = self._knobs.beta

    def _tensor_for(self, array: Array) -> Tensor:
        return self._place.tensor(array)

    def _draw_and_write_back(self, step: Update) -> None:
        buffer, batch, size = self.buffer, self._tensors, self._config.batch_size
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.sample(size, beta=self._beta, out=batch)
            step()
            buffer.update_priorities(batch.id, self.transitions.td_error)
        else:
            buffer.sample(size, out=batch)
            step()

    def feed(self, update: Callable[[], None], times: int, env_steps: int) -> None:
        if isinstance(self.buffer, PrioritizedReplayBuffer):
            self._knobs.set("beta", self._config.beta_at(env_steps))
        for _ in range(times):
            with self._locked.lock:
                update()


class _LockedWriter:
    """An `add` is several launches, and a graph must not be replayed between them."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self.lock = threading.Lock()

    def add(self, **step: Any) -> None:
        with self.lock:
            self._buffer.add(**step)
