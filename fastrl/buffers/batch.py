"""What `sample` and `sample_sequences` return, and its delivery as tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np


@dataclass(slots=True, eq=False)
class Batch:
    """Sampled transitions: arrays or tensors [B, ...], or [G, B, ...] for several batches.

    A transition's window is its own step and up to `n_step - 1` more of the same episode.

    Attributes:
        obs, action, extras: From the window's start.
        next_obs, next_extras: From the window's end.
        reward: The discounted sum over the window's k steps.
        discount: gamma ** k, or 0 after a termination.
        weight: The importance weight, at most 1.
        id: How many transitions were added before this one.
    """

    obs: Any
    action: Any
    reward: Any  # float32, like `discount` and `weight`.
    next_obs: Any
    discount: Any
    weight: Any
    id: Any  # int64.
    extras: dict[str, Any] = field(default_factory=dict)
    next_extras: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class SequenceBatch(Batch):
    """Consecutive single steps of one episode in each row: arrays or tensors [B, L, ...].

    Past the end of a shorter sequence, `mask` is false, `id` is -1, and all else is 0.

    Attributes:
        terminated, truncated: Whether the episode terminated at this step, and whether it ended
            here for any other reason.
        mask: True for real steps, and false for padding.
    """

    terminated: Any = None
    truncated: Any = None
    mask: Any = None


BatchT = TypeVar("BatchT", bound=Batch)


def map_arrays(batch: BatchT, function: Callable[[Any], Any]) -> BatchT:
    kind: Any = SequenceBatch if isinstance(batch, SequenceBatch) else Batch

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: function(part) for key, part in value.items()}
        return function(value)

    return kind(*(convert(getattr(batch, attribute.name)) for attribute in fields(kind)))


def _name_in(batch: Batch, array: Any) -> str:
    named: dict[str, Any] = {}
    for attribute in fields(batch):
        value = getattr(batch, attribute.name)
        if isinstance(value, dict):
            named |= {f"{attribute.name}[{key!r}]": part for key, part in value.items()}
        else:
            named[attribute.name] = value
    return next(name for name, value in named.items() if value is array)


def as_torch_device(to: Any) -> Any:
    import torch

    try:
        return torch.empty(0, device=to).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"to={to!r} is not a torch device of this machine: {error}") from None


def draw_tensors(draw: Callable[[BatchT | None], BatchT], out: BatchT | None, to: Any) -> BatchT:
    """Has `draw` fill NumPy arrays, and delivers them in the tensors of `out` or on device `to`."""
    import torch

    device = None if to is None else as_torch_device(to)
    if out is None:
        return map_arrays(draw(None), lambda array: torch.from_numpy(array).to(device))

    in_place: list[torch.Tensor] = []
    staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_host(tensor: Any) -> np.ndarray[Any, Any]:
        if not isinstance(tensor, torch.Tensor) or device not in (None, tensor.device):
            place = getattr(tensor, "device", "cpu")
            raise ValueError(
                f"out holds a {type(tensor).__name__} on {place}; expected only tensors"
                + ("" if device is None else f" on {device}, as to={to!r}")
            )
        if tensor.is_cpu:
            in_place.append(tensor)
            host = tensor.detach() if tensor.requires_grad else tensor
        else:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            staged.append((tensor.detach(), host))
        try:
            return host.numpy()
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"out.{_name_in(out, tensor)} is a {tensor.dtype} tensor that cannot be filled "
                f"({error}); expected a dense one of the stored dtype"
            ) from None

    draw(map_arrays(out, on_host))
    # Autograd sees no write through NumPy, and would differentiate with the new values.
    torch.autograd.graph.increment_version(in_place)
    for tensor, filled in staged:
        tensor.copy_(filled)
    return out
