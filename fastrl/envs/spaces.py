"""Turns Gymnasium spaces, which EnvPool uses too, into specs, and back."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from fastrl.errors import UsageError
from fastrl.spec import (
    MASK_KEY,
    SOLE_KEY,
    ActionPart,
    Actions,
    BoxActions,
    DiscreteActions,
    EnvSpec,
    FieldSpec,
    MixedActions,
    nested_like,
)

Path: TypeAlias = tuple[Any, ...]  # The keys and indices that lead to one array of an observation.

MIN_IMAGE_SIDE = 36  # The Nature CNN has no output for anything smaller.
MAX_INTEGER_CHOICES = 10_000  # An integer Box gets a logit for each of its values.


def describe(observation_space: Space[Any], action_space: Space[Any]) -> EnvSpec:
    """The spec of one environment, as yet without a mask or a history."""
    paths = field_paths(observation_space)
    parts = dict(leaves(observation_space))
    action_parts = _action_parts(action_space)
    return EnvSpec(
        fields={key: describe_field(key, parts[path]) for key, path in paths.items()},
        actions=_as_one_row(action_parts) if action_parts else _describe_actions(action_space),
        action_parts=action_parts,
        is_dict=isinstance(observation_space, spaces.Dict | spaces.Tuple),
    )


def spaces_of(spec: EnvSpec) -> tuple[Space[Any], Space[Any]]:
    """What `describe` takes. A spec knows neither an observation's bounds nor its nesting."""
    parts = [(key, _space_of(field)) for key, field in spec.fields.items()]
    observed = spaces.Dict(parts) if spec.is_dict else parts[0][1]
    if not spec.action_parts:
        assert not isinstance(spec.actions, MixedActions)
        return observed, _space_of(spec.actions)
    acted = [_space_of(part.actions) for part in spec.action_parts]
    return observed, _as_space(nested_like(spec.action_parts, acted))


def _as_space(nested: Any) -> Space[Any]:
    if isinstance(nested, dict):
        return spaces.Dict([(key, _as_space(part)) for key, part in nested.items()])
    return spaces.Tuple(map(_as_space, nested)) if isinstance(nested, tuple) else nested


def _space_of(part: FieldSpec | DiscreteActions | BoxActions) -> Space[Any]:
    shape, dtype = part.shape, np.dtype(part.dtype).type
    if isinstance(part, BoxActions):
        low, high = (np.array(bound, dtype).reshape(shape) for bound in (part.low, part.high))
        return spaces.Box(low, high, shape, dtype)
    if part.sizes and not shape:
        return spaces.Discrete(part.sizes[0], start=part.starts[0])
    if part.sizes:
        sizes, starts = np.reshape(part.sizes, shape), np.reshape(part.starts, shape)
        # MultiDiscrete keeps its sizes in its own dtype, where 256 bytes do not fit.
        fits = dtype is not np.bool_ and sizes.max() <= np.iinfo(dtype).max
        return spaces.MultiDiscrete(sizes, dtype if fits else np.int64, start=starts)
    if issubclass(dtype, np.integer):
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    least, most = (0.0, 1.0) if dtype is np.bool_ else (-np.inf, np.inf)
    return spaces.Box(least, most, shape, dtype)


def field_paths(space: Space[Any]) -> dict[str, Path]:
    """Where each field lies in an observation. The action mask is no field."""
    paths: dict[str, Path] = {}
    for path, _ in leaves(space):
        key = ".".join(map(str, path)) if path else SOLE_KEY
        if key in paths:
            raise UsageError(f"two parts of the observation are both called {key!r}; rename one")
        if path[:1] != (MASK_KEY,):
            paths[key] = path
    if not paths:
        raise UsageError(f"the observation space {space} holds nothing to learn from")
    return paths


