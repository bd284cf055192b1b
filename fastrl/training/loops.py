"""The training loops. Each serves every algorithm of its kind, with either way to collect."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from fastrl.algorithms.learner import (
    Learner,
    OffPolicyLearner,
    OnPolicyLearner,
    Setup,
    empty_rollout,
)
from fastrl.collect.async_rollouts import AsyncRolloutCollector
from fastrl.collect.async_transitions import AsyncTransitionCollector
from fastrl.collect.background import Background
from fastrl.collect.host_copy import CollectorOnHost, acts_on_host
from fastrl.collect.rollouts import RolloutCollector
from fastrl.collect.stopwatch import Stopwatch
from fastrl.collect.transitions import TransitionCollector
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.envs import Envs
from fastrl.nets.policy import Policy
from fastrl.training.feeders import Feeder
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


def _in_turns(make: Callable[[Policy], Any], learner: Learner) -> Any:
    """The sync collector that `make` gives, acting where that is quickest."""
    policy = learner.policy
    if policy.place.is_host or not acts_on_host(policy):
        return make(policy)
    return CollectorOnHost(make, policy, lambda: learner.gradient_steps)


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
            else _in_turns(partial(RolloutCollector, envs, rng=rng), self.learner)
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
        self, learner_type: type, config: OffPolicyConfig, setup: Setup, envs: Envs, replay: Feeder
    ) -> None:
        self._config = config
        self._replay = replay
        self.learner: OffPolicyLearner = learner_type(config, setup, replay.transitions)
        policy, rng = self.learner.policy, Stream.ACTOR.rng(config.seed)
        self.collector = (
            AsyncTransitionCollector(envs, policy, config, rng)
            if config.collect == "async"
            else _in_turns(partial(TransitionCollector, envs, config=config, rng=rng), self.learner)
        )
        self._lap = self.collector.stopwatch.lap

    def advance(self) -> None:
        self.collector.collect(out=self._replay.intake)
        steps = self.collector.env_steps
        owed = self._config.updates_due(steps) - self.learner.gradient_steps
        if owed and self._replay.buffer.num_drawable:
            self.learner.begin_burst(steps)
            self._replay.feed(self._update, owed, steps)

    def pop_metrics(self) -> dict[str, float]:
        config, steps = self._config, self.collector.env_steps
        metrics = self.learner.pop_metrics()
        if config.epsilon_start or config.epsilon_end:
            metrics["epsilon"] = config.epsilon_at(steps)
        if config.replay == "prioritized":
            metrics["beta"] = config.beta_at(steps)
        return metrics

    def _update(self) -> None:
        self._lap("buffer")
        self.learner.update()
        self._lap("update")
