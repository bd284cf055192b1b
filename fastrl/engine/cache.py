"""The per-user store of compiled updates."""

import hashlib
import os
import platform
from pathlib import Path

import torch

from fastrl.version import __version__


def cache_folder() -> Path:
    if chosen := os.environ.get("FASTRL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastrl"


def cache_entries() -> list[Path]:
    return sorted(cache_folder().glob("*.zip"))


def entry_for(computation: str) -> Path:
    """Where the binary for this computation belongs, on this kind of machine."""
    conditions = (torch.get_num_threads(), torch.__version__, __version__, _cpu_features())
    key = hashlib.sha256(f"{conditions}\n{_recipe()}\n{computation}".encode()).hexdigest()
    return cache_folder() / f"{key[:32]}.zip"


def _recipe() -> list[bytes]:
    """The code that shapes a binary. The native kernels are found at run time, so they do not."""
    names = "convolutions.py", "inductor.py", "rewrites.py", "shim.h", "widening.py"
    return [Path(__file__).with_name(name).read_bytes() for name in names]


def _cpu_features() -> list[str]:
    """Inductor targets the CPU that it runs on, and a cluster's nodes may share a home folder."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    flags = [line for line in lines if line.startswith(("flags", "Features"))]
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), *flags[:1]]
