"""The network that acts, with all that it needs to do so: normaliser and action mapping."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.config.base import CompileMode
from fastrl.cuda.placement import Placed
from fastrl.errors import UsageError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.architecture import Architecture
from fastrl.nets.distributions import Distribution, moments_of, probabilities_of
from fastrl.nets.encoders import Encoder
from fastrl.nets.heads import HEADS
from fastrl.nets.inputs import Tensors
from fastrl.nets.noisy import make_noisy, perturbed
from fastrl.nets.precision import full_precision
from fastrl.nets.raw_observations import to_batch, to_state
from fastrl.nets.recall import HOW_TO_ACT, Recall, Recalled, without_skipped
from fastrl.nets.trunk import Trunk
from fastrl.spec import Array, EnvSpec, Observations

_NO_MEMORY = "this policy has no memory, and so no state; call `actions = policy.act(obs)`"


@dataclass(frozen=True, kw_only=True)
class ActionDistribution:
    """What `Policy.distribution` gives. A single observation's has no axis N.

    Attributes:
        probabilities: [N, values], with several choices side by side as in a mask. None if no
            action is discrete.
        mean: [N, *shape], in the env's units, before any clipping to its bounds. None if no action
            is continuous. The continuous parts of a Dict or Tuple are one flat row.
        std: The standard deviations, likewise. They are 0 for DDPG and TD3.
    """

    probabilities: Array | None = None
    mean: Array | None = None
    std: Array | None = None


class Policy(Placed):
    """Maps observations to actions. `train` and `load_policy` give one.

    Attributes:
        spec: The keys, shapes and history that `act` expects, and the actions that it gives.
    """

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
        # Finding a submodule or a property shows in the time of a small step.
        self._noise_kind, self._noise_width = self.head.noise, spec.actions.width
        if architecture.noisy:  # The memory cell's own weights get none.
            self._noise_kind = "normal"
            self._noise_width = make_noisy([self.trunk.encoder, self.trunk.layers, self.head])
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

    @property
    def has_memory(self) -> bool:
        return self.trunk.memory is not None

    def initial_state(self, n: int | None = None) -> Array:
        """What a policy with memory begins episodes from.

        Args:
            n: The number of envs, or None for a single observation.

        Returns:
            Zeros, [n, size] or [size].

        Raises:
            UsageError: If the policy has no memory.
        """
        if self.trunk.memory is None:
            raise UsageError(_NO_MEMORY)
        if n is not None and (isinstance(n, bool) or not isinstance(n, Integral) or n < 1):
            raise UsageError(f"initial_state takes the number of envs, 1 or more, not {n!r}")
        size = self.trunk.memory.state_size
        return np.zeros(size if n is None else (n, size), np.float32)

    def forward(self, obs: Tensors) -> Distribution:
        return self.head(self.trunk(self.inputs(obs)), without_skipped(obs))

    def sample(self, obs: Tensors, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `step`, on tensors."""
        if not self.architecture.noisy:
            return self(obs).sample(noise)
        with perturbed(noise):
            return self(obs).sample(None)

    def act(
        self,
        obs: Any,
        *,
        mask: Any = None,
        deterministic: bool = True,
        rng: np.random.Generator | None = None,
        state: Any = None,
        reset: Any = None,
    ) -> Any:
        """Actions that the environment accepts.

        Args:
            obs: A batch of raw observations, or a single one.
            mask: The legal actions, unless they are in `obs["action_mask"]`.
            deterministic: If false, actions are sampled.
            rng: The generator to sample from.
            state: With memory, what the last call gave, or `initial_state`.
            reset: With memory, true for each observation that begins an episode, whose state is set
                aside.

        Returns:
            The actions, nested if the space is a Dict or Tuple. With memory, those and the next
            state.

        Raises:
            UsageError: If a key, the mask or the state is missing, has another shape, or is not
                finite.
        """
        with full_precision(self.place.device.type):
            batch, single, recall = self._checked(obs, mask, state, reset)
            rows = len(next(iter(batch.values())))
            noise = None if deterministic else self.draw_noise(np.random.default_rng(rng), rows)
            actions = self.mapping.to_env(self.step(batch, noise, recall)[0])
        nested = self.spec.nested_actions(actions[0] if single else actions)
        if recall is None:
            return nested
        return nested, self.place.read(recall.state_after()).reshape(np.shape(state))

    @torch.no_grad()
    def distribution(
        self, obs: Any, *, mask: Any = None, state: Any = None, reset: Any = None
    ) -> ActionDistribution:
        """What `act` draws from when it samples. Noisy layers go without their noise.

        Args:
            obs: As for `act`, like the others.
            mask: The legal actions.
            state: With memory, the state before this observation. `act` gives the next.
            reset: With memory, true for each observation that begins an episode.

        Returns:
            Probabilities for discrete actions, and means and standard deviations for continuous.

        Raises:
            UsageError: As `act`.
        """
        place = self.place
        with full_precision(place.device.type):
            batch, single, recall = self._checked(obs, mask, state, reset)
            tensors = {key: place.tensor(values) for key, values in batch.items()}
            distribution = self(tensors if recall is None else Recalled(tensors, recall))
            probabilities, moments = probabilities_of(distribution), moments_of(distribution)
        found = {} if probabilities is None else {"probabilities": place.read(probabilities)}
        if moments:
            found["mean"], found["std"] = self.mapping.moments(*(x.cpu().numpy() for x in moments))
        return ActionDistribution(**{name: x[0] if single else x for name, x in found.items()})

    def _checked(
        self, obs: Any, mask: Any, state: Any, reset: Any
    ) -> tuple[Observations, bool, Recall | None]:
        """The batch, whether it was a single observation, and any state."""
        if self.has_memory and state is None:
            raise UsageError(HOW_TO_ACT)
        if not self.has_memory and (state is not None or reset is not None):
            raise UsageError(_NO_MEMORY)
        batch, single = to_batch(self.spec, obs, mask)
        if self.trunk.memory is None:
            return batch, single, None
        rows = len(next(iter(batch.values())))
        before = to_state(state, reset, rows, self.trunk.memory.state_size, owner="policy")
        return batch, single, Recall(self.place.tensor(before[:, None]))

    @torch.no_grad()
    def step(
        self, obs: Observations, noise: Array | None, recall: Recall | None = None
    ) -> tuple[Array, Array]:
        """Actions as learners see them, [N, width], and their log-probabilities, [N]."""
        place = self.place
        tensors = {key: place.tensor(values) for key, values in obs.items()}
        tensors = tensors if recall is None else Recalled(tensors, recall)
        action, log_prob = self.sample(tensors, None if noise is None else place.tensor(noise))
        return place.read(action), place.read(log_prob)

    @property
    def takes_noise(self) -> bool:
        """For its actions or its weights."""
        return self._noise_kind is not None

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Array | None:
        """What `step` needs in order to sample; None if the policy has no randomness."""
        if self._noise_kind is None:
            return None
        draw = rng.random if self._noise_kind == "uniform" else rng.standard_normal
        noise = draw((*batch, self._noise_width), np.float32)
        if self._noise_kind == "mixed" and (choices := self.spec.choices):
            noise[..., : choices.width] = rng.random((*batch, choices.width), dtype=np.float32)
        return noise
