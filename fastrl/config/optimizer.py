"""What one optimizer is told, and the schedules that a setting can follow."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fastrl.config.settings import NamedFunction
from fastrl.errors import TrainingError, UsageError, not_named_again
from fastrl.user_code import user_traceback

OptimizerKind: TypeAlias = Literal["adam", "adamw", "rmsprop", "sgd"]
Schedule: TypeAlias = Literal["constant", "linear", "cosine"]
LearningRateSchedule: TypeAlias = Literal["constant", "linear", "cosine", "adaptive"]


def scheduled(start: float, schedule: str, progress: float) -> float:
    """The value at this fraction of the run. `linear` and `cosine` end at 0."""
    progress = min(progress, 1.0)
    if isinstance(schedule, NamedFunction):
        return start * _factor(schedule, progress)
    if schedule == "linear":
        return start * (1 - progress)
    if schedule == "cosine":
        return start * (1 + math.cos(math.pi * progress)) / 2
    return start


def check_schedule(schedule: object) -> None:
    """Tries the user's own, so that most mistakes in it show before a run begins."""
    if isinstance(schedule, NamedFunction) and schedule.function:
        try:
            for progress in 0.0, 0.5:
                _factor(schedule, progress)
        except TrainingError as error:
            raise UsageError(str(error)) from error


def _factor(schedule: NamedFunction, progress: float) -> float:
    if schedule.function is None:
        raise not_named_again("lr_schedule", schedule)
    what = f"the schedule {schedule} must map the run's progress to a finite factor, 0 or more"
    try:
        factor = float(schedule.function(progress))
    except Exception as error:
        raise TrainingError(f"{what}, but at {progress:g}:\n{user_traceback(error)}") from error
    if not 0 <= factor < math.inf:
        raise TrainingError(f"{what}, but at {progress:g} it gave {factor}")
    return factor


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
