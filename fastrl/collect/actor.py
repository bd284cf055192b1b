"""The fastest way to run a policy on a batch of observations."""

from collections.abc import Callable
from typing import TypeAlias

from fastrl.nets.native import native_keys, native_mlp
from fastrl.nets.policy import Policy
from fastrl.spec import MASK_KEY, Array, Observations

# (observations, noise) -> (actions, log-probabilities), as `Policy.step`.
Actor: TypeAlias = Callable[[Observations, Array | None], tuple[Array, Array]]


def make_actor(policy: Policy) -> Actor:
    """One native call for an MLP, and torch for other networks. Either follows the weights."""
    if policy.architecture.candidates or not policy.trunk.is_mlp or not policy.place.is_host:
        return policy.step
    step = policy.head.native_step(native_mlp(policy.inputs, policy.trunk, policy.head.output))
    keys = native_keys(policy.inputs)
    return lambda obs, noise: step([obs[key] for key in keys], obs.get(MASK_KEY), noise)
