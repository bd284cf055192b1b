"""Finds a dataset by its path or id, and reads it in the form that a run needs."""

import os
from dataclasses import replace
from pathlib import Path
from zipfile import is_zipfile

from fastrl.datasets.checks import conformed
from fastrl.datasets.dataset import Dataset
from fastrl.datasets.minari_format import METADATA, minari_root, read_minari
from fastrl.datasets.npz import read_npz
from fastrl.errors import UsageError
from fastrl.spec import EnvSpec

RECORDED = "dataset"  # The folder in which a run keeps its own episodes.


def load_dataset(dataset: str | os.PathLike[str]) -> Dataset:
    """Reads and checks recorded episodes.

    Args:
        dataset: As the `dataset` setting: a Minari folder or id, a run, or an .npz file.

    Returns:
        An object with the arrays `obs`, `action`, `reward`, `terminated`, `lengths` and `returns`.

    Raises:
        UsageError: If the dataset is missing or damaged, or holds a value that does not fit its
            spaces.
    """
    return read_dataset(os.fspath(dataset))


def read_dataset(source: str, env: EnvSpec | None = None, *, history: int = 1) -> Dataset:
    """In the form of `env`. Without one it keeps its own spaces, and is given this history."""
    try:
        path = _find(source)
        raw = read_npz(path, env) if path.is_file() else read_minari(path, env)
        return conformed(raw, env or replace(raw.spec, history=history))
    except (UsageError, MemoryError) as error:
        raise UsageError(f"cannot use the dataset {source}: {error}") from error
    except Exception as error:  # Each library that reads a part has its own kinds for damage.
        raise UsageError(f"cannot read the dataset {source}: {error!r}") from error


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        if not is_zipfile(path):
            raise UsageError("it is not a whole .npz file; a Minari dataset is named by its folder")
        return path
    for data in path / "data", path / RECORDED / "data", path, minari_root() / source / "data":
        if (data / METADATA).is_file():
            return data
    if path.is_dir():
        raise UsageError(
            f"it has no data/{METADATA}, so it is neither a Minari dataset "
            "nor a run that was trained with record_from"
        )
    raise UsageError(f"there is no such file or folder, nor a Minari id in {minari_root()}")
