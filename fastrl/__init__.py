"""Deep reinforcement learning with native buffers and compiled updates."""

import importlib
from typing import TYPE_CHECKING, Any

from fastrl.errors import TrainingError, UsageError
from fastrl.version import __version__

if TYPE_CHECKING:
    from fastrl.api.experiments import train_seeds
    from fastrl.api.policies import (
        adapt,
        evaluate,
        export,
        load_critic,
        load_policy,
        record_dataset,
        record_video,
    )
    from fastrl.api.trainer import Trainer
    from fastrl.api.training import resume, train
    from fastrl.checkpoint.critic import Critic
    from fastrl.collect.evaluation import Evaluation
    from fastrl.datasets.loading import load_dataset
    from fastrl.envs import Episode
    from fastrl.experiments.seeds import Group
    from fastrl.meta.tasks import Tasks
    from fastrl.nets.policy import ActionDistribution, Policy
    from fastrl.runs.run import Callback, Run, TransitionBatch

# These import torch, which the buffers and `--help` do without.
_IMPORTED_LATE = {
    "api.experiments": ("train_seeds",),
    "api.policies": (
        "adapt",
        "evaluate",
        "export",
        "load_critic",
        "load_policy",
        "record_dataset",
        "record_video",
    ),
    "datasets.loading": ("load_dataset",),
    "api.training": ("resume", "train"),
    "collect.evaluation": ("Evaluation",),
    "envs": ("Episode",),
    "meta.tasks": ("Tasks",),
    "experiments.seeds": ("Group",),
    "nets.policy": ("ActionDistribution", "Policy"),
    "api.trainer": ("Trainer",),
    "checkpoint.critic": ("Critic",),
    "runs.run": ("Callback", "Run", "TransitionBatch"),
}

__all__ = [
    "ActionDistribution",
    "Callback",
    "Critic",
    "Episode",
    "Evaluation",
    "Group",
    "Policy",
    "Run",
    "Tasks",
    "Trainer",
    "TrainingError",
    "TransitionBatch",
    "UsageError",
    "__version__",
    "adapt",
    "evaluate",
    "export",
    "load_critic",
    "load_dataset",
    "load_policy",
    "record_dataset",
    "record_video",
    "resume",
    "train",
    "train_seeds",
]

try:
    importlib.import_module("fastrl._core")
except ModuleNotFoundError as error:
    raise ImportError(
        f"the fastrl in {__path__[0]} has no compiled extension. A source checkout hides the "
        "installed package while it is the working directory: leave it, or install it with -e"
    ) from error


def __getattr__(name: str) -> Any:
    for module, names in _IMPORTED_LATE.items():
        if name in names:
            return getattr(importlib.import_module(f"fastrl.{module}"), name)
    raise AttributeError(f"module 'fastrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
