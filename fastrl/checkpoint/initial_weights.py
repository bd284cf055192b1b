"""Starts a new learner from what another run has learned."""

import logging
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastrl.algorithms.common.learner import Learner
from fastrl.checkpoint.files import Checkpoint, open_file_or_run
from fastrl.checkpoint.state import Slot, has, parts_of, restore_slot, slots_of
from fastrl.checkpoint.tensor_files import ForeignError
from fastrl.checkpoint.values import load_optimizer
from fastrl.config.base import RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.run_spec import read_config_file
from fastrl.errors import UsageError
from fastrl.nets.critic import Critics
from fastrl.nets.heads import HEADS, Head, QHead
from fastrl.nets.inputs import Inputs
from fastrl.optim import Optimizer, Target
from fastrl.runs.folder import RunFolder

_ADDED = re.compile(r"loop\.learner\.extension\.added\.[^.]+")  # One network of a subclass.

logger = logging.getLogger(__name__)


def take_weights(learner: Learner, config: RunConfig, reward_scaler: object = None) -> None:
    """The policy must fit. Critics and normalisers come along where the source has the same."""
    assert config.init_from is not None
    try:
        stored = open_file_or_run(config.init_from, with_state=True)
    except ForeignError as error:
        raise UsageError(
            f"{error}. init_from takes the folder of a fastrl run, or a .safetensors file in its "
            "checkpoints/. To start from another library's policy, record its episodes as a "
            "dataset, and give that to bc or as prefill"
        ) from error
    _require_same_policy(stored, learner)
    slots = list(slots_of(learner, with_episodes=False, prefix="loop.learner."))
    own = {tensor.data_ptr() for tensor in learner.policy.state_dict().values()}
    others = [slot for slot in slots if _is_weight(slot) and slot.value.data_ptr() not in own]
    # An added network that the source lacks starts anew. One that it has must fit, like a critic.
    known = {None, *map(_added_network, stored.state.tensors)}
    others = [slot for slot in others if _added_network(slot.name) in known]
    schedule = {n: x.clone() for n, x in learner.policy.named_buffers() if n == "head.epsilon"}
    stored.load_into(learner.policy)
    learner.policy.load_state_dict(schedule, strict=False)  # This run explores by its own.
    if lacking := [slot for slot in others if not _fits(slot, stored)]:
        name = lacking[0].name.removeprefix("loop.learner.")
        logger.warning("%s has no %s to match, so only its policy is taken.", stored.path, name)
    elif stored.metadata.get("critic_keys", []) != critics_own_keys(learner):
        logger.warning(
            "The critic in %s read other keys, so only its policy is taken.", stored.path
        )
    elif stored.metadata.get("atoms", atoms_of(config)) != atoms_of(config):
        logger.warning(
            "The critic in %s had other atoms, so only its policy is taken.", stored.path
        )
    else:
        for slot in *others, *_reward_statistics(reward_scaler, stored):
            restore_slot(slot, stored.state)
    for target in {slot.owner for slot in slots if isinstance(slot.owner, Target)}:
        target.follow(torch.ones((), device=target.weights.device))
    if config.init_optimizer:
        try:
            kinds = [each.kind for each in config.optimizers]
            if (theirs := stored.metadata.get("optimizer_kinds", [])) != kinds:
                raise ValueError(f"it has {theirs}, not {kinds}")
            for slot in slots:
                if isinstance(slot.owner, Optimizer):
                    restore_slot(slot, stored.state)
                elif isinstance(slot.value, torch.optim.Optimizer):
                    _take_moments(slot, stored)
        except ValueError as error:
            raise UsageError(
                f"init_optimizer needs the same optimizers, but in {stored.path} {error}"
            ) from error


def atoms_of(config: RunConfig) -> list[float] | None:
    """How many the critic has, their two ends, and whether rewards are scaled to fit them."""
    if isinstance(config, OffPolicyConfig) and (support := config.return_support):
        return [*support, config.normalize_reward]
    return None


def critics_own_inputs(learner: Learner) -> list[Inputs]:
    """Of the critics that read other keys than the policy."""
    return [each.own_inputs for each in parts_of(learner, Critics) if each.own_inputs]


def critics_own_keys(learner: Learner) -> list[list[str]]:
    return [list(each.spec.fields) for each in critics_own_inputs(learner)]


def network_settings_of(init_from: Any) -> dict[str, Any]:
    """Those that a preset must leave as they are, or the weights would not fit or mean the same."""
    try:
        path = Path(init_from).expanduser()
        stored = open_file_or_run(path, with_state=True)
        found = asdict(stored.architecture) | {"actor_keys": tuple(stored.spec.fields)}
        has_critic = any("critic" in name for name in stored.state.tensors)
        has_critic |= issubclass(HEADS.get(stored.architecture.head, Head), QHead)
        settings: Mapping[str, Any] = {}
        if has_critic and (config := RunFolder(path).config).is_file():
            settings = read_config_file(config).settings
            found = {"normalize_reward": False, **settings, **found}
    except (UsageError, TypeError, ValueError, OSError, RuntimeError):  # Taking them will say why.
        return {}
    if not found["memory_size"]:  # Taking the weights will say if this run has memory.
        del found["memory_size"]
    names = (
        "hidden",
        "activation",
        "dueling",
        *("norm", "residual", "one_hot", "memory_size", "actor_keys"),
        "normalize_obs",
        "normalize_reward",
        "normalize_value",
    )
    has_atoms = isinstance(settings.get("atoms"), int)
    support = {name: settings.get(name) for name in ("atoms", "min_return", "max_return")}
    return {name: found[name] for name in names if name in found} | (support if has_atoms else {})


def _reward_statistics(scaler: object, stored: Checkpoint) -> list[Slot]:
    """They give the critic's values their units. The sums of open episodes start anew."""
    slots = slots_of(scaler, prefix="loop.reward_scaler.") if scaler else ()
    statistics = [slot for slot in slots if slot.attribute != "_sums"]
    return statistics if all(has(stored.state, slot) for slot in statistics) else []


def _take_moments(slot: Slot, stored: Checkpoint) -> None:
    """A torch optimizer's state includes its settings, which are for the new run to decide."""
    groups = deepcopy(slot.value.state_dict()["param_groups"])
    restore_slot(slot, stored.state)
    load_optimizer(slot.value, slot.value.state_dict() | {"param_groups": groups})


def _require_same_policy(stored: Checkpoint, learner: Learner) -> None:
    policy = learner.policy
    if (keys := list(stored.spec.fields)) != (own := list(policy.spec.fields)):
        raise UsageError(
            f"the policy in {stored.path} reads the fields {keys}, and this run's would read "
            f"{own}; actor_keys chooses among an env's"
        )
    theirs = asdict(stored.architecture) | vars(stored.spec)
    for name, value in (asdict(policy.architecture) | vars(policy.spec)).items():
        if value != theirs[name]:
            raise UsageError(
                f"the policy in {stored.path} has the {name} {theirs[name]!r}, "
                f"and this run's would have {value!r}"
            )


def _added_network(name: str) -> str | None:
    """Which of a subclass's networks or parameters the tensor of this name belongs to, if any."""
    return found[0] if (found := _ADDED.match(name)) else None


def _is_weight(slot: Slot) -> bool:
    in_module = isinstance(slot.owner, nn.Module) and isinstance(slot.value, torch.Tensor)
    return in_module or isinstance(slot.value, nn.Parameter)


def _fits(slot: Slot, stored: Checkpoint) -> bool:
    theirs = stored.state.tensors.get(slot.name)
    return theirs is not None and theirs.shape == slot.value.shape
