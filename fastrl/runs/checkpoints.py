"""A policy on disk: its tensors in safetensors, and its description as JSON in the header."""

import json
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from fastrl.errors import UsageError, not_named_again
from fastrl.files import written_whole
from fastrl.nets.architecture import Architecture
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import Encoder
from fastrl.spec import EnvSpec

FORMAT = 1


def write_policy(path: Path, policy: Policy, *, env_steps: int, encoder: str | None) -> None:
    description = {
        "format": FORMAT,
        "spec": policy.spec.to_json(),
        "architecture": asdict(policy.architecture),
        "encoder": encoder,
        "env_steps": env_steps,
    }
    # Copies, because safetensors refuses tensors that share their storage.
    tensors = {name: tensor.contiguous().clone() for name, tensor in policy.state_dict().items()}
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise FloatingPointError(f"the update made {broken[0]} non-finite; lower the learning rate")
    with written_whole(path) as file:
        file.write(safetensors.torch.save(tensors, {"fastrl": json.dumps(description)}))


def read_policy(path: Path, encoder: Encoder | None) -> Policy:
    if not path.is_file():
        reason = ", which only a periodic evaluation writes" if path.stem == "best" else ""
        raise UsageError(f"there is no checkpoint at {path}{reason}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = json.loads(file.metadata()["fastrl"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if description["format"] != FORMAT:
            raise UsageError(
                f"{path} has format {description['format']!r}; this fastrl reads format {FORMAT}"
            )
        _require_encoder_as_trained(description["encoder"], encoder)
        spec = EnvSpec.from_json(description["spec"])
        stored = description["architecture"]
        architecture = Architecture(**stored | {"hidden": tuple(stored["hidden"])})
        with torch.random.fork_rng(devices=[]):  # Loading must not disturb the caller's stream.
            policy = Policy(spec, architecture, encoder)
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or no fastrl checkpoint: {error!r}") from error
    try:
        policy.load_state_dict(tensors)
    except RuntimeError as error:
        raise UsageError(f"the weights in {path} do not fit the network: {error}") from error
    return policy


def _require_encoder_as_trained(name: str | None, encoder: Encoder | None) -> None:
    if name is None and encoder is not None:
        raise UsageError("this policy was trained without an encoder; leave encoder out")
    if name is not None and encoder is None:
        raise not_named_again("encoder", name)
