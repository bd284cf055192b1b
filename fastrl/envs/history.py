"""Stacks each environment's last few observations."""

from collections.abc import Iterable

import numpy as np

from fastrl.spec import Array, Observations


class History:
    """[N, *shape] -> [N, depth, *shape], oldest first, for the given keys."""

    saved_with_episodes = ("stacks",)

    def __init__(self, keys: Iterable[str], depth: int) -> None:
        self._keys = list(keys)
        self._depth = depth
        self.stacks: Observations = {}

    def restart(self, obs: Observations) -> Observations:
        self.stacks = {key: obs[key][:, None].repeat(self._depth, axis=1) for key in self._keys}
        # Copies, or a caller that edits an observation in place would edit the next ones too.
        return obs | {key: stack.copy() for key, stack in self.stacks.items()}

    def push(self, obs: Observations, envs: Array | None, was_reset: Array | None) -> Observations:
        """`was_reset` marks the rows that begin an episode, which fill their whole stack."""
        rows = slice(None) if envs is None else envs
        stacked = dict(obs)
        for key, stacks in self.stacks.items():
            newest = obs[key][:, None]
            stacked[key] = stack = np.concatenate((stacks[rows, 1:], newest), axis=1)
            if was_reset is not None:
                stack[was_reset] = newest[was_reset]
            stacks[rows] = stack
        return stacked

    def begin_anew(self, first_obs: Observations, ended: Array) -> Observations:
        """After a `push` of all envs, of which those that `ended` have been reset at once."""
        for key, stacks in self.stacks.items():
            stacks[ended] = first_obs[key][ended, None]
        return first_obs | {key: stacks.copy() for key, stacks in self.stacks.items()}
