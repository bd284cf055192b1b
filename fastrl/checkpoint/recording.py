"""Records a run's own episodes.

Steps go to a log, which a checkpoint marks and resuming cuts back, so each is there exactly once.
Whenever training ends, the dataset is written anew from that log.
"""

import logging
import shutil
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastrl.checkpoint.tensor_files import DamagedError
from fastrl.config.on_policy import RolloutConfig
from fastrl.config.run_spec import RunSpec
from fastrl.datasets.loading import RECORDED
from fastrl.datasets.minari_format import write_minari
from fastrl.datasets.steps import StepRows
from fastrl.envs import Envs, Step
from fastrl.envs.simulator import Outcome
from fastrl.files import UNFINISHED, GrowingFile
from fastrl.runs.folder import RunFolder
from fastrl.spec import Array

_QUICKLY_WRITTEN_EPISODES = 2000  # Minari takes milliseconds for each.

logger = logging.getLogger(__name__)


class Recorder:
    """Episodes are numbered from 0 as they begin. An async run steps in another thread."""

    def __init__(
        self, folder: RunFolder, envs: Envs, run_spec: RunSpec, first_episode: int
    ) -> None:
        self._envs = envs
        self._run_spec = run_spec
        self._first_episode = first_episode
        self._file = GrowingFile(folder.checkpoints / "recording.bin", folder.require_held)
        self._dataset = folder.path / RECORDED
        self._table = StepRows(
            envs.spec, with_log_prob=isinstance(self._run_spec.config, RolloutConfig)
        )
        self._log_prob = np.zeros(envs.num_envs, np.float32)
        self._actions = np.zeros(envs.num_envs, self._table.dtype)["action"].copy()
        self._episode_of = np.full(envs.num_envs, -1)
        self._episodes = 0
        self._has_new_episodes = True
        self._lock = threading.Lock()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Also a run that fails or is interrupted leaves its dataset."""
        envs = self._envs
        if self._has_new_episodes:
            self.on_restart()
        envs.watchers.append(self)
        try:
            yield
        finally:
            envs.watchers.remove(self)
            self._write_dataset()

    def on_send(self, envs: Array, actions: Array, extras: Mapping[str, Array]) -> None:
        self._actions[envs] = actions.reshape(len(envs), *self._actions.shape[1:])
        self._log_prob[envs] = extras.get("log_prob", 0)

    def on_step(self, envs: Array, step: Step, outcome: Outcome) -> None:
        sent = self._actions[envs], self._log_prob[envs]
        rows = self._table.of_step(envs, *sent, step, self._envs)
        for part in np.split(rows, [len(envs)]):  # An episode's last step, before the next begins.
            self._keep(part)

    def on_restart(self) -> None:
        self._keep(self._table.starts(np.arange(self._envs.num_envs), self._envs.latest_obs))

    def mark(self) -> dict[str, Any]:
        """Flushes the log to disk, and gives what `go_back` needs to return to this point."""
        with self._lock:
            self._file.flush(sync=True)
            return {
                "bytes": self._file.size,
                "crc32": self._file.crc,
                "episodes": self._episodes,
                "episode_of": self._episode_of.tolist(),
            }

    def go_back(self, mark: dict[str, Any], *, exact: bool) -> None:
        """Unless the resume is exact, the episodes that were open count as cut short."""
        try:
            size = mark["bytes"]
            crc = zlib.crc32(np.memmap(self._file.path, mode="r", shape=size).data) if size else 0
        except (OSError, ValueError) as error:
            raise DamagedError(self._file.path, error) from error
        if crc != mark["crc32"]:
            raise DamagedError(self._file.path, "its checksum is wrong")
        self._file.size, self._file.crc = size, crc
        self._episodes, self._episode_of[:] = mark["episodes"], mark["episode_of"]
        self._has_new_episodes = not exact

    def _keep(self, rows: Array) -> None:
        envs = rows["env"]
        with self._lock:
            if len(begun := envs[rows["is_start"]]):
                self._episode_of[begun] = self._episodes + np.arange(len(begun))
                self._episodes += len(begun)
            self._file.append(rows[self._episode_of[envs] >= self._first_episode].tobytes())

    def _write_dataset(self) -> None:
        with self._lock:
            self._file.flush()
            count = self._file.size // self._table.dtype.itemsize
        if not count:
            logger.warning(
                f"Nothing is recorded: {self._episodes:,} episodes have begun, "
                f"and record_from is {self._first_episode:,}."
            )
            return
        episodes = self._episodes - self._first_episode
        if episodes > _QUICKLY_WRITTEN_EPISODES:
            logger.warning(f"Writing {episodes:,} episodes to {self._dataset}.")
        for abandoned in self._dataset.glob(UNFINISHED):
            shutil.rmtree(abandoned)
        rows = np.memmap(self._file.path, self._table.dtype, "r", shape=count)
        algo, env = self._run_spec.algorithm.name, self._run_spec.env
        write_minari(self._dataset, self._envs.spec, self._table.episodes(rows), algo=algo, env=env)
