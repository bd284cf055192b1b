"""Hindsight experience replay (Andrychowicz et al. 2017).

Native code picks the new goals and lists the steps of their windows. The rewards are worked out
here, because they come from the user's function.
"""

import os
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self, Unpack

import numpy as np

from fastrl import _replay
from fastrl.buffers.batch import Batch
from fastrl.buffers.convert import as_number, as_reals
from fastrl.buffers.fields import FieldDict
from fastrl.buffers.replay import ReplayBuffer
from fastrl.buffers.schema import Schema, fields_of
from fastrl.buffers.settings import ReplayOptions
from fastrl.cuda import is_cpu
from fastrl.spec import Array

GoalFunction = Callable[[Array, Array], Any]  # achieved [M, ...], desired [M, ...] -> [M]

_STRATEGIES = ("future", "final", "episode")
_LARGEST_REWARD = float(np.finfo(np.float32).max)


class HindsightReplayBuffer(ReplayBuffer):
    """A ReplayBuffer that relabels some samples' desired goal with one achieved in their episode.

    Args:
        reward_fn: `reward_fn(achieved, desired)` maps goals, both [M, ...], to rewards [M].
        terminated_fn: Like `reward_fn`, but returns whether reaching the goal ends the episode.
            Give it for environments that terminate on success. Without it, a relabelled transition
            terminates where it did when it was recorded.
        strategy: The new goal is the one achieved by this step or a later one ("future"), by the
            episode's last step ("final"), or by any of its steps ("episode").
        relabel_probability: The chance that a sample gets a new goal.
        achieved_key, desired_key: The observation keys of the two goals.
        capacity, **options: As for `ReplayBuffer`, but only on the CPU.

    Raises:
        ValueError: As `ReplayBuffer`, and if the observations lack a goal.
    """

    _KIND = "HindsightReplayBuffer"
    _INDEX_BYTES = 36

    def __init__(
        self,
        capacity: int,
        *,
        reward_fn: GoalFunction,
        terminated_fn: GoalFunction | None = None,
        strategy: Literal["future", "final", "episode"] = "future",
        relabel_probability: float = 0.8,
        achieved_key: str = "achieved_goal",
        desired_key: str = "desired_goal",
        **options: Unpack[ReplayOptions],
    ) -> None:
        _require_function("reward_fn", reward_fn)
        if terminated_fn is not None:
            _require_function("terminated_fn", terminated_fn)
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}; expected one of {_STRATEGIES}")
        if achieved_key == desired_key:
            raise ValueError(f"achieved_key and desired_key are both {desired_key!r}")
        if not is_cpu(options.get("device", "cpu")):
            raise ValueError(
                f"device is {options['device']!r}, but hindsight rewards come from a NumPy "
                "function, so this buffer stays on the CPU; use sample(to=...) to receive tensors"
            )
        self._reward_fn = reward_fn
        self._terminated_fn = terminated_fn
        self._strategy = strategy
        self._probability = as_number("relabel_probability", relabel_probability, 1)
        self._achieved_key = achieved_key
        self._desired_key = desired_key
        super().__init__(capacity, **options)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        reward_fn: GoalFunction | None = None,
        terminated_fn: GoalFunction | None = None,
        device: Any = "cpu",
    ) -> Self:
        """Restores what `save` wrote. A file holds no code, so give the same functions again.

        Args:
            path, device: As for `ReplayBuffer.load`.
            reward_fn, terminated_fn: The functions that the buffer was created with.

        Returns:
            The buffer.

        Raises:
            ValueError: As `ReplayBuffer.load`.
            TypeError: If `reward_fn` is not callable.
        """
        _require_function("reward_fn", reward_fn)
        return cls._load(path, reward_fn=reward_fn, terminated_fn=terminated_fn, device=device)

    def sample_sequences(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("hindsight relabels single transitions; draw sequences from a ReplayBuffer")

    def _own_settings(self) -> dict[str, Any]:
        return {
            "strategy": self._strategy,
            "relabel_probability": self._probability,
            "achieved_key": self._achieved_key,
            "desired_key": self._desired_key,
            "has_terminated_fn": self._terminated_fn is not None,
        }

    @classmethod
    def _from_settings(cls, settings: dict[str, Any], **unsaved: Any) -> Self:
        settings = dict(settings)
        had_one = settings.pop("has_terminated_fn")
        if had_one != (unsaved["terminated_fn"] is not None):
            raise ValueError(
                f"it was saved {'with' if had_one else 'without'} a terminated_fn, and must be "
                "loaded that way too, or the discounts of its samples would change"
            )
        return cls(**settings, **unsaved)

    def _native_options(self, schema: Schema) -> dict[str, Any]:
        fields = fields_of(schema.obs)
        goal_keys = [self._achieved_key, self._desired_key]
        if any(key not in fields for key in goal_keys):
            found = f"has {list(fields)}" if isinstance(schema.obs, FieldDict) else "is an array"
            raise ValueError(f"obs {found}; expected a dict with the keys {goal_keys}")
        indices = [list(fields).index(key) for key in goal_keys]
        depths = schema.stack_depths(self._settings.frame_stack)
        achieved, desired = (
            (fields[key].shape[depths[index] > 1 :], fields[key].dtype)
            for key, index in zip(goal_keys, indices, strict=True)
        )
        if achieved != desired:
            raise ValueError(
                f"achieved goals have shape and dtype {achieved}, desired ones {desired}; "
                "expected the same, since one takes the place of the other"
            )
        self._goal_shape = desired[0]
        return {"hindsight": (*indices, self._strategy, self._probability)}

    def _draw(
        self, native: _replay.Buffer, size: int, batches: int | None, beta: float, out: Batch | None
    ) -> Batch:
        batch, (row, step, *goals) = native.sample(size, batches, beta, out)
        if row.size:
            shaped = (goal.reshape(row.size, *self._goal_shape) for goal in goals)
            self._rescore(batch.reward.reshape(-1), batch.discount.reshape(-1), row, step, *shaped)
        return batch

    def _rescore(
        self,
        reward: Array,
        discount: Array,
        row: Array,
        step: Array,
        achieved: Array,
        desired: Array,
        pursued: Array,
    ) -> None:
        """Rewrites `reward` and `discount` [B] from the M steps of the relabelled windows.

        Step `step[m]` of the window of sample `row[m]` reached `achieved[m]`. Its goal was
        `pursued[m]` and is now `desired[m]`.
        """
        gamma = self._settings.gamma
        first = np.flatnonzero(step == 0)
        rows = row[first]
        decay = (gamma ** np.arange(self.n_step))[step]
        rewards = _evaluate("reward_fn", self._reward_fn, achieved, desired) * decay
        if self._terminated_fn is not None:
            last = np.append(first[1:], row.size) - 1
            # A termination that came from reaching the old goal would not have happened.
            succeeded = _evaluate(
                "terminated_fn", self._terminated_fn, achieved[last], pursued[last]
            )
            bootstrap = np.where(succeeded, gamma ** (step[last] + 1), discount[rows])

            ends = _evaluate("terminated_fn", self._terminated_fn, achieved, desired) != 0
            earlier_ends = np.cumsum(ends) - ends
            rewards[earlier_ends > np.repeat(earlier_ends[first], last - first + 1)] = 0
            discount[rows] = np.where(np.logical_or.reduceat(ends, first), 0, bootstrap)
        reward[rows] = np.add.reduceat(rewards, first)


def _require_function(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} is {function!r}; expected a function of (achieved, desired)")


def _evaluate(name: str, function: GoalFunction, achieved: Array, desired: Array) -> Array:
    values = as_reals(f"the result of {name}", function(achieved, desired))
    if values.shape not in ((len(achieved),), (len(achieved), 1)):
        raise ValueError(
            f"{name} returned shape {values.shape} for goals {achieved.shape}; expected "
            f"{(len(achieved),)}. If goals carry a history, declare it with frame_stack"
        )
    if not np.abs(values).max() <= _LARGEST_REWARD:  # Also if it is NaN.
        culprit = values[~(np.abs(values) <= _LARGEST_REWARD)][0]
        raise ValueError(f"{name} returned {culprit}; expected numbers that are finite in float32")
    return values.reshape(-1)
