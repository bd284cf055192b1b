"""What one optimizer is told, and the schedules that a setting can follow."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

OptimizerKind: TypeAlias = Literal["adam", "adamw", "rmsprop", "sgd"]
Schedule: TypeAlias = Literal["constant", "linear", "cosine"]
LearningRateSchedule: TypeAlias = Literal["constant", "linear", "cosine", "adaptive"]


def scheduled(start: float, schedule: str, progress: float) -> float:
    """The value at this fraction of the run. `linear` and `cosine` end at 0."""
    progress = min(progress, 1.0)
    if schedule == "linear":
        return start * (1 - progress)
    if schedule == "cosine":
        return start * (1 + math.cos(math.pi * progress)) / 2
    return start


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    kind: OptimizerKind
    lr: float
    schedule: LearningRateSchedule = "constant"
    eps: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    def lr_at(self, progress: float) -> float:
        return scheduled(self.lr, self.schedule, progress)
