from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

class SumTree:
    def __init__(self, capacity: int, /) -> None: ...
    def total(self) -> float: ...
    def update(self, indices: NDArray[Any], values: NDArray[Any], /) -> None: ...
    def get(self, indices: NDArray[Any], /) -> NDArray[Any]: ...
    def find(self, masses: NDArray[Any], relative: bool, /) -> NDArray[Any]: ...

class Buffer:
    def __init__(
        self,
        arguments: dict[str, Any],
        depths: Sequence[int],
        batch_type: type,
        capacity: int,
        num_envs: int,
        n_step: int,
        gamma: float,
        drops_reset_rows: bool,
        seed: int,
        memory_limit: int,
        priorities: tuple[float, float] | None = None,
        hindsight: tuple[int, int, str, float] | None = None,
    ) -> None: ...
    def size(self) -> int: ...
    def num_drawable(self) -> int: ...
    def touched_bytes(self) -> int: ...
    def add(
        self,
        env_ids: NDArray[Any] | None,
        obs: object,
        next_obs: object,
        action: object,
        extras: object,
        next_extras: object,
        reward: object,
        terminated: object,
        truncated: object,
        valid: object,
        /,
    ) -> bool: ...
    def end_episodes(self, env_ids: NDArray[Any], /) -> None: ...
    def sample(
        self, batch_size: int, batches: int | None, beta: float, out: object, /
    ) -> tuple[Any, Any]: ...
    def update_priorities(self, ids: NDArray[Any], priorities: NDArray[Any], /) -> None: ...
    def save(self, write: Callable[[memoryview], None], /) -> None: ...
    def load(self, read_into: Callable[[memoryview], None], /) -> None: ...
