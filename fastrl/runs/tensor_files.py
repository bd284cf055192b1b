"""Tensors in safetensors, with a description as JSON in the header. Reading runs no code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fastrl.errors import UsageError
from fastrl.files import written_whole

_BAD_JSON = LookupError, TypeError, ValueError, RecursionError


class DamagedError(UsageError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "{} is damaged, or no fastrl checkpoint: {}".format(*self.args)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    # Copies, because safetensors refuses tensors that share their storage.
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(description)
    with written_whole(path) as file:
        file.write(safetensors.torch.save(copies, {"fastrl": text, "crc32": _crc(text, copies)}))


def read_tensors(path: Path, newest_format: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        text = metadata["fastrl"]
        description = json.loads(text)
        stored_format = description["format"]
    except (safetensors.SafetensorError, OSError, *_BAD_JSON) as error:
        raise DamagedError(path, repr(error)) from error
    if "crc32" in metadata and metadata["crc32"] != _crc(text, tensors):
        raise DamagedError(path, "its checksum does not match")
    if stored_format != newest_format:
        raise UsageError(
            f"{path} has format {stored_format!r}; this fastrl reads format {newest_format}"
        )
    return tensors, description


def _crc(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
