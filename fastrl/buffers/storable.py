"""How a replay buffer goes to a file or a pickle, and comes back."""

import io
import json
import os
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Self

import numpy as np

from fastrl import _replay
from fastrl.buffers.archive import ArchiveReader, ArchiveWriter
from fastrl.buffers.schema import Schema
from fastrl.buffers.settings import Settings
from fastrl.files import written_whole
from fastrl.spec import Array

if TYPE_CHECKING:
    from fastrl.buffers.on_device import DeviceBuffer


class Storable:
    _KIND: ClassVar[str]  # As files name it.
    _settings: Settings
    _schema: Schema | None
    _native: "_replay.Buffer | DeviceBuffer | None"
    _first_add: threading.Lock
    _is_seeded = True  # By the user, and not by the system.

    def _allocate(self, schema: Schema) -> "_replay.Buffer | DeviceBuffer":
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole state, including the sampler's, without a second copy in memory.

        Args:
            path: The file, which is written atomically.

        Raises:
            OSError: If it cannot be written.
        """
        with written_whole(Path(path)) as file:
            self._write(file)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Any = "cpu") -> Self:
        """Restores a buffer from `save`, whichever device it was on. Nothing is unpickled.

        A bad file is a ValueError.

        Args:
            path: The file.
            device: Where to store the data.

        Returns:
            The buffer.

        Raises:
            ValueError: If the file is damaged, or is of another kind of buffer or a newer format.
            OSError: If it cannot be read.
        """
        return cls._load(path, device=device)

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        file = io.BytesIO()
        self._write(file)
        rebuilt = ("_native", "_schema", "_first_add")
        return {k: v for k, v in vars(self).items() if k not in rebuilt}, file.getvalue()

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        vars(self).update(state[0], _native=None, _schema=None, _first_add=threading.Lock())
        self._read_contents(ArchiveReader(io.BytesIO(state[1])))

    def _own_settings(self) -> dict[str, Any]:
        """The settings that a subclass adds, as a file keeps them."""
        return {}

    @classmethod
    def _from_settings(cls, settings: dict[str, Any], **unsaved: Any) -> Self:
        return cls(**settings, **unsaved)

    def _write(self, file: BinaryIO) -> None:
        with self._first_add:
            schema, native = self._schema, self._native
        header: dict[str, Any] = {
            "kind": self._KIND,
            "settings": asdict(self._settings) | self._own_settings(),
            "schema": schema and schema.declaration(),
        }
        if not self._is_seeded:
            header["unseeded"] = True
        writer = ArchiveWriter(file, header)
        if native:
            native.save(writer.write)
        writer.write_checksum()

    @classmethod
    def _load(cls, path: str | os.PathLike[str], **unsaved: Any) -> Self:
        with Path(path).open("rb") as file:
            try:
                reader = ArchiveReader(file)
                if reader.header["kind"] != cls._KIND:
                    raise ValueError(f"it holds a {reader.header['kind']}, not a {cls._KIND}")
                buffer = cls._from_settings(reader.header["settings"], **unsaved)
                buffer._is_seeded = not reader.header.get("unseeded")
                buffer._read_contents(reader)
            except (ValueError, TypeError, LookupError, RecursionError, SyntaxError) as error:
                raise ValueError(f"cannot load {path}: {error}") from None
        return buffer

    def _restore(self, path: Path) -> None:
        """Takes over the contents and the capacity of a buffer that is otherwise like this one."""
        with path.open("rb") as file:
            reader = ArchiveReader(file)
            self._settings = replace(self._settings, capacity=reader.header["settings"]["capacity"])
            expected = self._schema and self._schema.declaration()
            if reader.header["kind"] != self._KIND or reader.header["schema"] != _as_json(expected):
                raise ValueError("it holds the transitions of another run")
            self._native = None  # Frees the memory first.
            self._read_contents(reader)

    def _save_sampler(self) -> Array:
        """The random stream and the priorities, which are all that sampling changes, as bytes."""
        assert self._native
        state = bytearray()
        self._native.save_sampler(state.extend)
        return np.frombuffer(state, np.uint8)

    def _load_sampler(self, state: Array) -> None:
        """From a buffer that held the same transitions."""
        assert self._native
        self._native.load_sampler(io.BytesIO(state.data).readinto)

    def _read_contents(self, reader: ArchiveReader) -> None:
        if reader.header["schema"] is not None:
            self._schema = Schema.declared(reader.header["schema"])
            self._native = self._allocate(self._schema)
            self._native.load(reader.read_into)
        reader.finish()


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
