"""The run folder: where each file is, and how a new one is claimed."""

import itertools
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

from fastrl.config.recipe import Recipe
from fastrl.errors import UsageError, unknown_name
from fastrl.files import written_whole

Checkpoint: TypeAlias = Literal["last", "best"]

SUMMARY_FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls(Path(path).expanduser())
        if not folder.config.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml")
        return folder

    @classmethod
    def create(cls, out: str | os.PathLike[str] | None, recipe: Recipe) -> Self:
        """Claims `out`, or a new name under runs/, and stores the recipe there."""
        label = re.sub(r"[^\w.-]+", "-", f"{recipe.algorithm.name}-{recipe.env}")[:100]
        stem = f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        for name in names if out is None else [out]:
            folder = cls(Path(name).expanduser())
            try:
                if not folder._claim():
                    continue
                with written_whole(folder.config) as file:
                    file.write(recipe.to_toml().encode())
            except OSError as error:
                raise UsageError(f"cannot make {folder.path}: {error.strerror}") from error
            return folder
        raise _taken(folder.path)

    @classmethod
    def require_free(cls, out: str | os.PathLike[str]) -> None:
        if not cls(path := Path(out).expanduser())._is_free():
            raise _taken(path)

    def _is_free(self) -> bool:
        try:
            return not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir()))
        except OSError as error:
            raise UsageError(f"cannot use {self.path}: {error.strerror}") from error

    def _claim(self) -> bool:
        """Making a folder is atomic, so of two runs that start together only one gets it."""
        if not self._is_free():
            return False
        try:
            (self.path / "checkpoints").mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    def checkpoint(self, which: Checkpoint) -> Path:
        if which not in get_args(Checkpoint):
            raise unknown_name("checkpoint", str(which), get_args(Checkpoint))
        return self.path / "checkpoints" / f"{which}.safetensors"

    def write_summary(self, summary: dict[str, Any]) -> None:
        with written_whole(self.path / "summary.json") as file:
            file.write(json.dumps({"format": SUMMARY_FORMAT, **summary}, indent=2).encode() + b"\n")


def _taken(path: Path) -> UsageError:
    return UsageError(f"{path} already exists and a run never overwrites it; choose another --out")
