"""The native kernels. Every call checks its arrays, which must be C-contiguous."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fastrl.spec import Array

def simd_variants() -> list[str]:
    """The kernel variants that this CPU can run, slowest first."""

def simd_variant() -> str: ...
def use_simd_variant(name: str) -> None: ...
def current_core() -> int:
    """The one that the calling thread is running on."""

def first_non_finite(values: Array) -> int:
    """The flat index of the first NaN or infinity, or -1. Any dtype; integers have none."""

def first_out_of_range(values: Array, low: Array, high: Array) -> int:
    """The flat index of the first value that is NaN or outside [low, high], or -1.

    `values` is [N, ...] of any numeric dtype; `low` and `high` are float64, one per column.
    """

def stretch(actions: Array, centre: Array, half_range: Array) -> Array:
    """`centre + half_range * actions`. All but `actions`, [..., width], are float64."""

def action_converter(
    low: Sequence[float], high: Sequence[float], starts: Sequence[int] | None, blank: Array
) -> Callable[[Array, int], Array | None]:
    """Its call takes actions [rows, width] and `rows`, and gives a new array of rows like `blank`.

    With `starts` they are integers within the bounds, to which it adds those. Without, they are
    finite numbers, which it clips. For any other actions it gives None.
    """

def update_moments(moments: Array, values: Array, valid: Array | None = None) -> None:
    """Merges the valid rows of `values`, [B, ...] of any numeric dtype, into running statistics.

    `moments` is float64 [3, D]: count, mean and population variance. `valid` is bool [B].
    """

def follow_moments(moments: Array, eps: float, mean: Array, scale: Array) -> None:
    """Writes float32 [D] each, the means and `1 / sqrt(variance + eps)`, once two rows are in."""

def need_no_conversion(
    numbers: tuple[object, ...], terminated: object, truncated: object, valid: object, /
) -> bool:
    """Whether the return kernels take these as they are: float32 numbers and bool flags."""

def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    valid: Array | None,
    gamma: float,
    lam: float,
    /,
) -> tuple[Array, Array]:
    """This and the next two are described in `fastrl.returns`."""

def vtrace(
    reward: Array,
    value: Array,
    next_value: Array,
    log_ratio: Array,
    terminated: Array,
    truncated: Array,
    valid: Array | None,
    gamma: float,
    lam: float,
    max_rho: float,
    max_c: float,
    /,
) -> tuple[Array, Array]: ...
def n_step_returns(
    reward: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    valid: Array | None,
    n: int,
    gamma: float,
    /,
) -> Array: ...

class EpisodeTracker:
    """Follows the episodes of environments, which reset at once or spend a step on that."""

    def __init__(self, num_envs: int, resets_at_once: bool = False) -> None: ...
    def record(
        self,
        reward: Array,
        terminated: Array,
        truncated: Array,
        score: Array | None = None,
        game_over: Array | None = None,
        env_ids: Array | None = None,
    ) -> tuple[Array, int, int]:
        """Takes one step's float32 and bool rows. Gives (valid, valid rows, episodes finished).

        A row is not valid when its environment's previous row set a flag; its reward is zeroed
        in place. Where given, `score` is summed in place of `reward`, and an episode is reported
        at `game_over` or truncation rather than at every termination. `env_ids`, int64, says
        whose the rows are, unless there is one for each environment in order.
        """

    def pop_finished(self) -> list[tuple[int, float, int]]:
        """(env, return, length) of the episodes that finished since the last call."""

    def restart(self) -> None:
        """Forgets open episodes, after every environment was reset."""

# (memory, offset, dtype, steps along the three axes, steps along the loop's counts)
Operand: TypeAlias = tuple[int, int, str, Sequence[int], Sequence[int]]
# (kernel, sizes of the three axes, settings, operands)
Call: TypeAlias = tuple[str, Sequence[int], Sequence[int], Sequence[Operand]]
# (counts, parts, calls)
Loop: TypeAlias = tuple[Sequence[int], int, Sequence[Call]]

class Program:
    """Loops of kernel calls over arrays that stay in place; see csrc/executor/program.h."""

    def __init__(
        self,
        memory: Sequence[Array],
        scratch_bytes: int,
        loops: Sequence[Loop],
        forks: Sequence[Sequence[int]] = (),
    ) -> None:
        """`memory` is writable uint8. A call that has no kernel, or leaves it, is a ValueError."""

    def stretch(self, first: int, end: int, /) -> Callable[[], None]:
        """Its call runs these loops without the GIL. A bad index in the memory is an IndexError."""

def exchange(
    inputs: Sequence[Array], run: Callable[[], object], outputs: Sequence[Array]
) -> Callable[[dict[str, Array], tuple[Array | None, ...]], list[Array] | None]:
    """Its call copies the given arrays to `inputs`, calls `run`, and gives copies of `outputs`.

    It gives None instead unless they are C-contiguous, with the shapes and dtypes of `inputs`.
    """
