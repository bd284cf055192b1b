"""The training loops. Each serves every algorithm of its kind, with either way to collect."""

from typing import Protocol

from fastrl.algorithms.learner import Learner, OffPolicyLearner, OnPolicyLearner, Setup
from fastrl.collect.async_rollouts import AsyncRolloutCollector
from fastrl.collect.async_transitions import AsyncTransitionCollector
from fastrl.collect.background import Background
from fastrl.collect.rollouts import RolloutCollector, empty_rollout
from fastrl.collect.stopwatch import Stopwatch
from fastrl.collect.transitions import TransitionCollector
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.envs import Envs
from fastrl.training.replay import Replay
from fastrl.training.seeds import Stream


class Collector(Protocol):
    stopwatch: Stopwatch  # Of the learner's thread.

    @property
    def env_steps(self) -> int:
        """The transitions that the learner has been given."""

    @property
    def background(self) -> Background | None: ...


class Loop(Protocol):
    @property
    def learner(self) -> Learner: ...

    @property
    def collector(self) -> Collector: ...

    def advance(self) -> None:
        """Collects some experience, and learns as much as it has earned."""

    def pop_metrics(self) -> dict[str, float]: ...


class OnPolicyLoop:
    def __init__(
        self, learner_type: type, config: OnPolicyConfig, setup: Setup, envs: Envs
    ) -> None:
        self._config = config
        self._rollout = empty_rollout(envs.spec, config.horizon, config.num_envs)
        self.learner: OnPolicyLearner = learner_type(config, setup, self._rollout)
        policy, rng = self.learner.policy, Stream.ACTOR.rng(config.seed)
        self.collector = (
            AsyncRolloutCollector(envs, policy, config, rng)
            if config.collect == "async"
            else RolloutCollector(envs, policy, rng)
        )

    def advance(self) -> None:
        progress = self.collector.env_steps / self._config.steps
        last_obs = self.collector.collect(out=self._rollout)
        self.learner.update(last_obs, progress)
        self.collector.stopwatch.lap("update")

    def pop_metrics(self) -> dict[str, float]:
        return self.learner.pop_metrics()


class OffPolicyLoop:
    def __init__(
        self, learner_type: type, config: OffPolicyConfig, setup: Setup, envs: Envs, replay: Replay
    ) -> None:
        self._config = config
        self._replay = replay
        self.learner: OffPolicyLearner = learner_type(config, setup, replay.transitions)
        policy, rng = self.learner.policy, Stream.ACTOR.rng(config.seed)
        self.collector = (
            AsyncTransitionCollector(envs, policy, config, rng)
            if config.collect == "async"
            else TransitionCollector(envs, policy, config, rng)
        )
        self._lap = self.collector.stopwatch.lap
        self._steps_per_burst = max(config.num_envs, config.train_every)

    def advance(self) -> None:
        steps = self.collector.env_steps
        self.collector.collect(out=self._replay.buffer)
        collected = self.collector.env_steps
        if background := self.collector.background:
            # A whole round comes in bursts too, so that targets and schedules move as in sync.
            while (steps := steps + self._steps_per_burst) < collected:
                self._burst(steps)
                background.raise_error()
        self._burst(collected)

    def pop_metrics(self) -> dict[str, float]:
        config, steps = self._config, self.collector.env_steps
        metrics = self.learner.pop_metrics()
        if config.epsilon_start or config.epsilon_end:
            metrics["epsilon"] = config.epsilon_at(steps)
        if config.replay == "prioritized":
            metrics["beta"] = config.beta_at(steps)
        return metrics

    def _burst(self, env_steps: int) -> None:
        owed = self._config.updates_due(env_steps) - self.learner.gradient_steps
        if owed and self._replay.buffer.num_drawable:
            self.learner.begin_burst(env_steps)
            self._replay.feed(self._update, owed, env_steps)

    def _update(self) -> None:
        self._lap("buffer")
        self.learner.update()
        self._lap("update")
