"""Keeps a learner's running statistics of observations and rewards up to date."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from fastrl.algorithms.common.learner import Learner
from fastrl.buffers import RolloutBuffer
from fastrl.checkpoint.initial_weights import critics_own_inputs
from fastrl.checkpoint.state import parts_of
from fastrl.collect.collector import TransitionWriter
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.cuda.placement import Placement, on_host
from fastrl.nets.normalizer import EPSILON, RewardScaler
from fastrl.optim import Knobs
from fastrl.spec import Array, Observations

_ROOM = 0.8  # Of the atoms' range, the most that a return which was seen may take.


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


class ReturnScaler:
    """Fits returns to a critic's atoms, by the transitions that pass through it into replay.

    Each batch's rewards are divided by the standard deviation of the running discounted sums, or
    by more, if the largest sum so far would not fit. A sum goes on past a time limit, as values do.
    """

    saved = ("_moments", "_largest", "_knobs", "_sums")

    def __init__(
        self, config: OffPolicyConfig, writer: TransitionWriter, reward: Tensor, place: Placement
    ) -> None:
        """`reward` is the batch's."""
        assert config.return_support
        self._writer, self._reward, self._gamma = writer, reward, config.gamma
        self._limit = _ROOM * config.return_support.high
        self._sums = [0.0] * config.num_envs
        self._moments, self._largest = [0.0, 0.0, 0.0], 0.0
        self._knobs = Knobs(place, scale=1.0)
        self.scale = self._knobs.scale

    def add(self, **step: Any) -> None:
        self._writer.add(**step)
        sums, gamma, largest = self._sums, self._gamma, self._largest
        count, total, squares = self._moments
        envs = range(len(sums)) if step["env_ids"] is None else step["env_ids"].tolist()
        rows = (step[name].tolist() for name in ("reward", "terminated", "valid"))
        # Row by row, since an env may come several times, and for a few envs it is the quickest.
        for env, reward, terminated, valid in zip(envs, *rows, strict=True):
            if valid:
                summed = gamma * sums[env] + reward
                sums[env] = 0.0 if terminated else summed
                count, total, squares = count + 1, total + summed, squares + summed * summed
                largest = max(largest, abs(summed), abs(reward))
        self._moments, self._largest = [count, total, squares], largest
        if largest:
            std = math.sqrt(max(squares / count - (total / count) ** 2, 0))
            self._knobs.set("scale", 1 / max(std, largest / self._limit, 1e-30))

    def rescale(self) -> None:
        self._reward.mul_(self.scale)
