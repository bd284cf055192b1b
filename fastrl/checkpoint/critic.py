"""A run's critic, rebuilt from its last checkpoint, with its values in the env's own units."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fastrl.algorithms.common.distributional import expectation
from fastrl.algorithms.common.learner import OwnCritic, Setup
from fastrl.checkpoint.files import Checkpoint
from fastrl.config.base import RunConfig
from fastrl.config.continuous import ContinuousConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import LambdaReturnConfig, OnPolicyConfig
from fastrl.errors import UsageError
from fastrl.nets.critic import Critics, has_critic_layers
from fastrl.nets.encoders import Encoder
from fastrl.nets.heads import QHead
from fastrl.nets.inputs import Tensors, as_tensors
from fastrl.nets.policy import Policy
from fastrl.nets.precision import full_precision
from fastrl.nets.raw_observations import to_actions, to_batch, to_state
from fastrl.nets.recall import Recall, Recalled
from fastrl.spec import MASK_KEY, Array, EnvSpec
from fastrl.torch_state import drawing_from

_LEARNER = "loop.learner."


class Critic:
    """A run's value function, estimating its policy's discounted return. From `load_critic`.

    Attributes:
        kind: "V" for state values, or "Q" for action values.
        spec: The observation keys, shapes and history length that it reads, which may include more
            than the policy reads.
    """

    kind: Literal["V", "Q"]
    spec: EnvSpec

    def __init__(
        self,
        stored: Checkpoint,
        config: RunConfig,
        encoder: Encoder | None,
        critic_encoder: Encoder | None,
    ) -> None:
        if not stored.state.tensors:
            raise UsageError(f"{stored.path} holds only a policy; the critic is in a resume-N file")
        self._policy = policy = stored.policy(encoder)
        self._critics: Critics | None = None
        self._atoms: Tensor | None = None
        self.kind, self.spec = "V" if isinstance(config, OnPolicyConfig) else "Q", policy.spec
        if not isinstance(policy.head, QHead):
            self._critics = _rebuilt(stored, config, policy, encoder, critic_encoder)
            self.spec = self._critics.inputs.spec
            if isinstance(config, OffPolicyConfig) and (support := config.return_support):
                self._atoms = torch.linspace(support.low, support.high, support.atoms)
        self._slope, self._offset = _units(stored, config)
        # A state has a part for the policy, and one for each critic with a trunk of its own.
        self._networks = config.sequencing.state_shape[0] if config.sequencing else 0

    def initial_state(self, n: int | None = None) -> Array:
        """A recurrent critic's state at the start of an episode. It is separate from the policy's.

        Args:
            n: The number of envs, or None for a single observation.

        Returns:
            Zeros, [n, size] or [size].

        Raises:
            UsageError: If the critic is not recurrent.
        """
        return np.tile(self._policy.initial_state(n), self._networks)

    @torch.no_grad()
    def value(
        self,
        obs: Any,
        action: Any = None,
        *,
        mask: Any = None,
        state: Any = None,
        reset: Any = None,
    ) -> Any:
        """V or Q for a batch of raw observations, or for a single one.

        Several critics are averaged. Values include the entropy bonus in SAC, TQC and XQC, and any
        intrinsic reward. Reward clipping is not undone.

        Args:
            obs: As for `Policy.act`, with the keys of `spec`.
            action: For Q, actions in the env's format. Omit discrete actions to get Q for all of
                them.
            mask: The mask of legal actions. Only DQN, CQL and PQN need it.
            state: If recurrent, the state that the last call returned, or `initial_state()`.
            reset: If recurrent, true for each observation that begins an episode.

        Returns:
            float32 [N], or [N, actions] for all discrete actions, with -inf for the illegal ones. A
            recurrent critic returns `(values, next_state)`.

        Raises:
            UsageError: If an argument is missing, does not apply, or has the wrong shape.
        """
        self._require_arguments(action, state, reset)
        batch, is_single = to_batch(self.spec, obs, mask, needs_mask=self._critics is None)
        rows, tensors, recall = len(next(iter(batch.values()))), as_tensors(batch), None
        if self._networks:
            before = to_state(state, reset, rows, len(self.initial_state()), owner="critic")
            recall = Recall(torch.from_numpy(before).view(rows, self._networks, -1))
            tensors = Recalled(tensors, recall)
        chosen = None
        if action is not None:
            taken = to_actions(self._policy.spec, action, rows, is_single=is_single)
            chosen = torch.from_numpy(self._policy.mapping.from_env(taken))
        with full_precision("cpu"):
            values = (self._values(tensors, chosen) * self._slope + self._offset).numpy()
        values = values[0] if is_single else values
        if recall is None:
            return values
        return values, recall.state_after().numpy().reshape(np.shape(state))

    def _require_arguments(self, action: object, state: object, reset: object) -> None:
        if self.kind == "V" and action is not None:
            raise UsageError("this critic gives V, which depends on no action; leave that out")
        if self.kind == "Q" and self._critics and action is None:
            raise UsageError("this critic gives Q, so it needs an action, such as policy.act(obs)")
        if self._networks and state is None:
            raise UsageError(
                "this critic has memory: begin with `state = critic.initial_state(n)`, then call "
                "`values, state = critic.value(obs, state=state, reset=starts)`"
            )
        if not self._networks and (state is not None or reset is not None):
            raise UsageError("this critic has no memory, and so no state")

    def _values(self, obs: Tensors, action: Tensor | None) -> Tensor:
        if self._critics is None:
            values = self._policy(obs).values
            values = values.where(obs[MASK_KEY], -torch.inf) if MASK_KEY in obs else values
            return values if action is None else values.gather(1, action).squeeze(1)
        outputs = torch.stack(self._critics(self._critics.inputs(obs), action))
        if self._atoms is not None:
            outputs = torch.stack([expectation(self._atoms, each.softmax(1)) for each in outputs])
        return outputs.reshape(*outputs.shape[:2], -1).mean((0, 2))  # Quantiles too.


def _rebuilt(
    stored: Checkpoint,
    config: RunConfig,
    policy: Policy,
    encoder: Encoder | None,
    critic_encoder: Encoder | None,
) -> Critics:
    tensors = stored.state.tensors
    prefix = _LEARNER + ("network.critic." if isinstance(config, OnPolicyConfig) else "critics.")
    weights = {
        name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)
    }
    if not weights or not isinstance(config, OnPolicyConfig | ContinuousConfig):
        raise UsageError(f"{stored.path} holds no critic of a kind that fastrl knows")
    whole = stored.metadata.get("env_spec")
    if whole is None and stored.metadata.get("critic_keys"):
        raise UsageError(
            f"{stored.path} does not describe the keys that only its critic reads; "
            "resume the run for some more steps, and it will"
        )
    setup = Setup(
        spec=policy.spec if whole is None else EnvSpec.from_json(whole),
        encoder=encoder,
        rng=np.random.default_rng(0),
        compile=lambda step: step,
        keeps_linear_q=not has_critic_layers(tensors),
        critic=OwnCritic.of(config, critic_encoder),
    )
    with drawing_from(torch.Generator()):  # Loading must not disturb the caller's stream.
        if isinstance(config, ContinuousConfig):
            outputs = len(weights["outputs.0.weight"])
            critics = setup.make_critics(policy, config.critics, with_action=True, outputs=outputs)
        elif config.shared_trunk:
            critics = Critics([policy.trunk], policy.inputs)
            weights = critics.state_dict() | weights  # Format 1 has the trunk only as the policy's.
        else:
            critics = setup.make_critics(policy, 1, with_action=False)
    try:
        critics.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"the critic in {stored.path} does not fit the network: {error}"
        ) from error
    return critics


def _units(stored: Checkpoint, config: RunConfig) -> tuple[float, float]:
    """The slope and the offset that take the critic's numbers to the env's."""
    tensors, values = stored.state

    def of_estimator(name: str) -> float:
        return next(x for key, x in tensors.items() if key.endswith(f".estimator.{name}")).item()

    if isinstance(config, LambdaReturnConfig):
        scale = of_estimator("scale_reward.normalizer.scale") if config.normalize_reward else 1
        if not config.normalize_value:
            return 1 / scale, 0.0
        return 1 / (of_estimator("returns.scale") * scale), of_estimator("returns.mean") / scale
    scale = getattr(config, "reward_scale", 1.0)
    if "loop.reward_scaler.scale" in tensors:
        scale *= tensors["loop.reward_scaler.scale"].item()
    return 1 / (scale * values.get("loop.reward_scaler.knobs.values", {}).get("scale", 1)), 0.0
