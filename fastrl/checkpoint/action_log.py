"""The actions of a sync run. Playing them again brings new environments to where the old were."""

import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastrl.envs import Envs, Step
from fastrl.envs.simulator import Outcome
from fastrl.errors import TrainingError
from fastrl.files import GrowingFile
from fastrl.runs.folder import RunFolder
from fastrl.spec import Array, Observations

MAX_BYTES = 1 << 30
_STEPS_PER_CHECKSUM = 64  # Of one environment.
_SHARE_TO_JUDGE_PACE = 0.1  # Of the time that a replay may take.


class DivergedError(Exception):
    """The environments cannot be brought back. The message completes "because ..."."""


class ActionLog:
    """Watches environments from their first step until they have taken `most_steps`."""

    def __init__(self, envs: Envs, folder: RunFolder, first_step: int, most_steps: int) -> None:
        self.path = folder.action_log(first_step)
        self._file = GrowingFile(self.path, folder.require_held)
        self._envs = envs
        self._row_bytes = envs.num_envs * envs.blank_action.nbytes
        self._most_rows = min(most_steps // envs.num_envs, MAX_BYTES // self._row_bytes)
        self._rows = 0
        self._checksums: list[int] = []
        self._is_in_flight = False
        self._at_moment: Callable[[int], None] | None = None
        envs.watchers.append(self)

    @property
    def moment(self) -> int:
        """Counts both halves of each step: it is odd while one is in flight."""
        return 2 * self._rows + self._is_in_flight

    def on_restart(self) -> None:
        self._is_in_flight = False

    def on_send(self, envs: Array, actions: Array, extras: Mapping[str, Array]) -> None:
        self._sent, self._is_in_flight = actions, True
        if at_moment := self._at_moment:  # The checkpoint may have had this step in flight.
            self._at_moment = None
            at_moment(self.moment)

    def on_step(self, envs: Array, step: Step, outcome: Outcome) -> None:
        self._rows, self._is_in_flight = self._rows + 1, False
        if self._rows > self._most_rows:
            return
        self._file.append(self._sent.data)
        if not self._rows % _STEPS_PER_CHECKSUM:
            self._checksums.append(_checksum(step.obs, step.reward))

    def mark(self) -> dict[str, Any] | None:
        """Flushes the log to disk, and gives what `replay` needs. None once the log is full."""
        if self._rows > self._most_rows:
            return None
        self._file.flush(sync=True)
        return {
            "rows": self._rows,
            "crc32": self._file.crc,
            "checksums": self._checksums,
            "last_checksum": _checksum(self._envs.latest_obs),
        }

    def replay(
        self,
        mark: dict[str, Any],
        at_moment: Callable[[int], None],
        report: Callable[[int], None],
        seconds: float,
    ) -> None:
        """Steps the environments, which have just been reset, and logs on from there.

        `at_moment` does whatever else was done to the environments by each `moment`.
        It gives up as soon as its pace shows that it would take more than `seconds`.
        """
        envs, rows, checksums = self._envs, mark["rows"], mark["checksums"]
        actions = self._read(rows, mark["crc32"])
        envs.watchers.remove(self)
        start = time.perf_counter()
        for row, sent in enumerate(actions, 1):
            try:
                at_moment(2 * row - 2)
                envs.send(envs.spec.actions.from_env(sent))
                at_moment(2 * row - 1)
                step = envs.recv()[1]
            except TrainingError as error:
                raise DivergedError(f"playing its actions again failed: {error}") from error
            if not row % _STEPS_PER_CHECKSUM:
                self._require(checksums[row // _STEPS_PER_CHECKSUM - 1], step.obs, step.reward)
                report(envs.steps)
            spent = time.perf_counter() - start
            if (
                row < rows
                and spent > _SHARE_TO_JUDGE_PACE * seconds
                and spent * rows > seconds * row
            ):
                raise DivergedError(
                    f"playing its actions again would take about {spent * rows / row:,.1f} s, "
                    "which leaves too little of the time_limit"
                )
        at_moment(2 * rows)
        self._require(mark["last_checksum"], envs.latest_obs)
        self._at_moment = at_moment
        envs.watchers.append(self)
        self._rows, self._file.size, self._file.crc = rows, actions.nbytes, mark["crc32"]
        self._checksums = checksums

    def _require(self, checksum: int, obs: Observations, *more: Array) -> None:
        if checksum != _checksum(obs, *more):
            raise DivergedError(
                f"{self._envs.name} is not deterministic: by step {self._envs.steps:,}, "
                "the same seed and actions had led somewhere else"
                + (", or evaluations leave traces in it" if self._envs.has_restarted else "")
            )

    def _read(self, rows: int, crc: int) -> Array:
        size = rows * self._row_bytes
        try:
            content = np.fromfile(self.path, np.uint8, min(size, MAX_BYTES))
        except OSError as error:
            raise DivergedError(f"{self.path} cannot be read: {error.strerror}") from error
        if len(content) != size or zlib.crc32(content.data) != crc:
            raise DivergedError(f"{self.path} is damaged")
        shape = rows, self._envs.num_envs, self._envs.spec.actions.width
        return content.view(self._envs.blank_action.dtype).reshape(shape)


def _checksum(obs: Observations, *more: Array) -> int:
    crc = 0
    for array in *obs.values(), *more:
        crc = zlib.crc32(array.tobytes(), crc)
    return crc
