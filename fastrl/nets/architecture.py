"""With the environment's spec, enough to rebuild a policy without its algorithm."""

from dataclasses import dataclass

from fastrl.config.base import Activation, Norm
from fastrl.config.memory import MemoryKind
from fastrl.errors import UsageError
from fastrl.nets.encoders import Encoder
from fastrl.nets.trunk import NetworkSpec
from fastrl.spec import EnvSpec


@dataclass(frozen=True, kw_only=True)
class Architecture:
    head: str
    hidden: tuple[int, ...]
    activation: Activation
    normalize_obs: bool
    dueling: bool = False
    candidates: str | None = None  # The field that describes each action. Only the head sees it.
    inner_rates: bool = False  # The policy carries the step sizes with which MAML adapts it.
    norm: Norm = "none"
    residual: bool = False
    one_hot: int | None = None
    memory: MemoryKind = "none"
    memory_size: int = 0
    cnn_norm: bool = False
    scale_free: bool = False
    noisy: bool = False
    # With atoms, the head gives probabilities to that many returns between the two ends.
    atoms: int | None = None
    min_return: float | None = None
    max_return: float | None = None

    def actor(self, env: EnvSpec, encoder: Encoder | None) -> NetworkSpec:
        keys = tuple(key for key in env.fields if key != self.candidates)
        if not keys:
            raise UsageError(f"the observation must hold a state beside {self.candidates}")
        return NetworkSpec(
            keys=keys,
            normalize_obs=self.normalize_obs,
            one_hot=self.one_hot,
            encoder=encoder,
            hidden=self.hidden,
            activation=self.activation,
            norm=self.norm,
            residual=self.residual,
            memory=self.memory,
            memory_size=self.memory_size,
            cnn_norm=self.cnn_norm,
            scale_free=self.scale_free,
        )
