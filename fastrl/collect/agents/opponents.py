"""Who a policy plays against: a random player, another policy, or its own earlier weights."""

import math

import numpy as np
import torch

from fastrl.buffers.memory import require_memory
from fastrl.collect.actor import Actor, Extras
from fastrl.collect.weights import PolicyCopy
from fastrl.config.agents import AgentSettings
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.policy import Policy
from fastrl.spec import MASK_KEY, Array, EnvSpec, Observations

_STRAY_CHANCE = 0.05
_SNAPSHOTS_PER_RUN = 20
_STEPS_PER_OPPONENT = 32  # Of all envs together.


class RandomPlayer:
    """Each legal choice is as likely as another, and real numbers are uniform in their bounds."""

    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        self._spec, self._rng = spec, rng
        self.in_env_units = ActionMapping(spec.actions).in_env_units

    def act(self, env_ids: Array, obs: Observations) -> tuple[Array, Extras]:
        action, choices = self._spec.zero_actions(len(env_ids)), self._spec.choices
        if choices:
            scores = self._rng.random((len(action), sum(choices.sizes))) + obs.get(MASK_KEY, 0)
            for column, own in enumerate(np.split(scores, choices.offsets[1:], axis=1)):
                action[:, column] = own.argmax(1)
        numbers = action[:, choices.width if choices else 0 :]
        numbers[:] = self._rng.uniform(-1, 1, numbers.shape)
        return action, {}

    def reset(self, env_ids: Array) -> None:
        pass


class VaryingActor(Actor):
    """Draws its moves, since two deterministic players would play the same game every time.

    A policy with nothing to draw, such as DQN's, now and then takes a random one.
    """

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        super().__init__(policy, rng)
        self.pad_batches()
        self._random, self._draw = RandomPlayer(policy.spec, rng), rng.random

    def act(self, env_ids: Array, obs: Observations) -> tuple[Array, Extras]:
        action, extras = super().act(env_ids, obs)
        if not self.policy.takes_noise:
            strays = self._draw((len(action), 1)) < _STRAY_CHANCE
            action = np.where(strays, self._random.act(env_ids, obs)[0], action)
        return action, extras


def copy_of(policy: Policy) -> Policy:
    return PolicyCopy(policy, on_host=False, concurrent=True).policy


class OpponentPool:
    """The latest snapshots of a policy. One `actor` plays them in turn, so acting is one batch."""

    saved = ("actor", "_playing", "_snapshots", "_taken", "_next_at", "_steps")

    def __init__(
        self, policy: Policy, settings: AgentSettings, run_steps: int, rng: np.random.Generator
    ) -> None:
        self._latest, self._rng, self._size = policy.state_dict(), rng, settings.opponents
        self._period = settings.snapshot_every or math.ceil(run_steps / _SNAPSHOTS_PER_RUN)
        needed = self._size * sum(each.nbytes for each in self._latest.values())
        require_memory(needed, f"a pool of {self._size:,} opponents")
        self._snapshots = {
            name: torch.zeros((self._size, *each.shape), dtype=each.dtype)
            for name, each in self._latest.items()
        }
        self._playing = copy_of(policy)
        self.actor = VaryingActor(self._playing, rng)
        self._taken = self._next_at = self._steps = 0

    def __len__(self) -> int:
        return min(self._taken, self._size)

    def before_step(self, env_steps: int) -> None:
        if env_steps >= self._next_at:
            for name, tensor in self._latest.items():
                self._snapshots[name][self._taken % self._size] = tensor
            self._taken, self._next_at = self._taken + 1, env_steps + self._period
        if not self._steps % _STEPS_PER_OPPONENT:
            self.load(int(self._rng.integers(len(self))), self._playing)
        self._steps += 1

    def load(self, index: int, into: Policy) -> None:
        into.load_state_dict({name: stack[index] for name, stack in self._snapshots.items()})
