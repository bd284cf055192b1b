"""Plain descriptions of what an environment shows and accepts, free of Gymnasium and torch."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastrl.errors import UsageError, unknown_name

Array: TypeAlias = NDArray[Any]

# Inside fastrl a batch of observations is always a dict of arrays with the batch axis first.
Observations: TypeAlias = dict[str, Array]
SOLE_KEY = "obs"  # Holds the observation of an environment that does not give dicts.
MASK_KEY = "action_mask"  # bool [N, sum(sizes)]; there exactly when the actions are masked.
GOAL_KEYS = "achieved_goal", "desired_goal"
# What MuJoCo Playground, Isaac Lab and rsl_rl call the observations that only a simulator has.
PRIVILEGED_KEYS = "privileged_state", "privileged", "critic"


@dataclass(frozen=True, kw_only=True)
class FieldSpec:
    """One array of one environment's observation at one moment.

    An image is uint8 and [H, W], [C, H, W] or, with `channels_last`, [H, W, C]. The last two may
    have an axis in front, for frames that the environment has stacked itself.
    Element i of a category is one of `sizes[i]` integers, counted from `starts[i]`.
    """

    kind: Literal["vector", "image", "category"]
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool = False
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DiscreteActions:
    """Discrete (shape `()`), MultiDiscrete, or MultiBinary (every size 2).

    Learners work with indices: int64 [N, len(sizes)], counted from 0.
    """

    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    masked: bool = False

    @property
    def width(self) -> int:
        return len(self.sizes)

    @property
    def offsets(self) -> Array:
        """Where each choice's values begin in a mask."""
        return np.cumsum((0, *self.sizes[:-1]))

    def to_env(self, indices: Array) -> Array:
        """[N, width] -> [N, *shape], as the environment accepts them."""
        actions = indices + self.starts if any(self.starts) else indices
        return actions.astype(self.dtype).reshape(len(indices), *self.shape)

    def from_env(self, actions: Array) -> Array:
        return actions.reshape(len(actions), -1).astype(np.int64) - self.starts


@dataclass(frozen=True, kw_only=True)
class BoxActions:
    """Real numbers between flattened bounds. Learners work with float32 [N, len(low)]."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def width(self) -> int:
        return len(self.low)

    def bounded(self) -> Array:
        """For each dimension, whether its range is finite in float32, as ±3.4e38 is not."""
        with np.errstate(over="ignore"):
            return np.subtract(self.high, self.low) < np.finfo(np.float32).max

    def float32_bounds(self) -> tuple[Array, Array]:
        """The widest that lie within the real ones."""
        with np.errstate(over="ignore"):
            low, high = np.array([self.low, self.high], np.float32)
        low = np.where(low < self.low, np.nextafter(low, np.float32(np.inf)), low)
        return low, np.where(high > self.high, np.nextafter(high, np.float32(-np.inf)), high)

    def to_env(self, values: Array) -> Array:
        """[N, width] -> [N, *shape], within the bounds, as the environment accepts them."""
        actions = np.clip(values, self.low, self.high)
        return actions.astype(self.dtype).reshape(len(values), *self.shape)

    def from_env(self, actions: Array) -> Array:
        return actions.reshape(len(actions), -1)


@dataclass(frozen=True, kw_only=True)
class MixedActions:
    """Choices, and then real numbers, in one row. Learners work with float32 [N, width]."""

    discrete: DiscreteActions
    box: BoxActions

    dtype = "float64"

    @property
    def width(self) -> int:
        return self.discrete.width + self.box.width

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def split(self, rows: Array) -> tuple[Array, Array]:
        """[N, width] -> the choices as int64, and the real numbers."""
        return rows[:, : self.discrete.width].astype(np.int64), rows[:, self.discrete.width :]

    def to_env(self, rows: Array) -> Array:
        indices, values = self.split(rows)
        return np.hstack([self.discrete.to_env(indices), self.box.to_env(values)])

    def from_env(self, actions: Array) -> Array:
        choices, values = self.split(actions)
        return np.hstack([self.discrete.from_env(choices), values])


Actions: TypeAlias = DiscreteActions | BoxActions | MixedActions


@dataclass(frozen=True, kw_only=True)
class ActionPart:
    """One leaf of a Dict or Tuple of actions, which fastrl carries as a flat row."""

    path: tuple[str | int, ...]  # A Dict's keys are text, and a Tuple's are indices.
    first_column: int
    actions: DiscreteActions | BoxActions

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.actions.width)

    def of(self, nested: Any) -> Any:
        for key in self.path:
            nested = nested[key]
        return nested


def nested_like(parts: tuple[ActionPart, ...], leaves: list[Any], depth: int = 0) -> Any:
    """Puts a leaf for each part into dicts and tuples, as the parts' paths say."""
    if len(parts[0].path) == depth:
        return leaves[0]
    groups: dict[str | int, list[int]] = {}
    for index, part in enumerate(parts):
        groups.setdefault(part.path[depth], []).append(index)
    children = {
        key: nested_like(tuple(parts[i] for i in own), [leaves[i] for i in own], depth + 1)
        for key, own in groups.items()
    }
    return children if isinstance(parts[0].path[depth], str) else tuple(children.values())


