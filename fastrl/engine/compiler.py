"""Runs an update eagerly, through `torch.compile`, or as a cached ahead-of-time binary."""

import logging
import os
import shutil
import sys
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from filelock import FileLock

from fastrl.config.base import CompileMode
from fastrl.engine.cache import entry_for
from fastrl.engine.capture import Capture, CaptureError, capture
from fastrl.engine.rewrites import rewrite_for_cpu
from fastrl.errors import UsageError

Update: TypeAlias = Callable[[], Any]

logger = logging.getLogger(__name__)

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # No pool of worker processes outlives the compile.
}


class _UnavailableError(RuntimeError):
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
            rewrite_for_cpu(captured.graph)
            return _ahead_of_time(captured) if self.mode == "aot" else _just_in_time(captured)
        except (CaptureError, _UnavailableError) as error:
            cause = f"the update cannot be compiled: {error}"
            if not self._may_fall_back:
                raise UsageError(f"{cause}; use --compile off") from error
            logger.warning("Running eagerly, which is slower, because %s.", cause)
            self.mode = "off"
            return update


def _ahead_of_time(captured: Capture) -> Update:
    entry = entry_for(f"{_INDUCTOR_OPTIONS}\n{captured.describe()}")
    package = _load(entry)
    if package is None:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                # Another process may have built it while this one waited.
                package = _load(entry) or _build(captured, entry)
        except OSError as error:
            raise _UnavailableError(
                f"the cache is not writable ({error}); FASTRL_CACHE_DIR moves it"
            ) from error
    return partial(package.run, captured.inputs)


def _load(entry: Path) -> Any:
    """The package in this file, or None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(entry) as archive:
            if archive.testzip() is not None:
                return None
        return torch._C._aoti.AOTIModelPackageLoader(str(entry), "model", False, 1, -1)
    except (OSError, RuntimeError, zipfile.BadZipFile):
        return None


def _build(captured: Capture, entry: Path) -> Any:
    unfinished = entry.with_suffix(".unfinished")
    logger.warning("Compiling the update. This takes up to a minute, once for each shape.")

    def build() -> None:
        program = torch.export.export(captured.graph, tuple(captured.inputs))
        with unfinished.open("w+b") as file:
            torch._inductor.aoti_compile_and_package(
                program, package_path=file, inductor_configs=dict(_INDUCTOR_OPTIONS)
            )

    _run_inductor(build, captured)
    unfinished.replace(entry)
    if (package := _load(entry)) is None:
        raise _UnavailableError(f"torch cannot load {entry}, which it has just built")
    return package


def _just_in_time(captured: Capture) -> Update:
    logger.warning("Compiling the update. This takes up to a minute.")
    compiled = torch.compile(
        captured.graph, fullgraph=True, dynamic=False, options=dict(_INDUCTOR_OPTIONS)
    )
    update = partial(compiled, *captured.inputs)
    _run_inductor(update, captured)
    return update


def _run_inductor(work: Callable[[], Any], captured: Capture) -> None:
    """Does `work` quietly, and leaves the update's tensors and torch's generator as they were."""
    if find_cpp_compiler() is None:
        raise _UnavailableError("there is no C++ compiler (install g++, or name one in CXX)")
    originals = [tensor.clone() for tensor in captured.inputs]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            work()
    except RuntimeError as error:
        logger.debug("Inductor failed", exc_info=True)
        reason = str(error).strip().partition("\n")[0]
        raise _UnavailableError(f"torch's compiler failed ({reason})") from error
    finally:
        for tensor, original in zip(captured.inputs, originals, strict=True):
            tensor.copy_(original)
