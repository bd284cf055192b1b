"""A loop over time whose body a native plan records once, however many steps there are."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastrl.engine.capture import keeps_loops, repeating, unrecorded


@torch.no_grad()
def scan(
    step: Callable[..., Sequence[Tensor]], carry: Tensor, *inputs: Tensor, reverse: bool = False
) -> list[Tensor]:
    """Each result of `step(carry, *inputs_at_t)`, stacked over t. The first is the next carry.

    The inputs are [T, ...]. `step` must run the same operations each time, and change no tensor
    that it has not made.
    """
    if keeps_loops():
        return _recorded_once(step, carry, inputs, reverse)
    moments = list(zip(*(each.unbind() for each in inputs), strict=True))
    direction, results = -1 if reverse else 1, []
    for moment in moments[::direction]:
        results.append(step(carry, *moment))
        carry = results[-1][0]
    return [torch.stack(column) for column in zip(*results[::direction], strict=True)]


def _recorded_once(
    step: Callable[..., Sequence[Tensor]], carry: Tensor, inputs: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    times, first = len(inputs[0]), -1 if reverse else 0
    # Each turn moves all views of a storage alike, so these need storages of their own.
    carry, *stepped = (x.clone(memory_format=torch.contiguous_format) for x in (carry, *inputs))
    with repeating(times, stepped, reverse=reverse):
        results = step(carry, *(each[first] for each in stepped))
        stacks = [each.new_empty(times, *each.shape) for each in results]
        stepped += stacks
        for stack, result in zip(stacks, results, strict=True):
            with unrecorded():  # The other turns do not run now, and must leave sound numbers.
                stack.zero_()
            stack[first] = result
        carry.copy_(results[0])
    return stacks
