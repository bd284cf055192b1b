"""The network that acts, with all that it needs to do so: normaliser and action mapping."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.config.base import CompileMode
from fastrl.cuda.placement import Placed
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.architecture import Architecture
from fastrl.nets.distributions import Distribution
from fastrl.nets.encoders import Encoder
from fastrl.nets.heads import HEADS
from fastrl.nets.inputs import Tensors
from fastrl.nets.precision import full_precision
from fastrl.nets.raw_observations import to_batch
from fastrl.nets.trunk import Trunk
from fastrl.spec import Array, EnvSpec, Observations


class Policy(Placed):
    """Maps observations to actions. `spec` says what `act` expects and what it gives."""

    def __init__(
        self, spec: EnvSpec, architecture: Architecture, encoder: Encoder | None = None
    ) -> None:
        super().__init__()
        self.spec = spec
        self.architecture = architecture
        self.mapping = ActionMapping(spec.actions)
        network = architecture.actor(spec, encoder)
        self.inputs = network.make_inputs(spec)
        self.trunk = Trunk(network, self.inputs)
        self.head = HEADS[architecture.head](self.trunk.width, spec, architecture)
        if architecture.inner_rates:
            count = sum(each.numel() for each in self.parameters() if each.requires_grad)
            self.inner_rates = torch.nn.Parameter(torch.zeros(count))
        self.eval()
        # Whether passes without gradients may be recorded once and replayed. That is always right
        # for fastrl's own layers, but freezes whatever a user's encoder does in Python.
        self.may_record = encoder is None

    def allow_recording(self, mode: CompileMode) -> None:
        """A run that compiles its updates has accepted that its encoder is recorded."""
        self.may_record |= mode != "off"

    def forward(self, obs: Tensors) -> Distribution:
        return self.head(self.trunk(self.inputs(obs)), obs)

    def sample(self, obs: Tensors, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `step`, on tensors."""
        return self(obs).sample(noise)

    def act(
        self,
        obs: Any,
        *,
        mask: Any = None,
        deterministic: bool = True,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """Actions that the environment accepts, for a batch of raw observations or a single one.

        Legal actions come in `mask`, or in `obs["action_mask"]`. With `deterministic=False`
        actions are sampled, from `rng` if it is given. A Dict or Tuple of actions comes as one.
        """
        batch, single = to_batch(self.spec, obs, mask)
        rows = len(next(iter(batch.values())))
        noise = None if deterministic else self.draw_noise(np.random.default_rng(rng), rows)
        with full_precision(self.place.device.type):
            actions = self.mapping.to_env(self.step(batch, noise)[0])
        return self.spec.nested_actions(actions[0] if single else actions)

    @torch.no_grad()
    def step(self, obs: Observations, noise: Array | None) -> tuple[Array, Array]:
        """Actions as learners see them, [N, width], and their log-probabilities, [N]."""
        place = self.place
        tensors = {key: place.tensor(values) for key, values in obs.items()}
        action, log_prob = self.sample(tensors, None if noise is None else place.tensor(noise))
        return place.read(action), place.read(log_prob)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Array | None:
        """What `step` needs in order to sample; None if the policy has no randomness."""
        if self.head.noise is None:
            return None
        draw = rng.random if self.head.noise == "uniform" else rng.standard_normal
        noise = draw((*batch, self.spec.actions.width), dtype=np.float32)
        if self.head.noise == "mixed" and (choices := self.spec.choices):
            noise[..., : choices.width] = rng.random((*batch, choices.width), dtype=np.float32)
        return noise
