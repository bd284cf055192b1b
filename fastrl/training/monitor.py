"""Logs, evaluates and saves a run, each at its own period, and tells the callbacks."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fastrl.checkpoint.env_calls import RESTART, require_public
from fastrl.checkpoint.save import Saver
from fastrl.collect.agents.matches import Match
from fastrl.collect.agents.opponents import copy_of
from fastrl.collect.evaluation import Evaluation, success_rate
from fastrl.collect.weights import PolicyCopy
from fastrl.config.agents import AgentSettings
from fastrl.envs import Episode
from fastrl.envs.simulator import own_copy
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.runs.metrics import MetricsLog
from fastrl.runs.run import Callback, Run, TransitionBatch, overriding
from fastrl.training.evaluator import Evaluate
from fastrl.training.hints import Hints
from fastrl.training.loops.base import AnyLoop
from fastrl.training.seed_streams import SeedStream
from fastrl.training.transition_tap import TransitionTap

_MAX_DEFAULT_LOG_PERIOD = 50_000


class Period:
    """Comes due once each time the step count passes a multiple of `steps`; never for 0."""

    saved = ("done_at",)

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.done_at = 0

    @property
    def next(self) -> float:
        return (self.done_at // self._steps + 1) * self._steps if self._steps else math.inf


class Monitor:
    saved = (
        *("_run", "_log", "_logging", "_evaluating", "_saving"),
        *("_episodes", "latest_return", "seconds"),
    )

    def __init__(
        self,
        run: Run,
        loop: AnyLoop,
        policy: PolicyCopy,
        saver: Saver,
        callbacks: Sequence[Callback],
    ) -> None:
        self.evaluate: Evaluate | None = loop.evaluator(run.policy)
        self.latest_return: float | None = None
        self.latest: dict[str, float] = {}  # Of each metric that this process has logged.
        self.is_advancing = False  # Between two updates, a run can be saved exactly.
        self._run = run
        self._loop = loop
        self._policy = policy
        self._saver = saver
        self._log = MetricsLog(saver.folder)
        self._episodes: list[Episode] = []  # Those that callbacks have seen, but no row holds yet.

        config = run.config
        tenth, hundredth = math.ceil(config.steps / 10), math.ceil(config.steps / 100)
        usual = max(tenth, min(loop.steps_between_restarts, config.steps))
        eval_every = usual if config.eval_every is None else config.eval_every
        self._logging = Period(config.log_every or min(hundredth, _MAX_DEFAULT_LOG_PERIOD))
        self._evaluating = Period(eval_every if self.evaluate else 0)
        self._saving = Period(tenth if config.checkpoint_every is None else config.checkpoint_every)
        self._next_due = 0.0
        self._hints = Hints(loop)
        has_agents = bool(loop.envs and loop.envs.spec.agents)
        self._is_self_play = has_agents and AgentSettings.of(config).self_play == "on"

        self._callbacks = callbacks
        self._on_episode = overriding(callbacks, "on_episode")
        self._on_update = overriding(callbacks, "on_update")
        self._tap: TransitionTap | None = None
        self._is_watched = bool(self._on_episode or self._on_update)

        self._earlier: dict[str, float] = {}  # The seconds of the processes before this one.
        self._clock_start = self._clock_stop = 0.0
        self._logged = self.seconds

    @property
    def seconds(self) -> dict[str, float]:
        """Over the whole run: `train` leaves out start-up and evaluation, `wall` nothing."""
        now = time.perf_counter()
        own = {
            "train": (self._clock_stop or now) - (self._clock_start or now),
            "wall": now - self._loop.job.created,
        }
        own.update(self._loop.collector.time_breakdown().items())
        return {name: seconds + self._earlier.get(name, 0) for name, seconds in own.items()}

    @seconds.setter
    def seconds(self, earlier: dict[str, float]) -> None:
        self._earlier = earlier

    @property
    def is_at_target(self) -> bool:
        target, reached = self._run.config.target_return, self.latest_return
        return target is not None and reached is not None and reached >= target

    def start(self) -> None:
        run, loop = self._run, self._loop
        self._count()
        self._policy.refresh()
        self._log.forget_after(self._logging.done_at)
        if listeners := overriding(self._callbacks, "on_transitions"):
            self._listen(listeners)
        run._call_envs = self._call_envs
        for callback in self._callbacks:
            callback.on_start(run)
        self._logged = self.seconds | {"steps": run.steps}
        loop.collector.stopwatch.skip()
        self._clock_start = time.perf_counter()
        self._stop_at_target()
        self.after_update()  # The process before may have been cut off while something was due.

    def after_update(self) -> None:
        run, loop = self._run, self._loop
        if self._is_watched:
            self._tell_callbacks()
        steps = run.steps = loop.steps
        if steps < self._next_due:
            return
        self._catch_up()
        evaluation = self._evaluate_and_keep_best() if steps >= self._evaluating.next else {}
        if steps >= self._logging.next or evaluation:
            self._log_row(evaluation)
        if steps >= self._saving.next:
            self._save()
        self._next_due = min(self._saving.next, self._evaluating.next, self._logging.next)
        loop.collector.stopwatch.skip()

    def pause(self) -> None:
        """The user's own code has a turn, and `run` is up to date for it."""
        self._loop.collector.rest()
        self._catch_up()
        self._paused_at = time.perf_counter()

    def unpause(self) -> None:
        self._clock_start += time.perf_counter() - self._paused_at
        self._loop.collector.stopwatch.skip()

    def save_while_paused(self) -> None:
        if self._saving.done_at < self._run.steps or not self._saver.folder.resumable():
            self.unpause()
            try:
                self._save()
            finally:
                self.pause()

    def tell_of_end(self) -> None:
        for callback in self._callbacks:
            callback.on_end(self._run)

    def finish(self) -> None:
        """Logs what no row holds yet, and saves the run as it is now."""
        self._count()
        steps = self._run.steps
        if has_news := self._logging.done_at < steps:
            self._catch_up()
        self._clock_stop = time.perf_counter()
        if has_news and steps < self._evaluating.next:  # Or a resumed run logs it, evaluated.
            self._log_row({})
        if has_news or self._saving.done_at < steps or not steps:
            self._save()

    def save_after_fault(self) -> bool:
        """Calls no callback, since one may be the cause. False if there is nothing to keep."""
        self._count()
        if self._clock_start and self._saving.done_at < self._run.steps:
            self._catch_up()
            self._clock_stop = self._clock_stop or time.perf_counter()
            self._save()
        return bool(self._clock_start and self._saving.done_at)

    def _call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        require_public(method)
        results = self._loop.collector.call_envs(method, own_copy(arguments))
        self._saver.note_call(method, arguments)
        return results

    def _listen(self, listeners: list[Callable[[Run, TransitionBatch], None]]) -> None:
        def deliver(batch: TransitionBatch) -> None:
            for listener in listeners:
                listener(self._run, batch)

        assert self._loop.envs is not None
        self._tap, self._is_watched = TransitionTap(self._loop.envs, deliver), True

    def _tell_callbacks(self) -> None:
        run, updates_before = self._run, self._run.gradient_steps
        self._count()
        if self._tap:
            self._tap.catch_up()
        episodes = self._loop.pop_episodes() if self._on_episode else []
        self._episodes += episodes
        for episode in episodes:
            for listener in self._on_episode:
                listener(run, episode)
        if self._on_update and run.gradient_steps > updates_before:
            self._policy.refresh()
            for listener in self._on_update:
                listener(run)

    def _count(self) -> None:
        run, loop = self._run, self._loop
        run.steps, run.env_steps = loop.steps, loop.env_steps
        run.gradient_steps = loop.learner.gradient_steps

    def _catch_up(self) -> None:
        """Waits for a GPU. If its updates went well, `run.policy` takes their result."""
        self._count()
        self._loop.place.check()
        self._policy.refresh()
        self._loop.collector.stopwatch.lap("update")

    def _save(self) -> None:
        stopwatch = self._loop.collector.stopwatch
        stopwatch.skip()
        self._log.flush()
        before, self._saving.done_at = self._saving.done_at, self._run.steps
        try:
            self._saver.save(self._run.policy, self, cut_short=self.is_advancing)
        except BaseException:
            self._saving.done_at = before
            raise
        if not self._clock_stop:  # The parts are those of `train_seconds`.
            stopwatch.lap("saving")

    def _evaluate_and_keep_best(self) -> dict[str, float]:
        assert self.evaluate
        self._loop.collector.rest()  # Or it would work on while the clock stands still.
        paused = time.perf_counter()
        try:
            evaluation = self.evaluate(SeedStream.PERIODIC_EVALUATION)
            if self._loop.steps_between_restarts:
                seed = SeedStream.ENVS.seed(self._run.config.seed, self._run.steps)
                self._loop.restart_episodes(seed)
                self._saver.note_call(RESTART, [seed])
            self.latest_return = evaluation.mean_return
            if self._is_best(evaluation):
                self._saver.save_as_best(self._run.policy, evaluation.mean_return)
            self._stop_at_target()
            for callback in self._callbacks:
                callback.on_evaluation(self._run, evaluation)
        finally:
            self._clock_start += time.perf_counter() - paused
        self._evaluating.done_at = self._run.steps
        means, keys = evaluation.info_means, self._run.config.log_info
        metrics = evaluation.metrics() | {f"info/{key}": means[key] for key in keys if key in means}
        return {f"eval/{name}": value for name, value in metrics.items()}

    def _is_best(self, evaluation: Evaluation) -> bool:
        if (best_return := self._saver.best_return) is None:
            return True
        if not isinstance(evaluation, Match):
            return evaluation.mean_return >= best_return
        # The snapshots grow stronger, so the best so far has to play the present ones too.
        holder, evaluate = self._title_holder
        self._saver.load_best(holder)
        defence = evaluate(SeedStream.PERIODIC_EVALUATION)
        assert isinstance(defence, Match)
        return evaluation.standing >= defence.standing

    @cached_property
    def _title_holder(self) -> tuple[Policy, Evaluate]:
        policy = copy_of(self._run.policy)
        evaluate = self._loop.evaluator(policy)
        assert evaluate
        return policy, evaluate

    def _stop_at_target(self) -> None:
        if self.is_at_target:
            self._run.stop("target_return")

    def _log_row(self, evaluation: dict[str, float]) -> None:
        run, before = self._run, self._logged
        self._logged = now = self.seconds | {"steps": run.steps}
        period = now["train"] - before["train"]
        # Few rows follow a save, and a new column would change those of earlier versions' runs.
        activities = [name for name in self._loop.collector.time_breakdown() if name != "saving"]
        metrics = {
            "gradient_steps": run.gradient_steps,
            "train_seconds": now["train"],
            "steps_per_second": (now["steps"] - before["steps"]) / period,
            **self._episode_metrics(),
            **evaluation,
            **self._loop.pop_metrics(),
            **{f"time/{name}": (now[name] - before[name]) / period for name in activities},
        }
        self._hints.look_at(metrics)
        logged = run.pop_logged()
        if taken := logged.keys() & {"env_steps", *metrics}:
            raise UsageError(f"the run logs {min(taken)!r} itself; give run.log another name")
        metrics |= logged
        try:
            for callback in self._callbacks:
                callback.on_log(run, metrics)
        finally:  # The metrics have been popped, so this is their only chance.
            self._log.write(run.steps, run.env_steps, metrics)
            self._logging.done_at = run.steps
            self.latest.update(metrics)

    def _episode_metrics(self) -> dict[str, float]:
        fresh = [] if self._on_episode else self._loop.pop_episodes()
        episodes, self._episodes = [Episode(*each) for each in self._episodes] + fresh, []
        if not episodes:
            return {}
        metrics = {
            "episode/return": statistics.fmean(episode.score for episode in episodes),
            "episode/length": statistics.fmean(episode.length for episode in episodes),
        }
        if self._is_self_play:  # The mean over opponents says nothing.
            del metrics["episode/return"]
        if (rate := success_rate(episodes)) is not None:
            metrics["episode/success_rate"] = rate
        return metrics
