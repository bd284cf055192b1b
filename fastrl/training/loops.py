"""The training loops. Each serves every algorithm of its kind."""

from typing import Protocol

from fastrl.algorithms.learner import Learner, OffPolicyLearner, OnPolicyLearner, Setup
from fastrl.collect.rollouts import RolloutCollector, empty_rollout
from fastrl.collect.transitions import TransitionCollector
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.envs import Envs
from fastrl.training.replay import Replay
from fastrl.training.seeds import Stream


class Loop(Protocol):
    @property
    def learner(self) -> Learner: ...

    def advance(self) -> None:
        """Collects some experience, and learns as much as it has earned."""

    def pop_metrics(self) -> dict[str, float]: ...


class OnPolicyLoop:
    def __init__(
        self, learner_type: type, config: OnPolicyConfig, setup: Setup, envs: Envs
    ) -> None:
        self._config = config
        self._envs = envs
        self._rollout = empty_rollout(envs.spec, config.horizon, config.num_envs)
        self.learner: OnPolicyLearner = learner_type(config, setup, self._rollout)
        self._collector = RolloutCollector(envs, self.learner.policy, Stream.ACTOR.rng(config.seed))

    def advance(self) -> None:
        progress = self._envs.steps / self._config.steps
        last_obs = self._collector.collect(out=self._rollout)
        self.learner.update(last_obs, progress)

    def pop_metrics(self) -> dict[str, float]:
        return self.learner.pop_metrics()


class OffPolicyLoop:
    def __init__(
        self, learner_type: type, config: OffPolicyConfig, setup: Setup, envs: Envs, replay: Replay
    ) -> None:
        self._config = config
        self._envs = envs
        self._replay = replay
        self.learner: OffPolicyLearner = learner_type(config, setup, replay.transitions)
        rng = Stream.ACTOR.rng(config.seed)
        self._collector = TransitionCollector(envs, self.learner.policy, config, rng)

    def advance(self) -> None:
        learner, replay = self.learner, self._replay
        self._collector.collect(out=replay.buffer)
        steps = self._envs.steps
        owed = self._config.updates_due(steps) - learner.gradient_steps
        if owed and replay.buffer.num_drawable:
            learner.begin_burst(steps)
            replay.feed(learner.update, owed, steps)

    def pop_metrics(self) -> dict[str, float]:
        config, steps = self._config, self._envs.steps
        metrics = self.learner.pop_metrics()
        if config.epsilon_start or config.epsilon_end:
            metrics["epsilon"] = config.epsilon_at(steps)
        if config.replay == "prioritized":
            metrics["beta"] = config.beta_at(steps)
        return metrics
