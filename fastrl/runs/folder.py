"""The run folder: where each file is, and how one process comes to be its only writer."""

import errno
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

from filelock import FileLock, Timeout

from fastrl.buffers.archive import segments_of
from fastrl.buffers.segments import SEGMENT_NAME
from fastrl.config.run_spec import RunSpec
from fastrl.errors import TrainingError, UsageError, unknown_name
from fastrl.files import UNFINISHED, flush_folder, written_whole

CheckpointName: TypeAlias = Literal["last", "best"]

SUMMARY_FORMAT = 1
GROUP_CONFIG = "group.toml"
SWEEP_DATABASE = "study.db"
LOCK = ".lock"
_SUMMARY_KEYS = {"status", "stopped_by", "steps", "env_steps", "gradient_steps", "eval_return"}
_RESUMABLE = re.compile(r"resume-([0-9]{1,18})\.(safetensors|replay)")
# The folders that a `Trainer` of this process holds, each with what saves its run as it stands.
HELD_BY_TRAINERS: dict[Path, Callable[[], None]] = {}


class BusyError(UsageError):
    """Another process is writing the run."""


class FolderLostError(TrainingError):
    """The folder that was locked is no longer the one at its path."""


def is_full_disk(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def new_names(algo: str, env: str) -> Iterator[Path]:
    """Names under runs/, of which the first free one is for a new run."""
    label = re.sub(r"[^\w.-]+", "-", f"{algo}-{env}")[:100]
    stem = f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    yield Path(stem)
    yield from (Path(f"{stem}-{number}") for number in itertools.count(2))


@dataclass(frozen=True)
class FolderLock:
    path: Path
    descriptor: int  # While it is open, no other file can get the same inode.

    @property
    def is_held(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.descriptor), (self.path / LOCK).stat())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
            return False

    def require_held(self) -> None:
        if not self.is_held:
            raise FolderLostError(
                f"{self.path} or its {LOCK} was deleted or moved during training, and another run "
                "may be there now, so this one stops and writes nothing more"
            )


