"""Settings of a policy with memory, and what follows from them."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fastrl.config.settings import setting, settings_of, value_unless_redeclared
from fastrl.errors import UsageError

MemoryKind: TypeAlias = Literal["none", "gru", "lstm"]

MAX_MEMORY_SIZE = 4096
MAX_SEQUENCE_LENGTH = 4096
STATE_PARTS = {"none": 0, "gru": 1, "lstm": 2}  # Vectors of `memory_size` in a cell's state.
_USUAL_SIZE, _USUAL_LENGTH = 64, 32


@dataclass(frozen=True, kw_only=True)
class Sequencing:
    """How a run with memory cuts experience into sequences, and what it stores to begin each."""

    kind: MemoryKind
    size: int
    networks: int  # That have a cell of their own: the policy, and then each critic.
    length: int  # The steps that are learned from.
    burn_in: int = 0  # More steps before those, which only renew the stored state.

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.networks, STATE_PARTS[self.kind] * self.size

    @property
    def steps(self) -> int:
        return self.burn_in + self.length

    def per_batch(self, samples: int) -> int:
        """The sequences in a batch of at most this many samples, and never none."""
        return max(1, samples // self.length)


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """A mixin for algorithms that can learn from sequences."""

    memory: MemoryKind = setting("none", "Give each network a recurrent cell.")
    memory_size: int = setting(
        _USUAL_SIZE, "The width of the recurrent cell.", low=1, high=MAX_MEMORY_SIZE
    )
    sequence_length: int | None = setting(
        None,
        "With memory, the steps in each training sequence. By default the horizon is cut "
        "evenly into sequences of at most 32.",
        low=1,
        high=MAX_SEQUENCE_LENGTH,
    )

    @property
    def has_memory(self) -> bool:
        return value_unless_redeclared(self, MemorySettings, "memory") != "none"

    def unused_memory_settings(self) -> list[str]:
        """Those that were changed, in a run without memory."""
        usual = {"memory_size": _USUAL_SIZE, "sequence_length": None, "burn_in": None}
        owner = ReplayMemorySettings if isinstance(self, ReplayMemorySettings) else MemorySettings
        own = [] if self.has_memory else [name for name in usual if name in settings_of(owner)]
        return [name for name in own if value_unless_redeclared(self, owner, name) != usual[name]]

    def in_rollouts(self, horizon: int, networks: int) -> Sequencing | None:
        if not self.has_memory:
            return None
        length = self.sequence_length or math.ceil(horizon / math.ceil(horizon / _USUAL_LENGTH))
        if length > horizon:
            raise UsageError(
                f"sequence_length {length:,} is above horizon {horizon:,}, and a sequence lies "
                "within one rollout; raise horizon"
            )
        return Sequencing(kind=self.memory, size=self.memory_size, networks=networks, length=length)


@dataclass(frozen=True, kw_only=True)
class ReplayMemorySettings(MemorySettings):
    """The same mixin for algorithms with a replay buffer."""

    sequence_length: int | None = setting(
        None,
        "With memory, the steps in each training sequence; by default 16, or a larger n_step.",
        low=1,
        high=MAX_SEQUENCE_LENGTH,
    )
    burn_in: int | None = setting(
        None,
        "Steps before each sequence that only warm up the recurrent state; by default a quarter "
        "of sequence_length.",
        low=0,
        high=MAX_SEQUENCE_LENGTH,
    )

    def in_replay(self, networks: int, n_step: int) -> Sequencing | None:
        if not self.has_memory:
            return None
        length = self.sequence_length or max(_USUAL_LENGTH // 2, n_step)
        burn_in = length // 4 if self.burn_in is None else self.burn_in
        return Sequencing(
            kind=self.memory,
            size=self.memory_size,
            networks=networks,
            length=length,
            burn_in=burn_in,
        )
