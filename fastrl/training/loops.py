"""The training loops. Each serves every algorithm of its kind."""

from typing import Any, Protocol

from fastrl.algorithms.learner import Learner, Setup
from fastrl.collect.rollouts import RolloutCollector, empty_rollout
from fastrl.config.base import RunConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.envs import Envs
from fastrl.errors import UsageError
from fastrl.training.seeds import Stream


class Loop(Protocol):
    learner: Learner

    def advance(self) -> None:
        """Collects some experience and learns from it."""


def make_loop(learner_type: type, config: RunConfig, setup: Setup, envs: Envs) -> Loop:
    if isinstance(config, OnPolicyConfig):
        return OnPolicyLoop(learner_type, config, setup, envs)
    raise UsageError(f"no loop trains a {type(config).__name__}; derive it from OnPolicyConfig")


class OnPolicyLoop:
    def __init__(
        self, learner_type: type, config: OnPolicyConfig, setup: Setup, envs: Envs
    ) -> None:
        self._config = config
        self._envs = envs
        self._rollout = empty_rollout(envs.spec, config.horizon, config.num_envs)
        self.learner: Any = learner_type(config, setup, self._rollout)
        self._collector = RolloutCollector(envs, self.learner.policy, Stream.ACTOR.rng(config.seed))

    def advance(self) -> None:
        progress = self._envs.steps / self._config.steps
        last_obs = self._collector.collect(out=self._rollout)
        self.learner.update(last_obs, progress)
