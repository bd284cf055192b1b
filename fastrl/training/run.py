"""A run as users see it, while it trains and afterwards."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastrl.collect.evaluation import Evaluation
from fastrl.config.base import RunConfig
from fastrl.nets.policy import Policy


@dataclass(kw_only=True)
class Run:
    path: Path
    algo: str
    env: str
    config: RunConfig
    policy: Policy = field(repr=False)
    env_steps: int = 0
    summary: dict[str, Any] = field(default_factory=dict)  # As summary.json, once it has ended.
    stopped: bool = False

    def __fspath__(self) -> str:
        return str(self.path)

    def stop(self) -> None:
        """Ends training after the current update. The run is still saved and evaluated."""
        self.stopped = True


class Callback:
    """Override any of these to watch a run, or to end it with `run.stop()`."""

    def on_start(self, run: Run) -> None:
        """The update is compiled, and no step has been taken."""

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        """A row is about to be logged. Entries added to `metrics` are logged with it."""

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """A periodic evaluation has finished."""

    def on_end(self, run: Run) -> None:
        """Training is over, and `run.summary` is written."""
