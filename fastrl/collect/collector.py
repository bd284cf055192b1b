"""What a loop asks of whatever gathers its experience, wherever the environments are."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, get_args

from fastrl.buffers import RolloutBuffer
from fastrl.envs import Envs, Episode
from fastrl.errors import UsageError
from fastrl.saved import Saved
from fastrl.spec import Array, Observations

Activity: TypeAlias = Literal["env", "actor", "buffer", "update", "waiting", "saving"]
Out = TypeVar("Out", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Stopwatch:
    """One thread calls `lap` after each piece of work, and any may read `seconds`."""

    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._last = perf_counter()

    def lap(self, activity: Activity) -> None:
        now = perf_counter()
        self.seconds[activity] += now - self._last
        self._last = now

    def skip(self) -> None:
        """The time since the last lap counts for nothing."""
        self._last = perf_counter()


class Collector(Generic[Out, Result]):
    """This base class is the collector of a loop that has no environments."""

    saved: Saved = ()
    # Callbacks watch these, and exact resuming replays them. None unless all are in this process.
    envs: Envs | None = None
    # Why a resumed run would not repeat an unbroken one, if so. It completes "because ...".
    why_inexact: str | None = None
    why_ended: str | None = None  # Set once there is no more experience; the run's `stopped_by`.

    def __init__(self) -> None:
        self.stopwatch = Stopwatch()  # Of the learner's thread.

    @property
    def env_steps(self) -> int:
        """The transitions that `collect` has handed out."""
        return 0

    def collect(self, out: Out) -> Result:
        raise NotImplementedError

    def pop_episodes(self) -> list[Episode]:
        return self.envs.pop_episodes() if self.envs else []

    def pop_metrics(self) -> dict[str, float]:
        info = self.envs.pop_info() if self.envs else {}
        return {f"info/{name}": mean for name, mean in info.items()}

    def time_breakdown(self) -> dict[Activity, float]:
        """Seconds so far. Several threads may spend them side by side."""
        return dict(self.stopwatch.seconds)

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Between two calls of `collect`, or from a watcher of the envs."""
        if self.envs is None:
            raise UsageError("call_envs needs a run whose envs last from one update to the next")
        return self.envs.call(method, arguments)

    def restart(self, seed: int) -> None:
        """Begins new episodes, since an evaluation has used the envs."""
        raise NotImplementedError

    def rest(self) -> None:
        """Waits until nothing is being collected. That lasts until the next `collect`."""

    def close(self) -> None:
        """Ends its threads and workers. It may be called twice."""


class TransitionWriter(Protocol):
    @property
    def add(self) -> Callable[..., None]:
        """Takes the keywords of `ReplayBuffer.add`."""


# Refills a rollout, and gives the observations that its last step led to.
RolloutSource: TypeAlias = Collector[RolloutBuffer, Observations]
TransitionSource: TypeAlias = Collector[TransitionWriter, None]
# Shows the run's normalisers a batch of observations, of which only the valid rows count.
Observe: TypeAlias = Callable[[Observations, Array], None]
