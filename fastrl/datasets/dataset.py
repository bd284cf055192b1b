"""Episodes in memory, whatever file or environment they came from."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastrl.spec import MASK_KEY, Array, EnvSpec, Observations


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """N steps of E episodes, end to end. An episode has one more observation than steps."""

    spec: EnvSpec
    lengths: Array  # [E], none of them 0.
    obs: Observations  # [N + E, ...], with any action mask, and never stacked into a history.
    action: Array  # [N, ...], as the environment got them, but a Dict or Tuple as a flat row.
    reward: Array
    terminated: Array  # An episode whose last step is not terminated was cut short.
    log_prob: Array | None = None  # Of each action, under the policy that chose it.

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps in {len(self.lengths):,} episodes>"

    @property
    def returns(self) -> Array:
        """[E]."""
        return np.add.reduceat(self.reward.astype(float), self.lengths.cumsum() - self.lengths)

    @cached_property
    def episode(self) -> Array:
        """[N]: which one each step is in."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def is_last(self) -> Array:
        """[N]: whether a step ends its episode."""
        return np.diff(self.episode, append=-1) != 0

    def observed(self, steps: Array, *, after: bool = False) -> Observations:
        """What a policy is shown before each of these steps, or after it."""
        episode = self.episode[steps]
        newest = rows = steps + episode + after
        if self.spec.history > 1:
            recent = newest[:, None] + np.arange(1 - self.spec.history, 1)
            rows = np.maximum(recent, self._first_rows[episode, None])
        return {key: obs[newest if key == MASK_KEY else rows] for key, obs in self.obs.items()}

    def checksum(self) -> int:
        crc = 0
        observed = (self.obs[key] for key in sorted(self.obs))
        for array in self.lengths, *observed, self.action, self.reward, self.terminated:
            crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
        return crc

    @cached_property
    def _first_rows(self) -> Array:
        return (self.lengths + 1).cumsum() - (self.lengths + 1)


def joined(parts: Sequence[Dataset]) -> Dataset:
    """Log-probabilities are kept if all parts have them."""
    log_probs = [part.log_prob for part in parts if part.log_prob is not None]
    return replace(
        parts[0],
        lengths=np.concatenate([part.lengths for part in parts]),
        obs={key: np.concatenate([part.obs[key] for part in parts]) for key in parts[0].obs},
        action=np.concatenate([part.action for part in parts]),
        reward=np.concatenate([part.reward for part in parts]),
        terminated=np.concatenate([part.terminated for part in parts]),
        log_prob=np.concatenate(log_probs) if len(log_probs) == len(parts) else None,
    )
