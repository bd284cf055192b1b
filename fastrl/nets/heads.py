"""The last layer of a policy, and how its outputs become actions."""

from collections.abc import Callable
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from fastrl import _core
from fastrl.nets.distributions import Categorical, Distribution, Gaussian
from fastrl.nets.inputs import Tensors
from fastrl.nets.trunk import dense
from fastrl.spec import MASK_KEY, Array, BoxActions, DiscreteActions

# (inputs, mask, noise) -> (actions, log-probabilities)
NativeStep: TypeAlias = Callable[[list[Array], Array | None, Array | None], tuple[Array, Array]]


class Head(nn.Module):
    noise: ClassVar[Literal["uniform", "normal"] | None] = None  # What sampling needs.
    output: nn.Linear

    def forward(self, features: Tensor, obs: Tensors) -> Distribution:
        raise NotImplementedError

    def native_step(self, mlp: _core.Mlp) -> NativeStep | None:
        """Samples as `forward` does, from a native network that ends in `output`."""
        return None


class CategoricalHead(Head):
    noise = "uniform"

    def __init__(self, width: int, actions: DiscreteActions) -> None:
        super().__init__()
        self.sizes = actions.sizes
        self.output = dense(width, sum(self.sizes))

    def forward(self, features: Tensor, obs: Tensors) -> Categorical:
        return Categorical(self.output(features), self.sizes, obs.get(MASK_KEY))

    def native_step(self, mlp: _core.Mlp) -> NativeStep:
        sizes = self.sizes
        return lambda inputs, mask, noise: mlp.act_categorical(inputs, sizes, mask, noise)


class GaussianHead(Head):
    """The deviation is learned, and the same in every state."""

    noise = "normal"

    def __init__(self, width: int, actions: BoxActions) -> None:
        super().__init__()
        self.output = dense(width, actions.width)
        self.log_std = nn.Parameter(torch.zeros(actions.width))

    def forward(self, features: Tensor, obs: Tensors) -> Gaussian:
        return Gaussian(self.output(features), self.log_std)

    def native_step(self, mlp: _core.Mlp) -> NativeStep:
        log_std = self.log_std.detach().numpy()
        return lambda inputs, mask, noise: mlp.act_gaussian(inputs, log_std, noise)


# Checkpoints store these names.
HEADS: dict[str, type[Head]] = {"categorical": CategoricalHead, "gaussian": GaussianHead}
