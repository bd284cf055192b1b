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
    """A training run, in progress or finished. It can be used as the path of its folder.

    Attributes:
        path: Its folder.
        algo, env, preset: The names of the algorithm, env and preset.
        config: All its settings.
        policy: The current policy.
        steps, env_steps, gradient_steps: Counts so far. `steps` counts env steps, or gradient steps
            on a dataset.
        summary: The contents of summary.json, once the run has ended.
        stopped_by: The reason for an early stop, or None.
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
            reason: Stored in `stopped_by`.
        """
        self.stopped_by = self.stopped_by or reason

    def log(self, name: str, value: float) -> None:
        """Logs a custom metric. The next row of metrics holds the mean of the values logged.

        Args:
            name: The metric's name.
            value: A scalar.

        Raises:
            UsageError: If `name` is not a string, or `value` is not a scalar.
        """
        number = value.item() if getattr(value, "shape", None) == () else value  # type: ignore[attr-defined]
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise UsageError(f"log takes a name and one number, not {name!r} and {value!r}")
        total, count = self._logged.get(name, (0.0, 0))
        self._logged[name] = [total + float(number), count + 1]

    def call_envs(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of each training env. A resumed run repeats the calls.

        Args:
            method: The method's name. Naming an attribute reads its value.
            *arguments: The method's arguments. Each env gets its own copy.

        Returns:
            A list of each env's result. A batched env that is a single object is called once.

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
    """One transition for each env in `env_ids`. The arrays are copies, so you may keep them.

    Attributes:
        env_ids: The index of the env that each row came from.
        obs, next_obs: Observations, in the format that `Policy.act` takes.
        action: The actions sent to the envs.
        reward, terminated, truncated: As returned by the envs.
        info: An array for each `info` key.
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
    """Training hooks. Override any to watch a run, log with `run.log`, or stop with `run.stop`.

    All hooks run in the training thread. A hook that is not overridden costs nothing.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first new step, with the update compiled and any checkpoint loaded.

        Args:
            run: The `Run` in progress.
        """

    def on_transitions(self, run: Run, batch: TransitionBatch) -> None:
        """The training environments have stepped.

        Args:
            run: The `Run` in progress.
            batch: The step's `TransitionBatch`. Envs that only reset on this step are left out.
        """

    def on_episode(self, run: Run, episode: Episode) -> None:
        """A training episode has ended.

        Args:
            run: The `Run` in progress.
            episode: The `Episode`, with the `info` of its last step.
        """

    def on_update(self, run: Run) -> None:
        """Called after the gradient steps on a rollout, or a burst of off-policy gradient steps.

        Args:
            run: The `Run` in progress.
        """

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        """A row of metrics is about to be logged. Entries added to `metrics` are logged with it.

        Args:
            run: The `Run` in progress.
            metrics: The row's values, by metric name.
        """

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """A periodic evaluation has finished.

        Args:
            run: The `Run` in progress.
            evaluation: The resulting `Evaluation`.
        """

    def on_end(self, run: Run) -> None:
        """Training is over, and `run.summary` is written.

        Args:
            run: The `Run` in progress.
        """

    def on_replay(self, steps: int, total: int) -> None:
        """Reports progress while a resumed run replays its logged actions to restore the envs.

        Args:
            steps, total: The steps replayed so far, and the number to replay.
        """

    def close(self) -> None:
        """Called last, even if the run fails or is interrupted."""


def overriding(callbacks: Iterable[Callback], method: str) -> list[Callable[..., None]]:
    """The bound methods of this name that do something."""
    bound = (getattr(callback, method) for callback in callbacks)
    return [each for each in bound if getattr(each, "__func__", None) is not vars(Callback)[method]]
