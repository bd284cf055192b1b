"""Gathers all that a run would lose with its process, and puts it back.

A class lists that in `saved`, as names of attributes or properties. Those in
`saved_with_episodes` are only put back if the environments are where they were. Each may be a
module, a tensor, an array, a NumPy generator, a value that JSON can hold, an object with such lists
of its own, or a list or dict of any of those. One that an instance lacks is left out.

Tensors and arrays are refilled in place, since compiled updates hold on to them. The names, without
a leading underscore, are part of the checkpoint's format. A name is never repeated directly: so a
`collector` that only wraps a `_collector`, as on a GPU, has the state of one that is not wrapped.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class State(NamedTuple):
    tensors: dict[str, Tensor]
    values: dict[str, Any]


class Slot(NamedTuple):
    name: str
    owner: Any  # The nearest object with `saved`, or the module.
    attribute: str
    value: Any


def slots_of(owner: Any, *, with_episodes: bool = True, prefix: str = "") -> Iterator[Slot]:
    if isinstance(owner, nn.Module):
        for key, tensor in owner.state_dict().items():
            yield Slot(prefix + key, owner, key, tensor)
    more = getattr(owner, "saved_with_episodes", ()) if with_episodes else ()
    for attribute in *getattr(owner, "saved", ()), *more:
        if hasattr(owner, attribute):
            own = attribute.lstrip("_")
            name = prefix[:-1] if prefix.endswith(f".{own}.") else prefix + own
            slot = Slot(name, owner, attribute, getattr(owner, attribute))
            yield from _within(slot, with_episodes)


def gather(owner: Any) -> State:
    state = State({}, {})
    for name, _, _, value in slots_of(owner):
        if isinstance(value, Tensor | np.ndarray):
            state.tensors[name] = torch.as_tensor(value).detach()
        elif isinstance(value, np.random.Generator):
            state.values[name] = value.bit_generator.state
        else:
            state.values[name] = value
    return state


def has(state: State, slot: Slot) -> bool:
    is_array = isinstance(slot.value, Tensor | np.ndarray)
    return slot.name in (state.tensors if is_array else state.values)


@torch.no_grad()
def put_back(slot: Slot, state: State) -> None:
    """Raises ValueError if the state has nothing that fits."""
    name, owner, attribute, value = slot
    if not has(state, slot):
        raise ValueError(f"it has no {name}")
    if isinstance(value, Tensor | np.ndarray):
        own, stored = torch.as_tensor(value), state.tensors[name]
        if own.shape != stored.shape:
            raise ValueError(f"its {name} is {list(stored.shape)}, not {list(own.shape)}")
        own.copy_(stored)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state.values[name]
    else:
        setattr(owner, attribute, state.values[name])


def _within(slot: Slot, with_episodes: bool) -> Iterator[Slot]:
    value = slot.value
    if isinstance(value, Tensor | np.ndarray | np.random.Generator) or _is_plain(value):
        yield slot
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(slot._replace(name=f"{slot.name}.{key}", value=item), with_episodes)
    else:
        yield from slots_of(value, with_episodes=with_episodes, prefix=f"{slot.name}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
