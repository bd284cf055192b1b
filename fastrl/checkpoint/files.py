"""A policy on disk, alone or with all else that its run needs to go on."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fastrl.checkpoint.migrations import STATE, newest_format, upgrade
from fastrl.checkpoint.state import State
from fastrl.checkpoint.tensor_files import DamagedError, read_tensors, write_tensors
from fastrl.config.base import MAX_CODES, MAX_LAYERS
from fastrl.config.memory import MAX_MEMORY_SIZE
from fastrl.config.q_values import MAX_ATOMS
from fastrl.errors import UsageError, not_named_again
from fastrl.nets.architecture import Architecture
from fastrl.nets.encoders import Encoder
from fastrl.nets.policy import Policy
from fastrl.runs.folder import HELD_BY_TRAINERS, CheckpointName, RunFolder
from fastrl.spec import EnvSpec
from fastrl.torch_state import drawing_from

_MAX_INPUTS = 10**8

logger = logging.getLogger(__name__)


def write_policy(
    path: Path, policy: Policy, *, encoder: str | None, state: State | None = None, **metadata: Any
) -> None:
    description = {
        "format": newest_format(),
        "spec": policy.spec.to_json(),
        "architecture": asdict(policy.architecture),
        "encoder": encoder,
        **metadata,
    }
    tensors = policy.state_dict()
    broken = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    if state:
        description["state"] = state.values
        tensors |= {STATE + name: tensor for name, tensor in state.tensors.items()}
        broken += [name for name, tensor in state.tensors.items() if tensor.isnan().any()]
    if broken:
        raise FloatingPointError(f"the update made {broken[0]} non-finite; lower the learning rate")
    write_tensors(path, tensors, description)


class Checkpoint:
    """The verified contents of a checkpoint, as the newest format has them."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            reason = ", which only a periodic evaluation writes" if path.stem == "best" else ""
            raise UsageError(f"there is no checkpoint at {path}{reason}")
        self.path = path
        tensors, self.metadata = read_tensors(path, newest_format())
        try:
            upgrade(tensors, self.metadata)
            self.encoder: str | None = self.metadata["encoder"]
            self.spec = EnvSpec.from_json(self.metadata["spec"])
            stored = self.metadata["architecture"]
            self.architecture = Architecture(**stored | {"hidden": tuple(stored["hidden"])})
            _require_within_limits(self.spec, self.architecture)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DamagedError(path, repr(error)) from error
        self.weights = {name: t for name, t in tensors.items() if not name.startswith(STATE)}
        rest = {name[len(STATE) :]: t for name, t in tensors.items() if name not in self.weights}
        self.state = State(rest, self.metadata.get("state", {}))

    def policy(self, encoder: Encoder | None) -> Policy:
        if self.encoder is None and encoder is not None:
            raise UsageError("this policy was trained without an encoder; leave encoder out")
        if self.encoder is not None and encoder is None:
            raise not_named_again("encoder", self.encoder)
        try:
            with drawing_from(torch.Generator()):  # Loading must not disturb the caller's stream.
                policy = Policy(self.spec, self.architecture, encoder)
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise DamagedError(self.path, repr(error)) from error
        self.load_into(policy)
        return policy

    def load_into(self, policy: Policy) -> None:
        try:
            policy.load_state_dict(self.weights)
        except RuntimeError as error:
            message = f"the weights in {self.path} do not fit the network: {error}"
            raise UsageError(message) from error


def _require_within_limits(spec: EnvSpec, architecture: Architecture) -> None:
    """A few bytes of description must not be able to ask for all memory."""
    inputs = sum(spec.size_of(key) + sum(f.sizes) * spec.history for key, f in spec.fields.items())
    if inputs > _MAX_INPUTS or len(architecture.hidden) > MAX_LAYERS:
        raise ValueError(f"the limits are {_MAX_INPUTS:,} inputs and {MAX_LAYERS} layers")
    if architecture.memory_size > MAX_MEMORY_SIZE or (architecture.one_hot or 0) > MAX_CODES:
        raise ValueError(f"memory_size goes up to {MAX_MEMORY_SIZE:,}, and one_hot to {MAX_CODES}")
    if (architecture.atoms or 0) > MAX_ATOMS:
        raise ValueError(f"atoms go up to {MAX_ATOMS:,}")


def open_checkpoint(
    folder: RunFolder, which: CheckpointName, *, with_state: bool = False
) -> Checkpoint:
    """If the last is damaged, this names it and gives the one before."""
    if which == "last" and (save := HELD_BY_TRAINERS.get(folder.path.resolve())):
        save()
    paths = [folder.checkpoint(which)]
    if which == "last" and (resumable := folder.resumable()):
        paths = resumable if with_state or not paths[0].exists() else paths + resumable
    for path in paths[:-1]:
        try:
            return Checkpoint(path)
        except DamagedError as error:
            logger.warning("%s. Using the one before it.", error)
    return Checkpoint(paths[-1])


def open_file_or_run(path: str | os.PathLike[str], *, with_state: bool = False) -> Checkpoint:
    """A checkpoint's file, or the last checkpoint of a run folder."""
    path = Path(path).expanduser()
    if path.is_file():
        return Checkpoint(path)
    return open_checkpoint(RunFolder.existing(path), "last", with_state=with_state)
