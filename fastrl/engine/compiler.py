"""Runs an update eagerly, through `torch.compile`, or as a cached ahead-of-time binary."""

import importlib
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch
from filelock import FileLock

from fastrl.config.base import CompileMode
from fastrl.engine.binaries import load_update
from fastrl.engine.cache import entry_for
from fastrl.engine.capture import Capture, CaptureError, capture
from fastrl.errors import UsageError

Update: TypeAlias = Callable[[], Any]

logger = logging.getLogger(__name__)


class _UnavailableError(RuntimeError):
    pass


class _InductorError(_UnavailableError):
    pass


def find_cpp_compiler() -> str | None:
    """The compiler that Inductor would call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


class Compiler:
    """Compiles a run's updates in one mode. `auto` is `aot` where that works, else `off`."""

    def __init__(self, mode: CompileMode) -> None:
        self.mode = "aot" if mode == "auto" else mode
        self._may_fall_back = mode == "auto"

    def __call__(self, update: Callable[[], None]) -> Update:
        """A call that does what `update` does. Compiling itself changes no tensor.

        `update` must run the same operations on the same tensors each time: Python values and
        branches are fixed as they are now.
        """
        if self.mode == "off":
            return update
        try:
            captured = capture(update)
            return _ahead_of_time(captured) if self.mode == "aot" else _just_in_time(captured)
        except (CaptureError, _UnavailableError) as error:
            cause = f"the update cannot be compiled: {error}"
            if not self._may_fall_back:
                raise UsageError(f"{cause}; use --compile off") from error
            logger.warning("Running eagerly, which is slower, because %s.", cause)
            self.mode = "off"
            return update


def _ahead_of_time(captured: Capture) -> Update:
    entry = entry_for(captured.describe())
    if update := load_update(entry, captured.inputs):
        return update
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            return load_update(entry, captured.inputs) or _build(captured, entry)
    except OSError as error:
        raise _UnavailableError(
            f"the cache is not writable ({error}); FASTRL_CACHE_DIR moves it"
        ) from error


def _build(captured: Capture, entry: Path) -> Update:
    _announce("Compiling the update. This takes up to a minute, once for each shape.")
    try:
        return _build_and_load(captured, entry, native=True)
    except _InductorError as error:
        update = _build_and_load(captured, entry, native=False)
        _warn_once(f"Using torch's slower dense layers, because with fastrl's, {error}.")
        return update


def _build_and_load(captured: Capture, entry: Path, *, native: bool) -> Update:
    unfinished = entry.with_suffix(".unfinished")
    with _inductor(captured) as inductor:
        (inductor.build_library if native else inductor.build_package)(captured, unfinished)
    unfinished.replace(entry)
    if (update := load_update(entry, captured.inputs)) is None:
        raise _InductorError(f"{entry} was built but does not load")
    return update


def _just_in_time(captured: Capture) -> Update:
    _announce("Compiling the update. This takes up to a minute.")
    with _inductor(captured) as inductor:
        update = inductor.compile_just_in_time(captured)
        update()
    return update


def _announce(message: str) -> None:
    if find_cpp_compiler() is None:
        raise _UnavailableError("there is no C++ compiler (install g++, or name one in CXX)")
    logger.warning(message)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@contextmanager
def _inductor(captured: Capture) -> Iterator[ModuleType]:
    """Keeps the compiler quiet, and the update's tensors and torch's generator as they were."""
    originals = [tensor.clone() for tensor in captured.inputs]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield importlib.import_module("fastrl.engine.inductor")
    except (RuntimeError, AttributeError, ImportError, TypeError) as error:
        logger.debug("Inductor failed", exc_info=True)
        reason = str(error).strip().partition("\n")[0]
        raise _InductorError(f"torch's compiler failed ({reason})") from error
    finally:
        for tensor, original in zip(captured.inputs, originals, strict=True):
            tensor.copy_(original)
