"""Decides which environments may step, so that none runs away from the others or the learner."""

import numpy as np

from fastrl.spec import Array


class Pacer:
    """Round k is every environment's steps from `k * round_steps` up to the next round's.

    An environment is never more than a round ahead of the slowest, and never enters round k + 2
    before the learner is done with round k. So a policy lags by at most one round.
    """

    def __init__(self, num_envs: int, batch_size: int, round_steps: int) -> None:
        self._batch_size = batch_size
        self._round_steps = round_steps
        self._steps = np.zeros(num_envs, np.int64)  # That have arrived, reset rows included.
        self._is_idle = np.ones(num_envs, bool)
        self._slowest = 0
        self._in_flight = 0

    @property
    def full_rounds(self) -> int:
        return self._slowest // self._round_steps

    @property
    def can_receive(self) -> bool:
        """False after `release` only if a full round awaits the learner."""
        return self._in_flight >= self._batch_size

    def release(self, learned_rounds: int) -> tuple[Array, Array]:
        """The environments to step now, in order, and the number of each one's step."""
        limit = (learned_rounds + 2) * self._round_steps
        lead = self._slowest + self._round_steps
        goes = self._is_idle & (self._steps < min(lead, limit))
        missing = self._batch_size - self._in_flight - np.count_nonzero(goes)
        if missing > 0 and lead < limit:
            # Only a whole batch can arrive, so some leaders go along with the stragglers. All
            # these arrive together, which leaves the lead as it is.
            goes[(self._is_idle > goes).nonzero()[0][:missing]] = True
        (envs,) = goes.nonzero()
        self._is_idle[envs] = False
        self._in_flight += len(envs)
        return envs, self._steps[envs]

    def arrive(self, envs: Array) -> Array:
        """Gives the number of the step that each of these environments has finished."""
        numbers = self._steps[envs]
        self._steps[envs] = numbers + 1
        self._is_idle[envs] = True
        self._in_flight -= len(envs)
        self._slowest = self._steps.item(self._steps.argmin())  # Several times faster than min.
        return numbers
