"""The machine that a run is on, and how runs share its cores."""

import contextlib
import math
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastrl import _core
from fastrl.version import __version__

# Processes that fastrl starts shorten the spinning of torch's idle threads from the outset, which
# training/crowding.py can do only once cores are crowded. The environment variable of this name is
# read when torch is imported.
GOMP_SPINCOUNT = "10000"


def usable_cores() -> int:
    """Those of this process's CPU affinity, or fewer if its container's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores: the tightest limit on this process's control group or on any above it."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # A container may see its own group at the top, whatever the name.
            mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for folder in group, *group.parents:
                quota = min(quota, _limit([mount / folder / file for file in files]))
    return quota


def _limit(files: list[Path]) -> float:
    """From a quota and a period, of which the first is "max" or -1 where there is no limit."""
    try:
        quota, period = (int(word) for file in files for word in file.read_text().split())
    except (OSError, ValueError):
        return math.inf
    return quota / period if quota > 0 else math.inf


def describe_machine() -> dict[str, Any]:
    return {
        "fastrl": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "envpool", "gymnasium", "numpy")},
        "platform": platform.platform(),
        "cores": usable_cores(),
        "simd": _core.simd_variant(),
    }
