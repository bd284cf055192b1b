"""Logs, evaluates and saves a run, each at its own period."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from fastrl.collect.evaluation import Evaluation, success_rate
from fastrl.collect.host_copy import HostCopy
from fastrl.collect.stopwatch import Activity
from fastrl.envs import Envs
from fastrl.runs.checkpoints import write_policy
from fastrl.runs.folder import Checkpoint, RunFolder
from fastrl.runs.metrics import MetricsLog
from fastrl.training.loops import Loop
from fastrl.training.run import Callback, Run
from fastrl.training.seeds import Stream

_MAX_DEFAULT_LOG_PERIOD = 50_000


class Period:
    """Comes due once each time the step count passes a multiple of `steps`; never for 0."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.next = steps or math.inf

    def due(self, env_steps: int) -> bool:
        if env_steps < self.next:
            return False
        self.next = (env_steps // self._steps + 1) * self._steps
        return True


class Monitor:
    def __init__(
        self,
        run: Run,
        envs: Envs,
        loop: Loop,
        policy: HostCopy,
        *,
        evaluate: Callable[[Stream], Evaluation],
        callbacks: Sequence[Callback],
        encoder: str | None,
    ) -> None:
        self._run = run
        self._envs = envs
        self._loop = loop
        self._policy = policy
        self._collector = loop.collector
        self._evaluate = evaluate
        self._callbacks = callbacks
        self._encoder = encoder
        self._folder = RunFolder(run.path)
        self._log = MetricsLog(self._folder)

        config = run.config
        tenth, hundredth = math.ceil(config.steps / 10), math.ceil(config.steps / 100)
        self._logging = Period(config.log_every or min(hundredth, _MAX_DEFAULT_LOG_PERIOD))
        self._evaluating = Period(tenth if config.eval_every is None else config.eval_every)
        self._saving = Period(tenth if config.checkpoint_every is None else config.checkpoint_every)

        self._next_due = 0.0

        self.best_return: float | None = None
        self._logged_steps, self._logged_seconds = 0, 0.0
        self._logged_breakdown = self.time_breakdown()
        self._collector.stopwatch.skip()
        self._clock_start = time.perf_counter()
        self._clock_stop: float | None = None

    @property
    def train_seconds(self) -> float:
        """From the start of training to now or to its end, without the time spent evaluating."""
        return (self._clock_stop or time.perf_counter()) - self._clock_start

    def time_breakdown(self) -> dict[Activity, float]:
        """Seconds so far. In an async run two threads spend them, side by side."""
        seconds = dict(self._collector.stopwatch.seconds)
        if background := self._collector.background:
            for activity, more in background.stopwatch.seconds.items():
                seconds[activity] += more
        return seconds

    def after_update(self) -> None:
        steps = self._run.env_steps = self._collector.env_steps
        if steps < self._next_due:
            return
        self._catch_up()
        if self._saving.due(steps):
            self.save("last")
        evaluation = self._evaluate_and_keep_best() if self._evaluating.due(steps) else {}
        if self._logging.due(steps) or evaluation:
            self._log_row(evaluation)
        self._next_due = min(self._saving.next, self._evaluating.next, self._logging.next)
        self._collector.stopwatch.skip()

    def finish(self) -> None:
        """Saves the policy as it is now, and logs what no row holds yet."""
        self._run.env_steps = self._collector.env_steps
        if has_news := self._logged_steps < self._run.env_steps:
            self._catch_up()
        self._clock_stop = time.perf_counter()
        self.save("last")
        if has_news:
            self._log_row({})

    def close(self) -> None:
        self._clock_stop = self._clock_stop or time.perf_counter()
        self._log.close()

    def save(self, which: Checkpoint) -> None:
        path, run = self._folder.checkpoint(which), self._run
        write_policy(path, run.policy, env_steps=run.env_steps, encoder=self._encoder)

    def _catch_up(self) -> None:
        """Waits for a GPU. If its updates went well, `run.policy` takes their result."""
        self._loop.learner.policy.place.check()
        self._policy.refresh()
        self._collector.stopwatch.lap("update")

    def _evaluate_and_keep_best(self) -> dict[str, float]:
        if background := self._collector.background:
            background.wait_until_resting()  # Or it would work on while the clock stands still.
            self._collector.stopwatch.lap("waiting")
        paused = time.perf_counter()
        evaluation = self._evaluate(Stream.PERIODIC_EVALUATION)
        if self.best_return is None or evaluation.mean_return >= self.best_return:
            self.best_return = evaluation.mean_return
            self.save("best")
        for callback in self._callbacks:
            callback.on_evaluation(self._run, evaluation)
        self._clock_start += time.perf_counter() - paused
        metrics = {"eval/return": evaluation.mean_return}
        if evaluation.success_rate is not None:
            metrics["eval/success_rate"] = evaluation.success_rate
        return metrics

    def _log_row(self, evaluation: dict[str, float]) -> None:
        steps, seconds = self._run.env_steps, self.train_seconds
        metrics = {
            "gradient_steps": self._loop.learner.gradient_steps,
            "train_seconds": seconds,
            "steps_per_second": (steps - self._logged_steps) / (seconds - self._logged_seconds),
            **self._episode_metrics(),
            **evaluation,
            **{f"train/{name}": value for name, value in self._loop.pop_metrics().items()},
            **{f"info/{name}": value for name, value in self._envs.pop_info().items()},
            **(background.pop_metrics() if (background := self._collector.background) else {}),
            **self._time_shares(seconds - self._logged_seconds),
        }
        self._logged_steps, self._logged_seconds = steps, seconds
        for callback in self._callbacks:
            callback.on_log(self._run, metrics)
        self._log.write(steps, metrics)

    def _time_shares(self, period: float) -> dict[str, float]:
        before, now = self._logged_breakdown, self.time_breakdown()
        self._logged_breakdown = now
        return {f"time/{name}": (now[name] - before[name]) / period for name in now}

    def _episode_metrics(self) -> dict[str, float]:
        if not (episodes := self._envs.pop_episodes()):
            return {}
        metrics = {
            "episode/return": statistics.fmean(episode.score for episode in episodes),
            "episode/length": statistics.fmean(episode.length for episode in episodes),
        }
        if (rate := success_rate(episodes)) is not None:
            metrics["episode/success_rate"] = rate
        return metrics
