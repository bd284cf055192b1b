"""The state of memory in each environment, as a policy acts there."""

from functools import partial

import numpy as np
from torch import Tensor

from fastrl.config.memory import Sequencing
from fastrl.engine.graphed import pass_on_arrays
from fastrl.nets.critic import CriticMemory
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.recall import Recall, Recalled
from fastrl.spec import Array, Observations


def memory_extras(sequencing: Sequencing | None, dtype: type = np.float32) -> dict[str, Array]:
    """One env's, as an example: the state before a step, and whether that begins an episode."""
    if sequencing is None:
        return {}
    return {"state": np.zeros(sequencing.state_shape, dtype), "is_first": np.zeros((), bool)}


def act_and_remember(
    policy: Policy, critics: CriticMemory, obs: Tensors, state: Tensor, noise: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Actions, their log-probabilities, and the next state [N, networks, S]."""
    recalled = Recalled(obs, Recall(state))
    action, log_prob = policy.sample(recalled, noise)
    critics(recalled)
    return action, log_prob, recalled.recall.state_after()


class EnvMemory:
    """It has a row for each env that it has been told of."""

    saved_with_episodes = ("_state", "_is_first")

    def __init__(self, policy: Policy, critics: CriticMemory) -> None:
        self._pass = pass_on_arrays(partial(act_and_remember, policy, critics), policy, "Acting")
        shape = 1 + len(critics.trunks), len(policy.initial_state())
        self._state, self._is_first = np.zeros((0, *shape), np.float32), np.zeros(0, bool)

    def prepare(self, obs: Observations, noise: Array | None) -> None:
        env_ids = np.arange(len(next(iter(obs.values()))))
        self.reset(env_ids)
        self._pass.prepare(obs, self._state[env_ids], noise)

    def act(
        self, env_ids: Array, obs: Observations, noise: Array | None
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Actions, their log-probabilities, and the `memory_extras` of this step."""
        extras = self.recalled(env_ids)
        action, log_prob, self._state[env_ids] = self._pass.run(obs, extras["state"], noise)
        self._is_first[env_ids] = False
        return action, log_prob, extras

    def recalled(self, env_ids: Array) -> dict[str, Array]:
        self._make_room(env_ids)
        return {"state": self._state.take(env_ids, 0), "is_first": self._is_first.take(env_ids)}

    def pad_batches(self) -> None:
        self._pass.pad_batches()

    def reset(self, env_ids: Array) -> None:
        if len(env_ids):
            self._make_room(env_ids)
            self._state[env_ids], self._is_first[env_ids] = 0, True

    def _make_room(self, env_ids: Array) -> None:
        if (more := int(env_ids.max()) + 1 - len(self._state)) > 0:
            self._state = np.pad(self._state, [(0, more), (0, 0), (0, 0)])
            self._is_first = np.pad(self._is_first, (0, more), constant_values=True)
