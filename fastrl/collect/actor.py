"""Chooses actions for batches of environments."""

from collections.abc import Iterator
from typing import ClassVar, TypeAlias

import numpy as np

from fastrl.buffers import RolloutBuffer
from fastrl.collect.memory import EnvMemory
from fastrl.engine.graphed import pass_on_arrays
from fastrl.envs import Envs, Step
from fastrl.nets.critic import CriticMemory
from fastrl.nets.policy import Policy
from fastrl.saved import Saved, SavedKey
from fastrl.spec import Array, EnvSpec, Observations

Extras: TypeAlias = dict[str, Array]  # What an actor gives beside its actions, a row for each env.


class Actor:
    """Runs a policy as it is at each call: in one native call or CUDA graph, for any network.

    It draws actions from `rng`, or takes the deterministic ones without it. A subclass may keep
    state for each env, which it lists in `saved_with_episodes`, and may declare other extras.
    A policy with memory adds the `memory_extras` to those.
    """

    saved: Saved = ("_rng",)
    saved_with_episodes: Saved = (SavedKey("memory", attribute="_memory", optional=True),)
    extras: ClassVar[Extras] = {"log_prob": np.zeros((), np.float32)}  # One env's, as an example.
    has_state = False  # Whether `reset` has anything to do.

    def __init__(
        self,
        policy: Policy,
        rng: np.random.Generator | None = None,
        critics: CriticMemory | None = None,
    ) -> None:
        """The states of `critics` move along with the policy's."""
        self.policy = policy
        self._memory = EnvMemory(policy, critics or CriticMemory()) if policy.has_memory else None
        self.has_state = self.has_state or policy.has_memory
        self.in_env_units = policy.mapping.in_env_units
        self._rng = rng
        self._drawn: Iterator[Array] = iter(())
        self._pass = pass_on_arrays(policy.sample, policy, "Acting")
        # (obs, noise) -> (action, log_prob), with none of the actor's state or noise.
        self.forward = self._pass.run

    def act(self, env_ids: Array, obs: Observations) -> tuple[Array, Extras]:
        """Actions [N, width] as learners see them, for a row of `obs` from each of these envs."""
        noise = self._next_noise(len(env_ids))
        if self._memory is None:
            action, log_prob = self.forward(obs, noise)
            return action, {"log_prob": log_prob}
        action, log_prob, extras = self._memory.act(env_ids, obs, noise)
        return action, extras | {"log_prob": log_prob}

    def reset(self, env_ids: Array) -> None:
        """The next action of each of these envs is the first of an episode."""
        if self._memory is not None:
            self._memory.reset(env_ids)

    def reset_restarted(self, env_ids: Array, step: Step, envs: Envs) -> None:
        """Resets for those of these envs in which `step` began a new episode."""
        if not self.has_state:
            return
        if envs.resets_at_once:
            self.reset(env_ids[step.terminated | step.truncated])
        elif np.count_nonzero(step.valid) < len(env_ids):
            self.reset(env_ids[~step.valid])

    def prepare(self, spec: EnvSpec, rows: int) -> None:
        """Plans for sampling in this many such envs now, rather than on first use."""
        noise = self.policy.draw_noise(np.random.default_rng(0), rows)
        (self._memory or self._pass).prepare(spec.zeros(rows), noise)

    def pad_batches(self) -> None:
        """For a caller whose batches vary in size, and whose runs must resume exactly."""
        (self._memory or self._pass).pad_batches()

    def recalled(self, env_ids: Array) -> Extras:
        """The `memory_extras` that acting in these envs would give now."""
        return {} if self._memory is None else self._memory.recalled(env_ids)

    def draw_ahead(self, steps: int, rows: int) -> None:
        """Draws the noise of the next calls of `act` at once, which is quicker."""
        noise = self.policy.draw_noise(self._rng, steps, rows) if self._rng else None
        self._drawn = iter(() if noise is None else noise)

    def _next_noise(self, rows: int) -> Array | None:
        if (noise := next(self._drawn, None)) is not None:
            return noise
        return self.policy.draw_noise(self._rng, rows) if self._rng else None


def empty_rollout(
    spec: EnvSpec,
    horizon: int,
    num_envs: int,
    extras: Extras = Actor.extras,
    *,
    with_final_obs: bool = False,
) -> RolloutBuffer:
    """With a field for each part of a step, and for each of an actor's `extras`.

    Envs that reset at once need `final_obs`, which counts only in the rows that are truncated.
    """
    example = {
        "obs": spec.zeros(num_envs),
        "action": spec.zero_actions(num_envs),
        **{name: np.repeat(row[None], num_envs, axis=0) for name, row in extras.items()},
        "reward": np.zeros(num_envs, np.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), np.zeros(num_envs, bool)),
        **({"final_obs": spec.zeros(num_envs)} if with_final_obs else {}),
    }
    return RolloutBuffer(horizon, num_envs, example=example)
