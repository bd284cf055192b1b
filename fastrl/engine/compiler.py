"""Runs an update eagerly, through `torch.compile`, or as a cached ahead-of-time binary."""

import importlib
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch

from fastrl.config.base import CompileMode
from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.engine.binaries import is_native, load_update
from fastrl.engine.cache import entry_for
from fastrl.engine.capture import Capture, CaptureError, capture, require_on, restoring
from fastrl.engine.graphs import Graph
from fastrl.errors import UsageError

Update: TypeAlias = Callable[[], Any]
Around: TypeAlias = Callable[[Update], None]  # Calls the update, between kernels of fastrl's.

logger = logging.getLogger(__name__)


class _UnavailableError(RuntimeError):
    pass


class _InductorError(_UnavailableError):
    pass


def find_cpp_compiler() -> str | None:
    """The compiler that Inductor would call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


class Compiler:
    """Compiles a run's updates in one mode.

    `auto` is `aot` on the host and `jit` on a GPU where that works, else `off`.
    """

    def __init__(self, mode: CompileMode, place: Placement = HOST) -> None:
        if mode == "aot" and not place.is_host:
            raise UsageError("compile aot is for the CPU; on a GPU use auto, jit or off")
        self.mode = ("aot" if place.is_host else "jit") if mode == "auto" else mode
        self._may_fall_back = mode == "auto"
        self._place = place

    def __call__(self, update: Callable[[], None], around: Around | None = None) -> Update:
        """A call that does what `update` does. Compiling itself changes no tensor.

        `update` must run the same operations on the same tensors each time: Python values and
        branches are fixed as they are now. `around` is for a GPU, and joins the update's graph.
        """
        eager = partial(around, update) if around else update
        if self.mode == "off":
            return eager
        try:
            captured = capture(update)
            if isinstance(self._place, OnDevice):
                return self._as_graph(captured, self._place, around)
            return _ahead_of_time(captured) if self.mode == "aot" else _just_in_time(captured)
        except (CaptureError, _UnavailableError) as error:
            self._do_without("compiling", error)
            self.mode = "off"
            return eager

    def _as_graph(self, captured: Capture, place: OnDevice, around: Around | None) -> Update:
        require_on(place.device, captured)
        try:
            compiled = _just_in_time(captured)
        except _UnavailableError as error:
            self._do_without("fused kernels", error)
            compiled = partial(captured.graph, *captured.inputs)
        work = partial(around, compiled) if around else compiled
        on_failure = partial(self._do_without, "a CUDA graph")
        graph = Graph(place.gpu, captured, compiled, work, on_failure)
        if not around:  # That draws from a buffer, so it cannot be recorded while that is empty.
            graph.record()
        return graph

    def _do_without(self, what: str, error: Exception) -> None:
        """A mode that was asked for by name never falls back."""
        if not self._may_fall_back:
            raise UsageError(
                f"the update cannot be compiled: {error}; use --compile off"
            ) from error
        logger.warning("The update runs without %s, which is slower, because %s.", what, error)


def _ahead_of_time(captured: Capture) -> Update:
    entry = entry_for(captured.describe())
    if update := load_update(entry, captured.inputs):
        if not is_native(update):
            _warn_of_fallback(entry.parent)
        return update
    from filelock import FileLock  # Only a build needs it.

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
        logger.warning("With fastrl's dense layers, %s.", error)
        _warn_of_fallback(entry.parent)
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
def _warn_of_fallback(folder: Path) -> None:
    logger.warning("Using torch's slower dense layers. To try fastrl's again, empty %s.", folder)


@contextmanager
def _inductor(captured: Capture) -> Iterator[ModuleType]:
    """Keeps the compiler quiet, and the update's tensors and torch's generator as they were."""
    quiet = warnings.catch_warnings(action="ignore")
    try:
        with restoring(captured.inputs), quiet, torch.random.fork_rng(devices=[]):
            yield importlib.import_module("fastrl.engine.inductor")
    except OSError:
        raise  # The cache's, which the caller names.
    except Exception as error:  # Tracing a rewritten graph can raise any kind.
        logger.debug("Inductor failed", exc_info=True)
        reason = str(error).strip().partition("\n")[0]
        raise _InductorError(f"torch's compiler failed ({reason})") from error
