"""What turns prepared observations into one vector of features: ours, or the user's."""

import copy
from collections.abc import Callable
from typing import Self, TypeAlias

from torch import Tensor, nn

from fastrl.errors import UsageError
from fastrl.nets.blocks import nature_cnn
from fastrl.nets.inputs import Inputs, Tensors, join
from fastrl.spec import SOLE_KEY, EnvSpec
from fastrl.torch_state import lending_generator

# A module, of which each network gets its own copy, or a function that makes one.
Encoder: TypeAlias = nn.Module | Callable[[EnvSpec], nn.Module]


class StandardEncoder(nn.Module):
    """Joins the vectors, the categories and a Nature CNN's view of each image."""

    def __init__(self, inputs: Inputs, *, has_norm: bool = False) -> None:
        super().__init__()
        self.image_keys = inputs.image_keys
        example = inputs.example()
        self.cnns = nn.ModuleList(
            nature_cnn(example[key], has_norm=has_norm) for key in self.image_keys
        )

    def forward(self, prepared: Tensors) -> Tensor:
        seen = {
            key: cnn(prepared[key]) for key, cnn in zip(self.image_keys, self.cnns, strict=True)
        }
        return join(list((prepared | seen).values()))


class UserEncoder(nn.Module):
    """Gives the user's module a tensor, or a dict if the environment gives dicts."""

    def __init__(self, inputs: Inputs, encoder: Encoder, role: str = "encoder") -> None:
        """`role` is the setting that gave it."""
        super().__init__()
        self.is_dict = inputs.spec.is_dict
        example = inputs.example()
        try:
            with lending_generator():
                made = encoder if isinstance(encoder, nn.Module) else encoder(inputs.spec)
                self.module = copy.deepcopy(made).cpu()  # No two optimizers share a weight.
                self._untrained = _untrained_parts(self.module)
                self.module.eval()
                features = self(example)
        except Exception as error:
            shapes = ", ".join(f"{key} {list(part.shape)}" for key, part in example.items())
            raise UsageError(
                f"{role} must be an nn.Module, or a function from the env's spec to one, that "
                f"accepts a batch like {shapes}; it raised {error!r}"
            ) from error
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = list(features.shape) if isinstance(features, Tensor) else type(features)
            raise UsageError(f"{role} must give [2, features] for a batch of 2, not {found}")

    def forward(self, prepared: Tensors) -> Tensor:
        return self.module(dict(prepared) if self.is_dict else prepared[SOLE_KEY])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._untrained:
            part.training = False
        return self


def _untrained_parts(encoder: nn.Module) -> list[nn.Module]:
    """Those that stay in evaluation mode: the frozen ones, and those that came in that mode.

    An encoder that is all in evaluation mode, with nothing frozen, is only as a loader left it.
    """
    parts, trained = list(encoder.modules()), [each.requires_grad for each in encoder.parameters()]
    if trained and all(trained) and not any(part.training for part in parts):
        return []
    frozen = {inner for part in parts if _is_frozen(part) for inner in part.modules()}
    return [
        part
        for part in parts
        if (part in frozen or not part.training)
        # Without dropout its mode changes no result, and cuDNN's backward pass needs training mode.
        and not (isinstance(part, nn.RNNBase) and not part.dropout)
    ]


def _is_frozen(module: nn.Module) -> bool:
    trained = [each.requires_grad for each in module.parameters()]
    return bool(trained) and not any(trained)
