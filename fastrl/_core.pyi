"""The native kernels. Every call checks its arrays, which must be C-contiguous."""

from collections.abc import Sequence
from typing import Literal

from fastrl.spec import Array

def simd_variants() -> list[str]:
    """The kernel variants that this CPU can run, slowest first."""

def simd_variant() -> str: ...
def use_simd_variant(name: str) -> None: ...
def first_non_finite(values: Array) -> int:
    """The flat index of the first NaN or infinity, or -1. Any dtype; integers have none."""

def first_out_of_range(values: Array, low: Array, high: Array) -> int:
    """The flat index of the first value that is NaN or outside [low, high], or -1.

    `values` is [N, ...] of any numeric dtype; `low` and `high` are float64, one per column.
    """

def update_moments(moments: Array, values: Array, valid: Array | None = None) -> None:
    """Merges the valid rows of `values`, [B, ...] of any numeric dtype, into running statistics.

    `moments` is float64 [3, D]: count, mean and population variance. `valid` is bool [B].
    """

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
    """Follows the episodes of environments that spend one step on each reset."""

    def __init__(self, num_envs: int) -> None: ...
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

class Mlp:
    """A dense network that reads its float32 arrays in place, so it never lags the learner.

    A call's `inputs` are [N, ...] arrays of any numeric dtype, flattened and joined. The last
    `len(sizes)` columns are categories: column i becomes a one-hot of `x - starts[i]` among
    `sizes[i]` (all zero when out of range). The columns before them become
    `clamp((x - mean) * scale, -limit, limit)`, or pass as they are without `mean` and `scale`.
    """

    def __init__(
        self,
        weights: Sequence[Array],
        biases: Sequence[Array],
        activations: Sequence[Literal["none", "tanh", "relu", "elu"]],
        *,
        mean: Array | None = None,
        scale: Array | None = None,
        limit: float = ...,
        sizes: Sequence[int] = (),
        starts: Sequence[int] = (),
    ) -> None:
        """Weights are [out, in], as in torch. Each layer is followed by its activation."""

    def forward(self, inputs: Sequence[Array]) -> Array:
        """float32 [N, out]."""

    def act_categorical(
        self, inputs: Sequence[Array], sizes: Sequence[int], mask: Array | None, noise: Array | None
    ) -> tuple[Array, Array]:
        """Reads the outputs as logits, `sizes[k]` of them for choice k.

        Gives int64 [N, K] indices and their float32 [N] joint log-probability. `mask` is bool
        [N, out]; a choice with nothing allowed counts as all allowed. `noise` is float32 [N, K],
        uniform in [0, 1): the first action whose cumulative probability exceeds it is taken,
        never a masked one. Without noise, the first most likely action is.
        """

    def act_gaussian(
        self, inputs: Sequence[Array], log_std: Array, noise: Array | None
    ) -> tuple[Array, Array]:
        """float32 `outputs + exp(log_std) * noise`, [N, out], and its log-density, [N]."""

    def act_squashed(
        self, inputs: Sequence[Array], log_std_range: tuple[float, float], noise: Array | None
    ) -> tuple[Array, Array]:
        """Reads the outputs as D means, then D log-deviations that are clamped to the range.

        Gives float32 `tanh(mean + exp(log_std) * noise)`, [N, D], and its log-density, [N].
        """
