"""What a learner is given, and what the loops expect of it."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from torch import Tensor, nn

from fastrl.algorithms.common.samples import RowSampler
from fastrl.config.base import Norm, RunConfig
from fastrl.cuda.placement import HOST, Placement
from fastrl.engine import ForwardPass, Update
from fastrl.errors import UsageError
from fastrl.nets.architecture import Architecture
from fastrl.nets.critic import Critics
from fastrl.nets.encoders import Encoder
from fastrl.nets.inputs import Inputs
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import Network, NetworkSpec, Trunk
from fastrl.optim import Meter, Optimizer
from fastrl.saved import Saved
from fastrl.spec import EnvSpec, Observations

_JOINING_WIDTH = 256  # Of the layer where an action meets an encoder's features, if there is none.

logger = logging.getLogger(__name__)


class GradientStep(NamedTuple):
    """An on-policy learner's step before it is compiled, and the parts that it works on."""

    run: Callable[[], None]
    optimizers: Sequence[Optimizer]
    meter: Meter
    sampler: RowSampler | None = None  # None if the step takes the whole rollout.


# Compiles a step so that its gradient is exchanged with other processes before it is applied.
GradientHook: TypeAlias = Callable[["Setup", GradientStep], Update]


class OwnCritic(NamedTuple):
    """How a run's critics differ from its actor. None is the default for each."""

    keys: tuple[str, ...] | None = None
    hidden: tuple[int, ...] | None = None
    encoder: Encoder | None = None

    @classmethod
    def of(cls, config: RunConfig, encoder: Encoder | None) -> Self:
        keys, hidden = map(config.network_setting, ("critic_keys", "critic_hidden"))
        return cls(keys, hidden, encoder)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a learner gets from its run: the env's spec, networks, a device and a compiler.

    Attributes:
        spec: The env's observation and action spaces.
        rng: The NumPy generator for noise and shuffling.
        place: The device placement. `adopt(*modules)` moves networks to the run's device.
            `feed(array)` returns an object whose `send()` copies the array into its `tensor`.
        compile: Compiles a step function that takes no arguments into a single call.
    """

    spec: EnvSpec
    encoder: Encoder | None
    rng: np.random.Generator
    compile: Callable[[Callable[[], None]], Update]
    place: Placement = HOST  # Adopts the networks, and holds all else that an update touches.
    keeps_linear_q: bool = False  # The checkpoint to be resumed has no layer that joins actions.
    gradient_hook: GradientHook | None = None
    critic: OwnCritic = field(default_factory=OwnCritic)
    # Where each critic's memory lies in a stored state. The policy's comes first.
    _memory_indices: Iterator[int] = field(default_factory=lambda: itertools.count(1), repr=False)

    def make_policy(self, config: RunConfig, head: str, **options: Any) -> Policy:
        """Makes the network that acts.

        Args:
            config: The run's config.
            head: The output head, such as "categorical", "gaussian", "squashed_gaussian",
                "deterministic" or "q".
            **options: Architecture options, such as `dueling=True` for "q".

        Returns:
            A policy. Calling it on raw observations gives a distribution, or action values for "q".

        Raises:
            UsageError: If a setting of the network does not fit the env.
        """
        if sequencing := config.sequencing:
            options |= {"memory": sequencing.kind, "memory_size": sequencing.size}
        architecture = Architecture(
            head=head,
            hidden=config.hidden,
            activation=config.activation,
            normalize_obs=config.normalize_obs,
            norm=config.network_setting("norm"),
            residual=config.network_setting("residual"),
            one_hot=config.network_setting("one_hot"),
            cnn_norm=config.has_cnn_norm,
            **options,
        )
        if architecture.one_hot and not self.spec.integer_keys():
            raise UsageError("one_hot is for arrays of integers, and the observation has none")
        keys = self.spec.keys_named(config.network_setting("actor_keys"), "actor_keys")
        spec = self.spec.with_only([*keys, architecture.candidates])
        policy = Policy(spec, architecture, self.encoder)
        policy.may_record &= self.critic.encoder is None  # The critics' passes go by this too.
        policy.allow_recording(config.compile)
        return policy

    def describe_critic(self, policy: Policy) -> NetworkSpec:
        """The one place that says what critics read, with which encoder, and how wide they are."""
        own, actor = self.critic, policy.architecture.actor(policy.spec, self.encoder)
        keys = self.spec.keys_named(own.keys, "critic_keys")
        keys = tuple(key for key in keys if key != policy.architecture.candidates)
        network = replace(
            actor, keys=keys, hidden=actor.hidden if own.hidden is None else own.hidden
        )
        if own.encoder is not None:
            return replace(network, encoder=own.encoder, encoder_role="critic_encoder")
        # The actor's encoder would fail on other keys, or worse, pass over them.
        return network if keys == actor.keys else replace(network, encoder=None)

    def make_critics(
        self, policy: Policy, count: int, *, with_action: bool, outputs: int = 1
    ) -> Critics:
        """Makes an ensemble of value networks, which are called together.

        Args:
            policy: The learner's policy.
            count: The number of networks.
            with_action: True for Q(s, a), and false for V(s).
            outputs: The number of outputs of each network.

        Returns:
            A module. `critics(critics.inputs(obs), action)` is a list with each network's values.
        """
        network, actor = self.describe_critic(policy), policy.architecture.actor(policy.spec, None)
        owns_inputs = (network.keys, network.normalize_obs) != (actor.keys, actor.normalize_obs)
        inputs = network.make_inputs(self.spec) if owns_inputs else policy.inputs
        if with_action and not network.hidden:
            network = replace(network, hidden=self._joining_layers(network, inputs))
        extra = self.spec.actions.width if with_action else 0
        indices = itertools.islice(self._memory_indices, count)
        trunks = [Trunk(network, inputs, extra=extra, memory_index=index) for index in indices]
        return Critics(trunks, inputs, owns_inputs=owns_inputs, outputs=outputs)

    def make_network(self, policy: Policy, outputs: int) -> nn.Module:
        """A new network with the policy's observation keys, normaliser, encoder and layer widths.

        It has no recurrence and no batch norm, so its output depends only on the observation.

        Args:
            policy: The learner's policy.
            outputs: The number of outputs.

        Returns:
            A module from raw observations to [B, outputs].
        """
        like = policy.architecture.actor(policy.spec, self.encoder)
        norm: Norm = "none" if like.norm == "batch" else like.norm
        network = replace(like, memory="none", norm=norm, scale_free=False)
        return Network(Trunk(network, policy.inputs), policy.inputs, outputs)

    def compile_gradient_step(self, step: GradientStep) -> Update:
        return self.gradient_hook(self, step) if self.gradient_hook else self.compile(step.run)

    def _joining_layers(self, network: NetworkSpec, inputs: Inputs) -> tuple[int, ...]:
        """The action joins after the encoder, so only hidden layers can relate it to the state."""
        has_features = network.encoder is not None or inputs.image_keys or network.memory != "none"
        if has_features and not self.keeps_linear_q:
            return (_JOINING_WIDTH,)
        logger.warning(
            "With no hidden layer, Q is linear in the action, so the same action looks best in "
            "every state. Start a run with a layer, such as --hidden 256."
        )
        return ()


class Learner(Protocol):
    saved: Saved  # All that lasts from one update to the next, but for `Setup.rng`.
    policy: Policy
    gradient_steps: int

    def pop_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""


class OnPolicyLearner(Learner, Protocol):
    """Made from its config, a `Setup`, and the `RolloutBuffer` that the loop refills."""

    def update(self, last_obs: Observations, progress: float) -> None:
        """Learns from the rollout, whose last step led to `last_obs`, at this part of the run."""


class OffPolicyLearner(Learner, Protocol):
    """Made from its config, a `Setup`, and the `Transitions` that the loop refills."""

    def begin_burst(self, env_steps: int) -> None:
        """Updates the schedules, before a burst: the gradient steps that are due at once."""

    def update(self) -> None:
        """One gradient step: one call of a compiled update, outside which the batch is not read."""


def over_rollouts(
    function: Callable[..., Tensor], policy: Policy, name: str, critic: Critics | None = None
) -> ForwardPass:
    """`function(obs, *more)` without gradients, for batches of any length. It has one result.

    It runs `critic` if that is given, and otherwise the policy.
    """
    inputs, trunk = (critic.inputs, critic.trunks[0]) if critic else (policy.inputs, policy.trunk)
    if policy.place.is_host:  # Few enough for the activations to stay in cache.
        most_rows = 128 if inputs.image_keys else 512
    else:  # Few enough for a CNN's to fit the GPU's memory.
        most_rows = 65_536 if trunk.is_mlp else 256
    return ForwardPass(lambda *inputs: [function(*inputs)], policy, name, most_rows=most_rows)


def learning_rates(*optimizers: Optimizer) -> dict[str, float]:
    """Of the main optimizer, and the critic's if it has one."""
    rates = (optimizer.knobs.get("lr") for optimizer in optimizers)
    return dict(zip(("lr", "critic_lr"), rates, strict=False))


def require_same_shape(**tensors: Tensor) -> None:
    """A column that meets a flat tensor would broadcast to a matrix without a word."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"these must have one shape: {shapes}")
