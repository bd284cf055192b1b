"""Deep reinforcement learning with native buffers and compiled updates."""

import importlib
from typing import TYPE_CHECKING, Any

from fastrl.errors import TrainingError, UsageError
from fastrl.version import __version__

if TYPE_CHECKING:
    from fastrl.api import Callback, Evaluation, Policy, Run, evaluate, load_policy, train

__all__ = [
    "Callback",
    "Evaluation",
    "Policy",
    "Run",
    "TrainingError",
    "UsageError",
    "__version__",
    "evaluate",
    "load_policy",
    "train",
]

try:
    importlib.import_module("fastrl._core")
except ModuleNotFoundError as error:
    raise ImportError(
        f"the fastrl in {__path__[0]} has no compiled extension. A source checkout hides the "
        "installed package while it is the working directory: leave it, or install it with -e"
    ) from error


def __getattr__(name: str) -> Any:
    """The training API imports torch, which the buffers and `--help` do without."""
    if name in __all__:
        return getattr(importlib.import_module("fastrl.api"), name)
    raise AttributeError(f"module 'fastrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
