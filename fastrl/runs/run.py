"""A run as users see it, while it trains and afterwards."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastrl.collect.evaluation import Evaluation
from fastrl.config.base import RunConfig
from fastrl.envs import Episode
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.spec import Array, Observations


@dataclass(kw_only=True)
class Run:
    """A run, while it trains and afterwards. It can stand for its folder's path.

    Attributes:
        path: Its folder.
        algo, env, preset: Their names.
        config: All its settings.
        policy: The latest.
        steps, env_steps, gradient_steps: So far.
        summary: As summary.json, once it has ended.
        stopped_by: Why it ends early, if it does.
    """

    path: Path
    algo: str
    env: str
    config: RunConfig
    policy: Policy = field(repr=False)
    preset: str | None = None  # The one that its config began from. Older runs do not say.
    steps: int = 0  # Of the config's `steps`. They are `env_steps`, unless the run has no env.
    env_steps: int = 0
    gradient_steps: int = 0
    summary: dict[str, Any] = field(default_factory=dict)
    stopped_by: str | None = None
    _logged: dict[str, list[float]] = field(default_factory=dict, repr=False)  # Sums and counts.
    _call_envs: Callable[[str, Sequence[Any]], list[Any]] | None = field(
        default=None, repr=False, compare=False
    )

    saved = ("_logged",)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def stop(self, reason: str = "callback") -> None:
        """Ends training after the current update. The run is still saved and evaluated.

        Args:
            reason: Becomes `stopped_by`.
        """
        self.stopped_by = self.stopped_by or reason

    def log(self, name: str, value: float) -> None:
        """The next row of metrics gets the mean of all that was logged under this name.

        Args:
            name: The column.
            value: One number.

        Raises:
            UsageError: If they are not text and a number.
        """
        number = value.item() if getattr(value, "shape", None) == () else value  # type: ignore[attr-defined]
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise UsageError(f"log takes a name and one number, not {name!r} and {value!r}")
        total, count = self._logged.get(name, (0.0, 0))
        self._logged[name] = [total + float(number), count + 1]

    def call_envs(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of each training env. A resumed run repeats the calls.

        Args:
            method: Its name. An attribute is read.
            *arguments: Each env gets its own copy.

        Returns:
            What each returns. A batched env that is one object is called once.

        Raises:
            UsageError: If the run has ended, or the envs have no such method.
        """
        if self._call_envs is None:
            raise UsageError(
                "call_envs is for callbacks, while the run trains; its envs are closed"
            )
        return self._call_envs(method, arguments)

    def pop_logged(self) -> dict[str, float]:
        logged, self._logged = self._logged, {}
        return {name: total / count for name, (total, count) in logged.items()}


@dataclass(frozen=True, kw_only=True)
class TransitionBatch:
    """A real transition of each of `env_ids`, in copies that are yours to keep.

    Attributes:
        env_ids: Whose each row is.
        obs, next_obs: As `Policy.act` takes them.
        action: As the envs got them.
        reward, terminated, truncated: As the envs gave them.
        info: An array for each key.
    """

    env_ids: Array
    obs: Array | Observations  # As `policy.act` takes them: a dict if they have keys or a mask.
    action: Any  # As the environments got them: an array, or a dict or tuple of arrays.
    reward: Array
    next_obs: Array | Observations
    terminated: Array
    truncated: Array
    info: Mapping[str, Array]  # None, in an array of objects, where a step lacked the key.


class Callback:
    """Override any of these to watch a run, add to it with `run.log`, or end it with `run.stop`.

    All are called in the thread that trains. One that is not overridden costs nothing.
    """

    def on_start(self, run: Run) -> None:
        """The update is compiled, any checkpoint is loaded, and no new step has been taken.

        Args:
            run: The run so far.
        """

    def on_transitions(self, run: Run, batch: TransitionBatch) -> None:
        """The training environments have stepped.

        Args:
            run: The run so far.
            batch: The step, without reset rows.
        """

    def on_episode(self, run: Run, episode: Episode) -> None:
        """A training episode has ended.

        Args:
            run: The run so far.
            episode: With the `info` of its last step.
        """

    def on_update(self, run: Run) -> None:
        """The learner has taken the gradient steps of a rollout or a burst.

        Args:
            run: The run so far.
        """

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        """A row is about to be logged. Entries added to `metrics` are logged with it.

        Args:
            run: The run so far.
            metrics: The row, by column.
        """

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """A periodic evaluation has finished.

        Args:
            run: The run so far.
            evaluation: Its episodes.
        """

    def on_end(self, run: Run) -> None:
        """Training is over, and `run.summary` is written.

        Args:
            run: The run so far.
        """

    def on_replay(self, steps: int, total: int) -> None:
        """Before a resumed run starts, this many of its logged steps have been played again.

        Args:
            steps, total: Those that are done, and all of them.
        """

    def close(self) -> None:
        """The last call, also when the run fails or is interrupted."""


def overriding(callbacks: Iterable[Callback], method: str) -> list[Callable[..., None]]:
    """The bound methods of this name that do something."""
    bound = (getattr(callback, method) for callback in callbacks)
    return [each for each in bound if getattr(each, "__func__", None) is not vars(Callback)[method]]
