from collections.abc import Sequence

TOOLKIT: str
SCRATCH_BYTES: int

class Queue: ...

class Stream(Queue):
    def __init__(self, handle: int, /) -> None: ...

class Emulator(Queue):
    def __init__(self, seed: int, /) -> None: ...

class Replay:
    def __init__(
        self,
        tables: Sequence[tuple[int, int, int]],
        places: Sequence[Sequence[int]],
        saved: int,
        fault: int,
        scratch: int,
        nodes: int,
        claims: int,
        capacity: int,
        n_step: int,
        gamma: float,
        alpha: float,
        eps: float,
        /,
    ) -> None: ...
    def apply(
        self, queue: Queue, packet: int, sections: Sequence[Sequence[int]], added: int, /
    ) -> None: ...
    def sum_leaves(self, queue: Queue, /) -> None: ...
    def sample(
        self,
        queue: Queue,
        batches: int,
        batch_size: int,
        out: Sequence[int],
        beta_address: int,
        beta: float,
        /,
    ) -> None: ...
    def update_priorities(self, queue: Queue, ids: int, priorities: int, count: int, /) -> None: ...

def load_kernels() -> str: ...
def tree_nodes(leaves: int, /) -> int: ...
def gae(
    queue: Queue,
    horizon: int,
    envs: int,
    arrays: Sequence[int],
    advantage: int,
    target: int,
    gamma: float,
    lam: float,
    /,
) -> None: ...
def vtrace(
    queue: Queue,
    horizon: int,
    envs: int,
    arrays: Sequence[int],
    advantage: int,
    target: int,
    gamma: float,
    lam: float,
    max_rho: float,
    max_c: float,
    /,
) -> None: ...
def n_step_returns(
    queue: Queue,
    horizon: int,
    envs: int,
    arrays: Sequence[int],
    target: int,
    n: int,
    gamma: float,
    /,
) -> None: ...
