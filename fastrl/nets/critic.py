"""Networks that value a state, or a state and an action."""

import functools
import re
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from fastrl.cuda.placement import Placed
from fastrl.nets.blocks import dense
from fastrl.nets.inputs import Inputs, Tensors
from fastrl.nets.memory import Memory
from fastrl.nets.trunk import Trunk


class Critics(nn.Module):
    """Independent networks that are asked together. They take `inputs(obs)`, prepared once."""

    inputs: Inputs

    def __init__(
        self, trunks: list[Trunk], inputs: Inputs, *, owns_inputs: bool = False, outputs: int = 1
    ) -> None:
        """Inputs that they do not own are the policy's, and are saved and moved with that."""
        super().__init__()
        self.trunks = nn.ModuleList(trunks)
        self.outputs = nn.ModuleList(dense(trunk.width, outputs) for trunk in trunks)
        self.own_inputs = inputs if owns_inputs else None
        vars(self)["inputs"] = inputs  # Plain assignment would make it a submodule.
        self.eval()

    def forward(self, prepared: Tensors, action: Tensor | None = None) -> list[Tensor]:
        """[B] from each network, or [B, outputs] if there are several."""
        pairs = zip(self.trunks, self.outputs, strict=True)
        return [output(trunk(prepared, action)).squeeze(1) for trunk, output in pairs]

    def first(self, prepared: Tensors, action: Tensor | None = None) -> Tensor:
        return self.outputs[0](self.trunks[0](prepared, action)).squeeze(1)

    def min_q(self, prepared: Tensors, action: Tensor | None = None) -> Tensor:
        return functools.reduce(torch.minimum, self(prepared, action))


class CriticMemory(Placed):
    """Moves the critics' states along as a policy acts, so that theirs are stored with its own."""

    def __init__(self, critics: Iterable[Critics] = ()) -> None:
        super().__init__()
        remembering = [(c.inputs, t) for c in critics for t in c.trunks if _has_own_memory(t)]
        self.inputs = nn.ModuleList(inputs for inputs, _ in remembering)
        self.trunks = nn.ModuleList(trunk for _, trunk in remembering)

    def forward(self, obs: Tensors) -> None:
        for inputs, trunk in zip(self.inputs, self.trunks, strict=True):
            cast(Trunk, trunk).encode(inputs(obs))


def _has_own_memory(trunk: nn.Module) -> bool:
    return isinstance(trunk.memory, Memory) and trunk.memory.index > 0


def has_critic_layers(tensor_names: Iterable[str]) -> bool:
    """Whether these names, from a checkpoint, show any `Critics` with a hidden layer."""
    return any(re.search(r"\.trunks\.0\.layers\.0\.weight$", name) for name in tensor_names)
