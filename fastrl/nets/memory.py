"""Recurrent cells, and backpropagation through time for any of them.

A cell is the elementwise part of a step. It takes the gates' share from the input and from the
last output, [B, gates * H] each, and the state [B, S], whose first H columns are that output.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fastrl.config.memory import STATE_PARTS, MemoryKind
from fastrl.engine.scan import scan
from fastrl.nets.blocks import dense
from fastrl.nets.recall import Recall
from fastrl.torch_state import current_generator

Cell: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def gru(from_input: Tensor, from_output: Tensor, state: Tensor) -> Tensor:
    """Cho et al. 2014, with the gates in torch's order."""
    sizes = [2 * state.shape[1], state.shape[1]]
    input_gates, input_news = from_input.split(sizes, dim=1)
    output_gates, output_news = from_output.split(sizes, dim=1)
    reset, update = (input_gates + output_gates).sigmoid().chunk(2, dim=1)
    news = (input_news + reset * output_news).tanh()
    return news + update * (state - news)


def lstm(from_input: Tensor, from_output: Tensor, state: Tensor) -> Tensor:
    """Hochreiter and Schmidhuber 1997, with a forget gate, and the gates in torch's order."""
    admit, retain, news, emit = (from_input + from_output).chunk(4, dim=1)
    content = retain.sigmoid() * state.chunk(2, dim=1)[1] + admit.sigmoid() * news.tanh()
    return torch.cat([emit.sigmoid() * content.tanh(), content], dim=1)


_CELLS: dict[str, tuple[Cell, int]] = {"gru": (gru, 3), "lstm": (lstm, 4)}  # With their gates.


class Memory(nn.Module):
    """[B * L, inputs] -> [B * L, size], from the state at `index` of a `Recall`."""

    def __init__(self, kind: MemoryKind, inputs: int, size: int, index: int) -> None:
        super().__init__()
        self.cell, gates = _CELLS[kind]
        self.size, self.state_size, self.index = size, STATE_PARTS[kind] * size, index
        self.from_input = dense(inputs, gates * size)
        self.recurrent_weight = nn.Parameter(torch.empty(size, gates * size))
        nn.init.orthogonal_(self.recurrent_weight, generator=current_generator())
        nn.init.zeros_(self.from_input.bias)

    def forward(self, features: Tensor, recall: Recall) -> Tensor:
        from_input, state = self.from_input(features), recall.state[:, self.index].float()
        if recall.is_first is None:  # One step.
            state = self.cell(from_input, state[:, : self.size] @ self.recurrent_weight, state)
            recall.reached[self.index] = state
            return state[:, : self.size]
        by_time = from_input.unflatten(0, recall.is_first.shape).transpose(0, 1)
        keep = (~recall.is_first).T.unsqueeze(2).float()
        states = _Unrolled.apply(self.cell, self.recurrent_weight, by_time, keep, state)
        recall.reached[self.index] = states[-1]
        return states[recall.skipped :, :, : self.size].transpose(0, 1).flatten(0, 1)


class _Unrolled(torch.autograd.Function):
    """The states [L, B, S] after each step. Before a step, the state is multiplied by `keep`.

    Autograd would need every step recorded, and would add up a weight gradient at each. Here both
    directions are a `scan`, and that gradient is one matmul over all steps.
    """

    @staticmethod
    def forward(
        context: Any, cell: Cell, weight: Tensor, from_input: Tensor, keep: Tensor, first: Tensor
    ) -> Tensor:
        def step(state: Tensor, from_input: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
            before = state * keep
            from_output = before[:, : len(weight)] @ weight
            return cell(from_input, from_output, before), from_output, before

        states, from_output, before = scan(step, first, from_input, keep)
        context.cell = cell
        context.save_for_backward(weight, keep, from_input, from_output, before)
        return states

    @staticmethod
    def backward(context: Any, of_states: Tensor) -> tuple[Tensor | None, ...]:
        weight, keep, from_input, from_output, before = context.saved_tensors
        size, transposed = len(weight), weight.T.contiguous()

        def step_back(
            of_later: Tensor, of_state: Tensor, keep: Tensor, *given: Tensor
        ) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                leaves = [each.detach().requires_grad_() for each in given]
                # As a sum, since `grad_outputs` makes torch import SymPy, which takes a second.
                effect = (context.cell(*leaves) * (of_later + of_state)).sum()
            of_input, of_output, of_before = torch.autograd.grad(effect, leaves)
            of_before[:, :size] += of_output @ transposed
            return of_before * keep, of_input, of_output

        saved = from_input, from_output, before
        _, of_input, of_output = scan(
            step_back, torch.zeros_like(before[0]), of_states, keep, *saved, reverse=True
        )
        of_weight = before[:, :, :size].flatten(0, 1).T @ of_output.flatten(0, 1)
        return None, of_weight, of_input, None, None
