"""Draws the sequences that an off-policy learner with memory learns from (Kapturowski et al. 2019).

They begin at an episode's first step, and then every half of their length, from the state that
was stored there. Were any step a beginning, an episode's first steps would hardly be seen.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer, SequenceBatch
from fastrl.collect.memory import memory_extras
from fastrl.config.memory import Sequencing
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.cuda.placement import Placement
from fastrl.nets.recall import Recall, Recalled
from fastrl.spec import Array, EnvSpec
from fastrl.training.batch_samplers import BatchSampler

_SHARE_OF_LARGEST = 0.9  # In a sequence's priority. The rest is the mean of its errors.


def sequence_priorities(td_error: Array, is_learned: Array) -> Array:
    """[B, L], [B, L] -> [B]."""
    errors = np.where(is_learned, td_error, 0)
    mean = errors.sum(1) / np.maximum(is_learned.sum(1), 1)
    return _SHARE_OF_LARGEST * errors.max(1) + (1 - _SHARE_OF_LARGEST) * mean


class SequenceSampler(BatchSampler):
    """The buffer is on the host, and the learner anywhere."""

    def __init__(
        self, config: OffPolicyConfig, buffer: ReplayBuffer, spec: EnvSpec, place: Placement
    ) -> None:
        assert config.sequencing
        self._sequencing = sequencing = config.sequencing
        buffer._space_starts(max(1, sequencing.length // 2))
        self.buffer = self.writer = buffer
        self._config, self._place = config, place
        self._sends: list[Callable[[], None]] = []
        count, steps = sequencing.per_batch(config.batch_size), sequencing.steps
        self._drawn = drawn = _blank_sequences(spec, sequencing, count)
        self._state = np.zeros((count, *sequencing.state_shape), np.float32)
        self._is_learned = np.zeros((count, steps), bool)
        # Memory reaches what the first step led to only through what that step began with.
        self._all_obs = spec.zeros(count, steps + 1)

        state, is_first = self._fed(self._state), self._fed(np.zeros((count, steps + 1), bool))
        obs = {key: self._rows(values) for key, values in drawn.obs.items()}
        all_obs = {key: self._rows(values) for key, values in self._all_obs.items()}
        self.transitions = Transitions(
            obs=Recalled(obs, Recall(state, is_first[:, :-1])),
            next_obs=Recalled(all_obs, Recall(state, is_first, skipped=1)),
            action=self._rows(drawn.action),
            reward=self._rows(drawn.reward),
            discount=self._rows(drawn.discount),
            weight=self._rows(drawn.weight),
            td_error=place.tensor(np.zeros(count * steps, np.float32)),
            is_real=self._fed(drawn.mask),
            is_learned=self._fed(self._is_learned),
        )

    def feed(self, update: Callable[[], None], times: int, env_steps: int) -> None:
        buffer, drawn = self.buffer, self._drawn
        count, steps = drawn.mask.shape
        for _ in range(times):
            if not isinstance(buffer, PrioritizedReplayBuffer):
                buffer.sample_sequences(count, steps, out=drawn)
                self._send_and(update)
                continue
            buffer.sample_sequences(count, steps, beta=self._config.beta_at(env_steps), out=drawn)
            self._send_and(update)
            td_error = self._place.read(self.transitions.td_error).reshape(count, steps)
            buffer.update_priorities(
                drawn.id[:, 0], sequence_priorities(td_error, self._is_learned)
            )

    def _send_and(self, update: Callable[[], None]) -> None:
        drawn, burn_in = self._drawn, self._sequencing.burn_in
        self._state[:] = drawn.extras["state"][:, 0]
        self._is_learned[:] = drawn.mask
        # An episode's first state is exact, and so needs no renewing.
        self._is_learned[:, :burn_in] &= drawn.extras["is_first"][:, :1]
        for key, values in self._all_obs.items():
            values[:, 0], values[:, 1:] = drawn.obs[key][:, 0], drawn.next_obs[key]
        for send in self._sends:
            send()
        update()

    def _fed(self, array: Array) -> Tensor:
        feed = self._place.feed(array)
        self._sends.append(feed.send)
        return feed.tensor

    def _rows(self, array: Array) -> Tensor:
        return self._fed(array).flatten(0, 1)


def _blank_sequences(spec: EnvSpec, sequencing: Sequencing, count: int) -> SequenceBatch:
    shape = count, sequencing.steps
    extras = memory_extras(sequencing, np.float16).items()
    scalars: dict[str, Any] = {
        **{name: np.zeros(shape, np.float32) for name in ("reward", "discount", "weight")},
        **{name: np.zeros(shape, bool) for name in ("terminated", "truncated", "mask")},
    }
    return SequenceBatch(
        obs=spec.zeros(*shape),
        action=spec.zero_actions(*shape),
        next_obs=spec.zeros(*shape),
        id=np.zeros(shape, np.int64),
        extras={name: np.zeros(shape + row.shape, row.dtype) for name, row in extras},
        **scalars,
    )