@dataclass(frozen=True, kw_only=True)
class Agents:
    names: tuple[str, ...]
    spec: "EnvSpec"  # That of each.
    takes_turns: bool


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    """What a policy is given and what it answers.

    With `history` k > 1, each field arrives as its last k values, oldest first: [N, k, *shape].
    The keys of nested dicts are joined with dots. The mask is no field and is never stacked.
    """

    fields: dict[str, FieldSpec]
    actions: Actions
    is_dict: bool = False
    history: int = 1
    action_parts: tuple[ActionPart, ...] = ()  # Only for a Dict or Tuple of actions.
    agents: Agents | None = None  # Only for the joint form of several, which no policy has.

    @property
    def choices(self) -> DiscreteActions | None:
        """The discrete actions, which are the first columns."""
        if isinstance(self.actions, MixedActions):
            return self.actions.discrete
        return self.actions if isinstance(self.actions, DiscreteActions) else None

    @property
    def masked(self) -> bool:
        return self.choices is not None and self.choices.masked

    def parts_or_whole(self) -> tuple[ActionPart, ...]:
        """Actions that are no Dict or Tuple count as one part, with an empty path."""
        if self.action_parts or isinstance(self.actions, MixedActions):
            return self.action_parts
        return (ActionPart(path=(), first_column=0, actions=self.actions),)

    def nested_actions(self, actions: Array) -> Any:
        """Actions [..., width] as the env's Dict or Tuple has them. Others stay as they are."""
        if not self.action_parts:
            return actions
        leaves = [
            actions[..., part.columns]
            .astype(part.actions.dtype)
            .reshape(actions.shape[:-1] + part.actions.shape)[()]
            for part in self.action_parts
        ]
        return nested_like(self.action_parts, leaves)

    def joined_mask(self, mask: Any) -> Any:
        """One that is nested like the actions, or a tuple by choice, joined on its last axis."""
        if self.action_parts and isinstance(mask, Mapping | tuple):
            own = (part for part in self.action_parts if isinstance(part.actions, DiscreteActions))
            try:
                return np.concatenate([_side_by_side(part.of(mask)) for part in own], axis=-1)
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(
                    "the action mask must be one array, or be nested like the actions with a mask "
                    f"for each discrete part: {error!r}"
                ) from error
        return _side_by_side(mask)

    @property
    def has_goals(self) -> bool:
        achieved, desired = (self.fields.get(key) for key in GOAL_KEYS)
        return achieved is not None and achieved == desired

    def shape_of(self, key: str) -> tuple[int, ...]:
        """The shape of a field for one environment, history included."""
        shape = self.fields[key].shape
        return (self.history, *shape) if self.history > 1 else shape

    def size_of(self, key: str) -> int:
        return math.prod(self.shape_of(key))

    def keys_of(self, kind: str) -> list[str]:
        return [key for key, field in self.fields.items() if field.kind == kind]

    def integer_keys(self) -> list[str]:
        """Of the vectors."""
        return [key for key in self.keys_of("vector") if "int" in self.fields[key].dtype]

    def keys_named(self, names: Iterable[str] | None, setting: str) -> tuple[str, ...]:
        """In the fields' order. A name may be that of a nested dict, and None means all."""
        if names is None:
            return tuple(self.fields)
        named: set[str] = set()
        for name in names:
            within = {key for key in self.fields if f"{key}.".startswith(f"{name}.")}
            if not within and not (name == MASK_KEY and self.masked):
                raise unknown_name(f"observation key in {setting}", name, self.fields)
            named |= within
        if not named:
            raise UsageError(f"{setting} must name a key beside the mask")
        return tuple(key for key in self.fields if key in named)

    def unprivileged_keys(self) -> tuple[str, ...] | None:
        """Those that a deployed policy would have, if they are some but not all."""
        keys = tuple(key for key in self.fields if key.partition(".")[0] not in PRIVILEGED_KEYS)
        return keys if 0 < len(keys) < len(self.fields) else None

    def with_only(self, keys: Collection[str | None]) -> Self:
        return replace(self, fields={key: x for key, x in self.fields.items() if key in keys})

    def with_stacks_as_vectors(self) -> Self:
        """For a policy that takes the environment's own stacks of images as plain numbers."""
        fields = {
            key: replace(field, kind="vector", channels_last=False)
            if field.kind == "image" and len(field.shape) == 4
            else field
            for key, field in self.fields.items()
        }
        return replace(self, fields=fields)

    def zeros(self, *batch: int) -> Observations:
        """Blank observations with these leading axes, under a mask that allows everything."""
        blank = {
            key: np.zeros((*batch, *self.shape_of(key)), field.dtype)
            for key, field in self.fields.items()
        }
        if self.choices and self.choices.masked:
            blank[MASK_KEY] = np.ones((*batch, sum(self.choices.sizes)), bool)
        return blank

    def zero_actions(self, *batch: int) -> Array:
        """Blank actions with these leading axes, as learners work with them."""
        dtype = np.int64 if isinstance(self.actions, DiscreteActions) else np.float32
        return np.zeros((*batch, self.actions.width), dtype)

    @property
    def nbytes(self) -> int:
        """Of one observation."""
        return sum(blank.nbytes for blank in self.zeros().values())

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value not in ((), None)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parts = (
            ActionPart(**_with_tuples(part) | {"actions": _actions_from_json(part["actions"])})
            for part in stored.get("action_parts", ())
        )
        return cls(
            fields={k: FieldSpec(**_with_tuples(v)) for k, v in stored["fields"].items()},
            actions=_actions_from_json(stored["actions"]),
            is_dict=stored["is_dict"],
            history=stored["history"],
            action_parts=tuple(parts),
        )


def _side_by_side(mask: Any) -> Any:
    is_by_choice = isinstance(mask, tuple | list) and mask and np.ndim(mask[0])
    return np.concatenate(mask, axis=-1) if is_by_choice else mask


def _with_tuples(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()
    }


def _actions_from_json(stored: dict[str, Any]) -> Any:
    if "box" in stored:
        return MixedActions(**{name: _actions_from_json(half) for name, half in stored.items()})
    return (DiscreteActions if "sizes" in stored else BoxActions)(**_with_tuples(stored))