def holds_mask(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def with_mask(spec: EnvSpec, mask_size: int) -> EnvSpec:
    """The spec of the same environment, once it is known to give masks of this size."""
    actions = spec.choices
    if actions is None:
        raise UsageError(
            f"the observation has an {MASK_KEY!r}, but continuous actions cannot be masked; "
            "rename that key to have it observed"
        )
    if mask_size != sum(actions.sizes):
        is_joint = mask_size == math.prod(actions.sizes)
        raise UsageError(
            f"the action mask has {mask_size} entries, but choices of sizes {actions.sizes} need "
            f"{sum(actions.sizes)}, one for each value of each choice"
            + ("; to mask combinations, join the choices into one Discrete" if is_joint else "")
        )
    masked = replace(actions, masked=True)
    if isinstance(spec.actions, MixedActions):
        return replace(spec, actions=replace(spec.actions, discrete=masked))
    return replace(spec, actions=masked)


def describe_field(key: str, space: Space[Any]) -> FieldSpec:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes, starts = _choices(space)
        return FieldSpec(
            kind="category", shape=space.shape or (), dtype="int64", sizes=sizes, starts=starts
        )
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise UsageError(
            f"observation {key!r} is a {type(space).__name__} space, which is not supported; wrap "
            "the environment to give Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype).name
    if space.dtype == np.longdouble:  # Neither torch nor the kernels have it.
        dtype = "float64"
    if dtype == "uint8" and len(shape) in (2, 3, 4):
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        if min(shape[-3:-1] if channels_last else shape[-2:]) >= MIN_IMAGE_SIDE:
            return FieldSpec(kind="image", shape=shape, dtype=dtype, channels_last=channels_last)
    return FieldSpec(kind="vector", shape=shape, dtype=dtype)


def _action_parts(space: Space[Any]) -> tuple[ActionPart, ...]:
    """In the space's order. Their columns put the discrete ones first."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return ()
    _require_plain_nesting(space)
    described = {path: _describe_actions(leaf) for path, leaf in leaves(space)}
    first_columns, column = {}, 0
    for path in sorted(described, key=lambda path: isinstance(described[path], BoxActions)):
        first_columns[path], column = column, column + described[path].width
    return tuple(
        ActionPart(path=path, first_column=first_columns[path], actions=actions)
        for path, actions in described.items()
    )


def _require_plain_nesting(space: Space[Any]) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if not len(space):
            raise UsageError(f"the action space {space} is empty")
        if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space):
            raise UsageError(f"the keys of a Dict of actions must be text, not {list(space)}")
        for part in space.values() if isinstance(space, spaces.Dict) else space.spaces:
            _require_plain_nesting(part)


def _as_one_row(parts: tuple[ActionPart, ...]) -> Actions:
    choices = [part.actions for part in parts if isinstance(part.actions, DiscreteActions)]
    boxes = [part.actions for part in parts if isinstance(part.actions, BoxActions)]
    sizes = tuple(size for each in choices for size in each.sizes)
    starts = tuple(start for each in choices for start in each.starts)
    low = tuple(bound for each in boxes for bound in each.low)
    high = tuple(bound for each in boxes for bound in each.high)
    discrete = DiscreteActions(shape=(len(sizes),), dtype="int64", sizes=sizes, starts=starts)
    box = BoxActions(shape=(len(low),), dtype="float64", low=low, high=high)
    if choices and boxes:
        return MixedActions(discrete=discrete, box=box)
    return discrete if choices else box


def _describe_actions(space: Space[Any]) -> DiscreteActions | BoxActions:
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise UsageError(
            f"the action space is a {type(space).__name__}, which is not supported; wrap the "
            "environment to accept Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if 0 in shape:
        raise UsageError(f"the action space {space} is empty")
    if isinstance(space, spaces.Box) and dtype.kind == "f":
        low, high = (tuple(map(float, bound.flat)) for bound in (space.low, space.high))
        return BoxActions(shape=shape, dtype=dtype.name, low=low, high=high)
    sizes, starts = _choices(space)
    if isinstance(space, spaces.Box) and max(sizes) > MAX_INTEGER_CHOICES:
        raise UsageError(
            f"the action space {space} has more than {MAX_INTEGER_CHOICES} integers to choose "
            "from; narrow it, or make it a Box of floats"
        )
    return DiscreteActions(shape=shape, dtype=dtype.name, sizes=sizes, starts=starts)


def _choices(
    # Quoted, because Discrete is not generic before Gymnasium 1.2.2.
    space: "spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box",
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each element of a space of integers, how many values it has and the first of them."""
    if isinstance(space, spaces.Discrete):
        return (int(space.n),), (int(space.start),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(map(int, space.nvec.flat)), tuple(map(int, space.start.flat))
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    starts = tuple(map(int, space.low.flat))
    ends = (int(high) + 1 for high in space.high.flat)
    return tuple(end - start for start, end in zip(starts, ends, strict=True)), starts


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from leaves(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*path, index))
    else:
        yield path, space
