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
    """The result of `Policy.distribution`. For a single observation, the batch axis N is absent.

    Attributes:
        probabilities: [N, values], with several discrete actions concatenated as in an action mask.
            None if no action is discrete.
        mean: [N, *shape], in the env's units, before any clipping to its bounds. None if no action
            is continuous. The continuous parts of a Dict or Tuple are flattened into one row.
        std: The standard deviations, laid out like `mean`. They are 0 for DDPG and TD3.
    """

    probabilities: Array | None = None
    mean: Array | None = None
    std: Array | None = None


class Policy(Placed):
    """Maps observations to actions. `train` and `load_policy` give one.

    Attributes:
        spec: The observation keys, shapes and history length that `act` expects, and the action
            space.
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
        """A recurrent policy's state at the start of an episode.

        Args:
            n: The number of envs, or None for a single observation.

        Returns:
            Zeros, [n, size] or [size].

        Raises:
            UsageError: If the policy is not recurrent.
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
        """Chooses actions, in the format that the env accepts.

        Args:
            obs: A batch of raw observations, or a single one.
            mask: The mask of legal actions, unless it is in `obs["action_mask"]`.
            deterministic: If false, actions are sampled.
            rng: The NumPy generator for sampling.
            state: If recurrent, the state that the last call returned, or `initial_state()`.
            reset: If recurrent, true for each observation that begins an episode. Its state is
                reset to zeros.

        Returns:
            The actions, nested if the space is a Dict or Tuple. A recurrent policy returns
            `(actions, next_state)`.

        Raises:
            UsageError: If an observation key, the mask or the state is missing, has the wrong
                shape, or is not finite.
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
        """The action distribution that `act` samples from. Noisy layers run without noise.

        Args:
            obs: A batch of raw observations, or a single one.
            mask: The mask of legal actions, as for `act`.
            state: If recurrent, the state before this observation. Only `act` returns the next
                state.
            reset: If recurrent, true for each observation that begins an episode.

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