@contextmanager
def lock_on(path: Path) -> Iterator[FolderLock]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    lock = FileLock(path / LOCK, blocking=False)
    with ExitStack() as holding:
        try:
            path.mkdir(parents=True, exist_ok=True)
            holding.enter_context(lock)
            descriptor = os.open(path / LOCK, os.O_RDONLY)
        except Timeout:
            if path.resolve() in HELD_BY_TRAINERS:
                raise BusyError(f"a Trainer still holds {path}; call its close() first") from None
            raise BusyError(f"another process is training {path}") from None
        except OSError as error:
            raise UsageError(f"cannot write to {path}: {error.strerror}") from error
        holding.callback(os.close, descriptor)
        for leftover in path.glob(UNFINISHED):
            leftover.unlink()
        yield FolderLock(path, descriptor)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    _locks: list[FolderLock] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls(Path(path).expanduser())
        if (folder.path / GROUP_CONFIG).is_file():
            raise UsageError(f"{folder.path} is a group of seeds; name one of the runs in it")
        if (folder.path / SWEEP_DATABASE).is_file():
            raise UsageError(
                f"{folder.path} is a sweep, which `fastrl sweep` continues; "
                "name one of the trials in it"
            )
        if folder.path.is_file():
            raise UsageError(f"{folder.path} is a file; name the run's folder")
        if not folder.config.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml")
        return folder

    @classmethod
    @contextmanager
    def created(
        cls, out: str | os.PathLike[str] | None, run_spec: RunSpec, base: Path = Path()
    ) -> Iterator[Self]:
        """Claims `out`, or a new name under runs/, stores the config there, and holds the lock."""
        names = new_names(run_spec.algorithm.name, run_spec.env) if out is None else [Path(out)]
        for name in names:
            folder = cls(base / name.expanduser())
            with ExitStack() as holding:
                try:
                    if not folder._claim(holding):
                        continue
                    folder.write_config(run_spec)
                except OSError as error:
                    raise UsageError(f"cannot make {folder.path}: {error.strerror}") from error
                yield folder
                return
        raise _taken(folder.path)

    @classmethod
    def require_free(cls, out: str | os.PathLike[str]) -> None:
        if not cls(path := Path(out).expanduser())._is_free():
            raise _taken(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Clears what is left of a checkpoint that was cut off, since the next needs that room."""
        with lock_on(self.path) as lock:
            self.checkpoints.mkdir(exist_ok=True)
            whole = {path.stem for path in self.resumable()}
            partial = [path for _, path in self._numbered() if path.stem not in whole]
            newest = max((n for n, path in self._numbered() if path.stem in whole), default=0)
            partial += [path for number, path in self._numbered(SEGMENT_NAME) if number > newest]
            for leftover in *self.checkpoints.glob(UNFINISHED), *partial:
                leftover.unlink()
            self._locks.append(lock)
            try:
                yield
            finally:
                self._locks.pop()

    def require_held(self) -> None:
        """Before each write: a suspended run may wake to find its folder taken by another."""
        for lock in self._locks:
            lock.require_held()

    def _is_free(self) -> bool:
        """Also where a run was killed before it had written its config."""

        def is_leftover(path: Path) -> bool:
            is_empty = path == self.checkpoints and path.is_dir() and not any(path.iterdir())
            return is_empty or path.name == LOCK or path.match(UNFINISHED)

        try:
            path = self.path
            return not path.exists() or (path.is_dir() and all(map(is_leftover, path.iterdir())))
        except OSError as error:
            raise UsageError(f"cannot use {self.path}: {error.strerror}") from error

    def _claim(self, holding: ExitStack) -> bool:
        if not self._is_free():
            return False
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            holding.enter_context(self.locked())
        except BusyError:
            return False
        return self._is_free()  # A short run may have come and gone meanwhile.

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, which: CheckpointName) -> Path:
        if which not in get_args(CheckpointName):
            raise unknown_name("checkpoint", str(which), get_args(CheckpointName))
        return self.checkpoints / f"{which}.safetensors"

    def action_log(self, first_step: int) -> Path:
        return self.checkpoints / f"actions-{first_step}.bin"

    def resumable(self) -> list[Path]:
        """The checkpoints that hold a whole run, newest first."""
        return [path for _, path in self._numbered() if path.suffix == ".safetensors"]

    def next_resumable(self) -> Path:
        taken = *self._numbered(), *self._numbered(SEGMENT_NAME)
        number = max((number for number, _ in taken), default=0) + 1
        return self.checkpoints / f"resume-{number}.safetensors"

    def new_segment(self, resumable: Path) -> Path:
        """For the transitions that are new in this checkpoint."""
        return self.checkpoints / f"transitions-{resumable.stem.removeprefix('resume-')}.replay"

    def replay_files(self, resumable: Path) -> list[Path]:
        """Those that hold this checkpoint's buffer, as far as the first can still tell."""
        first = resumable.with_suffix(".replay")
        return [first, *(self.checkpoints / segment.file for segment in segments_of(first))]

    def prune(self, keep: int, action_log: Path | None) -> None:
        """Keeps the newest resumable checkpoints, their replay buffers, and this action log."""
        kept = {action_log}
        for path in self.resumable()[:keep]:
            kept |= {path, *self.replay_files(path)}
        numbered = (path for _, path in (*self._numbered(), *self._numbered(SEGMENT_NAME)))
        logs = self.checkpoints.glob("actions-*.bin")
        spent = [path for path in (*numbered, *logs) if path not in kept]
        if spent:
            flush_folder(self.checkpoints)
        for path in spent:
            self.require_held()
            path.unlink(missing_ok=True)

    def _numbered(self, name: re.Pattern[str] = _RESUMABLE) -> list[tuple[int, Path]]:
        matches = ((name.fullmatch(path.name), path) for path in self.checkpoints.glob("*"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def write_config(self, run_spec: RunSpec) -> None:
        self.require_held()
        with written_whole(self.config) as file:
            file.write(run_spec.to_toml().encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.require_held()
        with written_whole(self.summary) as file:
            file.write(json.dumps({"format": SUMMARY_FORMAT, **summary}, indent=2).encode() + b"\n")

    def read_summary(self) -> dict[str, Any]:
        """Empty unless the run has ended."""
        try:
            summary = json.loads(self.summary.read_text("utf-8-sig"))
            stored_format = summary.pop("format")
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
            raise UsageError(f"{self.summary} is damaged ({error!r}); remove it") from error
        if stored_format != SUMMARY_FORMAT:
            raise UsageError(
                f"{self.summary} has format {stored_format!r}; "
                f"this fastrl reads format {SUMMARY_FORMAT}"
            )
        if missing := _SUMMARY_KEYS - summary.keys():
            raise UsageError(f"{self.summary} is damaged (it has no {min(missing)}); remove it")
        return summary


def _taken(path: Path) -> UsageError:
    flags = "--seeds and --resume" if (path / GROUP_CONFIG).is_file() else "--resume"
    return UsageError(
        f"{path} already exists and a run never overwrites it; "
        f"choose another --out, or continue it with {flags}"
    )
