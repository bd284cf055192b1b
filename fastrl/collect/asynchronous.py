"""The collectors that work in the background, each environment at its own pace."""

import math
from collections import deque

import numpy as np

from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.actor import Actor, Extras, empty_rollout
from fastrl.collect.collector import Observe, TransitionWriter
from fastrl.collect.memory import memory_extras
from fastrl.collect.synchronous import action_after, add_step
from fastrl.collect.thread import AsyncCollector, CollectorThread
from fastrl.collect.weights import PolicyCopy
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.envs import Envs, Step
from fastrl.envs.batch import OUTCOME_FIELDS
from fastrl.spec import Array, Observations

# Long enough to even out step times and to spread the cost of handing over the weights.
_LEAST_ROUND_STEPS = 16


class AsyncRolloutCollector(AsyncCollector[RolloutBuffer, Observations]):
    """A round is a rollout. Steps go into a ring, from which each full rollout is copied."""

    def __init__(
        self, envs: Envs, actor: Actor, config: RolloutConfig, weights: PolicyCopy
    ) -> None:
        """The actor's policy is that of `weights`."""
        super().__init__()
        self.env_steps = envs.steps
        self.envs = envs
        self.thread = CollectorThread(self, envs, weights, config.horizon, config.steps)
        self._counted_steps = envs.steps
        self._actor = actor
        actor.prepare(envs.spec, envs.num_envs)
        self._horizon = config.horizon
        # The rollout that is due, the next, and the observations which that one leads to.
        length = 2 * config.horizon + 1
        extras = actor.extras | memory_extras(config.sequencing)
        self._ring = ring = empty_rollout(
            envs.spec, length, envs.num_envs, extras, with_final_obs=envs.resets_at_once
        )
        self._obs: Observations = ring.flat("obs")
        self._fields = {name: ring.flat(name) for name in ring.names}
        self._handed_rounds = self._counted_rounds = 0
        for key, first in envs.reset().items():
            ring["obs"][key][0] = first

    def collect(self, out: RolloutBuffer) -> Observations:
        self.env_steps = self.thread.next_round()
        self.stopwatch.lap("waiting")
        ring, times = self._ring, self._times(self._handed_rounds)
        self._handed_rounds += 1
        for source, target in zip(ring.arrays(), out.arrays(), strict=True):
            source.take(times, 0, target, mode="wrap")
        out.mark_full()
        last = (times[-1] + 1) % ring.horizon
        last_obs = {key: source[last].copy() for key, source in ring["obs"].items()}
        self.stopwatch.lap("buffer")
        return last_obs

    def act(self, envs: Array, numbers: Array) -> tuple[Array, Extras]:
        rows = self._rows(envs, numbers)
        obs = {key: storage.take(rows, 0) for key, storage in self._obs.items()}
        action, extras = self._actor.act(envs, obs)
        self._fields["action"][rows] = action
        for name, values in extras.items():
            self._fields[name][rows] = values
        return action, extras

    def store(self, envs: Array, numbers: Array, step: Step) -> None:
        rows, next_rows = self._rows(envs, numbers), self._rows(envs, numbers + 1)
        for name, values in zip(OUTCOME_FIELDS, step[1:], strict=True):
            self._fields[name][rows] = values
        for key, storage in self._obs.items():
            storage[next_rows] = self.envs.latest_obs[key]
        for key, storage in self._fields.get("final_obs", {}).items():
            storage[rows[step.truncated]] = step.obs[key][step.truncated]
        self._actor.reset_restarted(envs, step, self.envs)

    def learnable_steps(self, full_rounds: int) -> int:
        if full_rounds > self._counted_rounds:
            valid = self._ring["valid"][self._times(self._counted_rounds)]
            self._counted_steps += int(np.count_nonzero(valid))
            self._counted_rounds += 1
        return self._counted_steps

    def _times(self, rollout: int) -> Array:
        return (rollout * self._horizon + np.arange(self._horizon)) % self._ring.horizon

    def _rows(self, envs: Array, numbers: Array) -> Array:
        return numbers % self._ring.horizon * self._ring.num_envs + envs


class AsyncTransitionCollector(AsyncCollector[TransitionWriter, None]):
    saved = ("_actor",)

    def __init__(
        self,
        envs: Envs,
        actor: Actor,
        config: OffPolicyConfig,
        observe: Observe | None,
        weights: PolicyCopy,
    ) -> None:
        """The actor's policy is that of `weights`."""
        super().__init__()
        self.env_steps = envs.steps
        self.envs = envs
        round_steps = max(_LEAST_ROUND_STEPS, math.ceil(config.train_every / envs.num_envs))
        self.thread = CollectorThread(self, envs, weights, round_steps, config.steps)
        self._collected = envs.steps  # Of which `env_steps` have been handed out.
        self._burst_steps = max(envs.num_envs, config.train_every)
        self._actor = actor
        actor.prepare(envs.spec, envs.num_envs)
        self._config = config
        self._observe = observe
        self._obs = {key: first.copy() for key, first in envs.reset().items()}
        self._action = envs.spec.zero_actions(envs.num_envs)
        examples = memory_extras(config.sequencing).items()
        self._extras = {name: np.repeat(row[None], envs.num_envs, 0) for name, row in examples}
        if config.learns_next_action:
            self._action[:] = actor.act(np.arange(envs.num_envs), self._obs)[0]
        # The learner reads its normaliser during updates, so only its own thread may change it.
        self._unobserved: deque[tuple[Observations, Array]] = deque()

    def collect(self, out: TransitionWriter) -> None:
        """Hands out one burst's steps, first waiting for a round if the last is used up.

        So targets, schedules and logs move as in sync. `out` must be the same buffer each time.
        """
        self.thread.raise_error()
        if self.env_steps == self._collected:
            self._buffer = out
            self._collected = self.thread.next_round()
            self.stopwatch.lap("waiting")
            if self._observe:
                for _ in range(len(self._unobserved)):
                    self._observe(*self._unobserved.popleft())
        self.env_steps += self._burst_steps
        if self._collected - self.env_steps < self._burst_steps:  # The remainder goes along.
            self.env_steps = self._collected

    def act(self, envs: Array, numbers: Array) -> tuple[Array, Extras]:
        if not self._config.learns_next_action:  # Otherwise `store` had to choose already.
            self._action[envs], extras = self._actor.act(envs, self._obs_of(envs))
            for name, values in extras.items():
                self._extras[name][envs] = values
        return self._action.take(envs, 0), {}

    def store(self, envs: Array, numbers: Array, step: Step) -> None:
        obs, action, next_action = self._obs_of(envs), self._action.take(envs, 0), None
        self._actor.reset_restarted(envs, step, self.envs)
        if self._observe:
            self._unobserved.append((obs, step.valid))
        if self._config.learns_next_action:
            self._action[envs] = chosen = self._actor.act(envs, self.envs.latest_obs)[0]
            next_action = action_after(step, chosen, self._actor, self.envs)
        extras = {name: latest.take(envs, 0) for name, latest in self._extras.items()}
        add_step(self._buffer, self._config, obs, action, step, next_action, envs, extras)
        for key, latest in self._obs.items():
            latest[envs] = self.envs.latest_obs[key]

    def learnable_steps(self, full_rounds: int) -> int:
        return self.envs.steps

    def _obs_of(self, envs: Array) -> Observations:
        return {key: latest.take(envs, 0) for key, latest in self._obs.items()}
