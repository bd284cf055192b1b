"""Keeps a learner's running statistics of observations and rewards up to date."""

from contextlib import AbstractContextManager, nullcontext

from fastrl.algorithms.common.learner import Learner
from fastrl.buffers import RolloutBuffer
from fastrl.checkpoint.initial_weights import critics_own_inputs
from fastrl.checkpoint.state import parts_of
from fastrl.cuda.placement import on_host
from fastrl.nets.normalizer import EPSILON, RewardScaler
from fastrl.spec import Array, Observations


class Normalizers:
    """Loops update these, so that no learner has to."""

    def __init__(self, learner: Learner, eps: float = EPSILON) -> None:
        every = learner.policy.inputs, *critics_own_inputs(learner)
        self.inputs = [each for each in every if each.normalizer]
        self._of_policy = learner.policy.inputs.normalizer
        self.scalers = [each for each in parts_of(learner, RewardScaler) if each.is_on]
        of_inputs = (each.normalizer for each in self.inputs if each.normalizer)
        for normalizer in *of_inputs, *(scaler.normalizer for scaler in self.scalers):
            normalizer.eps = eps

    def observe(self, obs: Observations, valid: Array | None = None) -> None:
        for inputs in self.inputs:
            inputs.observe(obs, valid)

    def observe_rollout(self, rollout: RolloutBuffer) -> None:
        if self.inputs:
            self.observe(rollout.flat("obs"), rollout.flat("valid"))
        for scaler in self.scalers:
            ended = rollout["terminated"] | rollout["truncated"]
            scaler.update(*map(on_host, (rollout["reward"], ended, rollout["valid"])))

    def end_episodes(self) -> None:
        for scaler in self.scalers:
            scaler.open_sums[:] = 0

    def observing(self, rollout: RolloutBuffer) -> AbstractContextManager[None]:
        """Takes in a rollout. In the block, a user's learner cannot count its rows again."""
        self.observe_rollout(rollout)
        return self._of_policy.held() if self._of_policy else nullcontext()
