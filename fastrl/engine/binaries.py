"""Stores and loads compiled updates, with no need of torch's compiler.

Each is a zip archive, whose checksums tell damage. It holds a library built on shim.h, or else it
is torch's own package.
"""

import ctypes
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrl import _core

_LIBRARY = "update.so"

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def expose_native_kernels() -> None:
    """Lets the libraries that are loaded from now on find the matrix product."""
    ctypes.CDLL(_core.__file__, ctypes.RTLD_GLOBAL)


def write_library(library: Path, file: Path) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.write(library, _LIBRARY)


def load_update(file: Path, inputs: list[Tensor]) -> Callable[[], Any] | None:
    """The update in this file, bound to its tensors, or None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                return None
            if _LIBRARY in archive.namelist():
                expose_native_kernels()
                with tempfile.TemporaryDirectory() as folder:
                    return _LibraryUpdate(ctypes.CDLL(archive.extract(_LIBRARY, folder)), inputs)
        package = torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, -1)
        return partial(package.run, inputs)
    except (OSError, RuntimeError, AttributeError, zipfile.BadZipFile, zlib.error):
        return None


def is_native(update: Callable[[], Any]) -> bool:
    return isinstance(update, _LibraryUpdate)


class _LibraryUpdate:
    """Calls release the GIL, as all through ctypes do. Only one thread may call at a time."""

    def __init__(self, library: ctypes.CDLL, inputs: list[Tensor]) -> None:
        capsules: list[Any] = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(inputs)
        handles = (ctypes.c_void_p * len(inputs))(*(_capsule_address(c, None) for c in capsules))
        library.fastrl_open.restype = ctypes.c_void_p
        library.fastrl_run.restype = ctypes.c_char_p
        self._model = ctypes.c_void_p(library.fastrl_open(handles, ctypes.c_size_t(len(inputs))))
        self._run = library.fastrl_run
        # At exit, another thread may still be inside the update.
        weakref.finalize(self, library.fastrl_close, self._model).atexit = False

    def __call__(self) -> None:
        if error := self._run(self._model):
            raise RuntimeError(error.decode(errors="replace"))
