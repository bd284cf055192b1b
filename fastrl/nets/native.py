"""Native twins of MLPs, which share the torch modules' memory."""

from typing import Any

from torch import nn

from fastrl import _core
from fastrl.nets.inputs import Inputs
from fastrl.nets.normalizer import LIMIT
from fastrl.nets.trunk import Trunk


def native_mlp(inputs: Inputs, trunk: Trunk, output: nn.Linear) -> _core.Mlp:
    """For a trunk that `is_mlp`. The result takes the arrays that `native_keys` names.

    An optimizer moves parameters when it is made, so make the optimizers first.
    """
    layers: list[Any] = [*trunk.layers, output]
    normalizer = inputs.normalizer
    return _core.Mlp(
        [layer.weight.detach().numpy() for layer in layers],
        [layer.bias.detach().numpy() for layer in layers],
        [*[trunk.activation] * len(trunk.layers), "none"],
        mean=None if normalizer is None else normalizer.mean.numpy(),
        scale=None if normalizer is None else normalizer.scale.numpy(),
        limit=LIMIT,
        sizes=inputs.sizes,
        starts=inputs.starts,
    )


def native_keys(inputs: Inputs) -> list[str]:
    return inputs.vector_keys + inputs.category_keys
