"""What a learner is given, and what the loops expect of it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from fastrl.config.base import RunConfig
from fastrl.engine import Compiler
from fastrl.nets.policy import Architecture, Policy
from fastrl.nets.trunk import Encoder, Trunk
from fastrl.spec import EnvSpec


@dataclass(frozen=True, kw_only=True)
class Setup:
    spec: EnvSpec
    encoder: Encoder | None
    rng: np.random.Generator
    compile: Compiler

    def make_policy(self, config: RunConfig, head: str) -> Policy:
        architecture = Architecture(
            head=head,
            hidden=config.hidden,
            activation=config.activation,
            normalize_obs=config.normalize_obs,
        )
        return Policy(self.spec, architecture, self.encoder)

    def make_trunk_like(self, policy: Policy, *, extra: int = 0) -> Trunk:
        """A critic's trunk: the same shape and inputs as the policy's, with its own weights."""
        hidden, activation = policy.architecture.hidden, policy.architecture.activation
        return Trunk(policy.inputs, hidden, activation, self.encoder, extra=extra).eval()


class Learner(Protocol):
    policy: Policy
    gradient_steps: int

    def pop_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""


def require_same_shape(**tensors: Tensor) -> None:
    """A column that meets a flat tensor would broadcast to a matrix without a word."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"these must have one shape: {shapes}")
