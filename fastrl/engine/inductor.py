"""The `aot` and `jit` modes, which give a recorded update to Inductor, torch's compiler.

`aot` keeps its results in a cache for each user, which processes can share.
"""

import hashlib
import io
import logging
import os
import platform
import shutil
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastrl.engine import internals
from fastrl.engine.capture import Capture, restoring
from fastrl.errors import first_line
from fastrl.torch_state import undoing_draws
from fastrl.version import __version__

_GPU_TUNING: dict[str, Any] = {"compile_threads": 1}  # No pool of processes outlives the compile.
_CPU_TUNING: dict[str, Any] = _GPU_TUNING | {
    "cpp.min_chunk_size": 8192,  # A shorter loop is done before another thread could start.
    # Each of the rest saves seconds of compiling that do nothing for an update.
    "cpp.vec_isa_ok": True,
    "pattern_matcher": False,
    "size_asserts": False,
    "aot_inductor.enable_line_tables": False,
}
# Inductor's loops throw on a bad index, and inside an OpenMP region that aborts the process.
# Matmuls and convolutions are torch's own kernels, so they still use every thread.
_SERIAL_LOOPS: dict[str, Any] = {"cpp.threads": 1, "cpp.dynamic_threads": False}
_SUFFIX = ".pt2"  # Torch's loader requires it.

logger = logging.getLogger(__name__)


class InductorError(RuntimeError):
    """The update cannot be compiled here. The message is a clause that can follow "because"."""


def find_cpp_compiler() -> str | None:
    """The compiler that Inductor would call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def ahead_of_time(captured: Capture) -> Callable[[], Any]:
    """The update as an AOTInductor package, which is compiled only if the cache lacks it."""
    description = f"{_CPU_TUNING | _SERIAL_LOOPS}\n{captured.describe()}"
    try:
        package = cached_package(description, partial(_build_package, captured))
    except OSError as error:
        raise InductorError(
            f"the cache is not writable ({error}); FASTRL_CACHE_DIR moves it"
        ) from error
    with _reporting(f"torch could not load {package}"):
        model = internals.find("torch._inductor.aoti_load_package")(str(package))
    return partial(model, *captured.inputs)


def just_in_time(captured: Capture) -> Callable[[], Any]:
    """The update through `torch.compile`, already compiled."""
    with _compiling(captured, "This takes up to a minute."):
        # On a GPU, Inductor keeps its checks of cuDNN's strides, which a CUDA graph skips anyway.
        options = _supported(_CPU_TUNING if captured.inputs[0].is_cpu else _GPU_TUNING)
        compiled = torch.compile(captured.graph, fullgraph=True, dynamic=False, options=options)
        compiled(*captured.inputs)  # The first call compiles.
    return partial(compiled, *captured.inputs)


def _build_package(captured: Capture) -> bytes:
    package = io.BytesIO()
    with _compiling(captured, "This takes up to a minute, once for each shape."):
        internals.find("torch._inductor.aoti_compile_and_package")(
            torch.export.export(captured.graph, tuple(captured.inputs), strict=False),
            package_path=package,
            inductor_configs=_supported(_CPU_TUNING) | _SERIAL_LOOPS,
        )
    return package.getvalue()


def _supported(tuning: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that this version of torch lacks."""
    known = set(internals.find("torch._inductor.list_options")())
    return {name: value for name, value in tuning.items() if name in known}


@contextmanager
def _compiling(captured: Capture, duration: str) -> Iterator[None]:
    """Announces a compile, and keeps the update's tensors and torch's generator as they were."""
    if find_cpp_compiler() is None:
        raise InductorError("there is no C++ compiler (install g++, or name one in CXX)")
    logger.warning("Compiling the update. %s", duration)
    with _reporting("torch's compiler failed"), restoring(captured.inputs), undoing_draws():
        yield


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """Silences torch's warnings, and turns its errors into an `InductorError` of one line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # Tracing and compiling can raise any kind.
        logger.debug("Inductor failed", exc_info=True)
        raise InductorError(f"{failure} ({first_line(error)})") from error


def cache_folder() -> Path:
    if chosen := os.environ.get("FASTRL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastrl"


def cache_entries() -> list[Path]:
    return sorted(cache_folder().glob(f"*{_SUFFIX}"))


def cached_package(description: str, build: Callable[[], bytes]) -> Path:
    """The file that holds the package with this description, for this kind of machine.

    If it is missing or damaged, one process calls `build` while any others wait. Raises `OSError`
    if the package cannot be stored.
    """
    conditions = (torch.__version__, __version__, _cpu_features())
    key = hashlib.sha256(f"{conditions}\n{description}".encode()).hexdigest()
    entry = cache_folder() / f"{key[:32]}{_SUFFIX}"
    if _is_intact(entry):  # Takes no lock, so that a read-only cache can be used.
        return entry
    from filelock import FileLock  # Only a build needs it.

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if not _is_intact(entry):  # Another process may have built it while this one waited.
            unfinished = entry.with_suffix(".unfinished")
            unfinished.write_bytes(build())
            unfinished.replace(entry)
    return entry


def _is_intact(entry: Path) -> bool:
    """A package is a zip archive, so its checksums show damage."""
    try:
        with zipfile.ZipFile(entry) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return False


def _cpu_features() -> list[str]:
    """Inductor targets the CPU that it runs on, and a cluster's nodes may share a home folder."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    flags = [line for line in lines if line.startswith(("flags", "Features"))]
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), *flags[:1]]
