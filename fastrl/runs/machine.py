"""What a run ran on."""

import os
import platform
from importlib.metadata import version
from typing import Any

from fastrl import _core
from fastrl.version import __version__


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> dict[str, Any]:
    return {
        "fastrl": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "envpool", "gymnasium", "numpy")},
        "platform": platform.platform(),
        "cores": usable_cores(),
        "simd": _core.simd_variant(),
    }
