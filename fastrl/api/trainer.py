"""A run that the user's own loop advances."""

import logging
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from fastrl.api.notebook import NotebookBar
from fastrl.api.stored import PathLike
from fastrl.api.training import make_job, opened
from fastrl.config.base import RunConfig
from fastrl.distributed.torchrun.collectives import launched_ranks
from fastrl.engine.modes import usual_modes
from fastrl.envs import EnvSource
from fastrl.envs.simulator import GoalReward
from fastrl.errors import UsageError
from fastrl.nets.encoders import Encoder
from fastrl.runs.folder import HELD_BY_TRAINERS
from fastrl.runs.run import Callback, Run
from fastrl.training.trainer import Training

logger = logging.getLogger(__name__)


class Trainer:
    """Trains as `train` does, a few steps at a time, and ends with the same weights.

    Use it in a `with` block, or call `close`. Between calls, it restores your program's torch
    thread count, modes and random generator. A function that reads the run, such as `evaluate` or
    `load_critic`, triggers a save first. In Jupyter it shows a progress bar.

    Args:
        algo, env, out, resume, config, preset, encoder, goal_reward, callbacks: As for `train`.
        **settings: As for `train`. `steps` is the length of the whole run, which schedules follow.

    Attributes:
        run: The `Run`, with the `policy`, the `steps` so far and, once finished, the `summary`.

    Raises:
        UsageError: As `train`, and under torchrun.
    """

    run: Run

    @usual_modes()
    def __init__(
        self,
        algo: str,
        env: EnvSource | None = None,
        *,
        out: PathLike | None = None,
        resume: bool = False,
        config: RunConfig | PathLike | None = None,
        preset: str | None = None,
        encoder: Encoder | None = None,
        goal_reward: GoalReward | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        if launched_ranks() > 1:
            raise UsageError("a Trainer runs in one process; under torchrun, call fastrl.train")
        job = make_job(algo, env, config, preset, encoder, goal_reward, settings, callbacks)
        with ExitStack() as stack:
            training = stack.enter_context(opened(job, out, resume=resume))
            self.run = training if isinstance(training, Run) else training.run
            self._goal, self._has_warned = self.run.steps, False
            self._latest = {} if isinstance(training, Run) else training.latest_metrics
            self._bar = NotebookBar(self.run, self._latest)
            self._open = _Paused(training, stack.pop_all())
        self._open.do(lambda training: training.advance(self._goal))
        # The program's end drops a trainer too.
        weakref.finalize(self, self._open.abandon, "interrupted")

    @property
    def finished(self) -> bool:
        """Whether the run has reached its `steps`, was stopped, has failed, or was closed."""
        return self._open.training is None

    def advance(self, steps: float | None = None) -> dict[str, float]:
        """Trains for `steps` more steps, or to the end of the run.

        It pauses only between updates, so it may overshoot, and the next call is shorter by that
        much. At the run's end it evaluates, writes the summary, and closes the envs. Ctrl-C ends
        the call after the update that is under way, and the trainer can go on.

        Args:
            steps: An integer, 0 or more. None trains to the end.

        Returns:
            The latest logged value of each metric. Metrics are logged every `log_every` steps.

        Raises:
            UsageError: If `steps` is negative or not an integer.
            TrainingError: If the run fails. The run is then saved if possible, and finished.
        """
        is_number = isinstance(steps, numbers.Real) and not isinstance(steps, bool)
        if steps is not None and not (is_number and steps >= 0 and float(steps).is_integer()):
            raise UsageError(f"advance takes a whole number of steps, 0 or more, not {steps!r}")
        total = self.run.config.steps
        self._goal = max(self._goal, total) if steps is None else self._goal + int(steps)
        if self.finished:
            self._warn_if_asked_for_more()
            return dict(self._latest)
        try:
            with self._bar.shown():
                self._open.do(lambda training: training.advance(self._goal))
        except KeyboardInterrupt:
            self._goal = self.run.steps
            raise
        return dict(self._latest)

    def close(self) -> Run:
        """Ends the run where it is: it is saved and evaluated, and `resume` can continue it.

        Returns:
            The run, with its `summary`.

        Raises:
            TrainingError: If the evaluation fails.
        """
        if not self.finished:
            self.run.stop("close")
            self._open.do(lambda training: training.advance(math.inf))
        return self.run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._open.abandon("failed" if issubclass(error_type, Exception) else "interrupted")

    def _warn_if_asked_for_more(self) -> None:
        if self._goal > self.run.steps and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This run has ended at step %s, so advance does nothing. To extend it, make a "
                "Trainer with the same out, resume=True and more steps.",
                f"{self.run.steps:,}",
            )


class _Paused:
    """A training between two calls. It holds no `Trainer`, so that one can be dropped."""

    def __init__(self, training: Training | Run, stack: ExitStack) -> None:
        """`stack` closes the training. A run that had ended already has none."""
        self.training = training if isinstance(training, Training) else None
        self._stack, self._process, self._is_busy = stack, os.getpid(), False
        self._thread = threading.current_thread()
        if self.training is None:
            stack.close()
        else:
            folder = self.training.run.path.resolve()
            HELD_BY_TRAINERS[folder] = self._save
            stack.callback(HELD_BY_TRAINERS.pop, folder)
            self.training.torch_state.release()

    def do(self, work: Callable[[Training], None]) -> None:
        if (training := self.training) is None:
            return
        if self._is_busy:
            raise UsageError("this trainer is already advancing; a callback can call run.stop()")
        self._is_busy, self._thread = True, threading.current_thread()
        training.torch_state.regain()
        try:
            work(training)
        except BaseException:
            if not training.is_paused:
                self.training = None
                with self._stack:
                    raise
            raise
        finally:
            self._is_busy = False
            if training.is_paused:
                training.torch_state.release()
        if not training.is_paused:
            self.training = None
            self._stack.close()

    def abandon(self, status: str) -> None:
        if os.getpid() == self._process and not self._is_busy:  # A forked child leaves it alone.
            self.do(lambda training: training.abandon(status))

    def _save(self) -> None:
        """Another thread might do so just as this one goes on."""
        is_own = os.getpid() == self._process and threading.current_thread() is self._thread
        if is_own and not self._is_busy:
            self.do(Training.save)
