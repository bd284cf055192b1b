"""The body of every network: an encoder, then a list of blocks, with any memory among them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastrl.config.base import Activation, Norm
from fastrl.config.memory import MemoryKind
from fastrl.nets.blocks import BlockNorm, dense, hidden_blocks, init_orthogonal, plain_batch_norm
from fastrl.nets.encoders import Encoder, StandardEncoder, UserEncoder
from fastrl.nets.inputs import Inputs, Tensors
from fastrl.nets.memory import Memory
from fastrl.nets.precision import hidden_precision
from fastrl.nets.recall import recall_of, without_skipped
from fastrl.spec import SOLE_KEY, EnvSpec
from fastrl.torch_state import lending_generator


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """Describes an actor or a critic, up to its last layer."""

    keys: tuple[str, ...]  # The fields of the observation that it reads.
    normalize_obs: bool
    encoder: Encoder | None
    hidden: tuple[int, ...]
    activation: Activation
    norm: Norm = "none"
    residual: bool = False
    one_hot: int | None = None
    memory: MemoryKind = "none"
    memory_size: int = 0
    cnn_norm: bool = False  # A LayerNorm follows each layer of an image's CNN.
    # Layers have no bias, and each batch's own statistics normalise them and their first input.
    scale_free: bool = False
    encoder_role: str = "encoder"  # The setting that gave the encoder, for errors.

    def blocks(self, widths: list[int]) -> list[nn.Module]:
        norm: BlockNorm = "scale_free" if self.scale_free else self.norm
        return hidden_blocks(widths, self.activation, norm, residual=self.residual)

    def make_inputs(self, env: EnvSpec) -> Inputs:
        fields = {key: env.fields[key] for key in self.keys}
        is_dict = env.is_dict or self.keys != (SOLE_KEY,)  # As beside a central critic's state.
        own = replace(env, fields=fields, is_dict=is_dict)
        return Inputs(own, normalize=self.normalize_obs, codes=self.one_hot)


class Trunk(nn.Module):
    """Prepared observations, and `extra` more columns such as an action -> [B, width].

    With memory, the cell follows the first of several hidden layers, and otherwise the encoder.
    The extra columns join after it, so that its state follows from the observations alone.
    """

    def __init__(
        self, network: NetworkSpec, inputs: Inputs, *, extra: int = 0, memory_index: int = 0
    ) -> None:
        super().__init__()
        encoder, hidden, role = network.encoder, network.hidden, network.encoder_role
        self.encoder = (
            StandardEncoder(inputs, has_norm=network.cnn_norm)
            if encoder is None
            else UserEncoder(inputs, encoder, role)
        )
        with nullcontext() if encoder is None else lending_generator():
            width = self.encoder(inputs.example()).shape[1]
        self.layers = nn.ModuleList()
        self.memory: Memory | None = None
        self.early_layers = int(network.memory != "none" and len(hidden) > 1)
        if network.memory != "none":
            widths = [width, *hidden[: self.early_layers]]
            self.layers.extend(network.blocks(widths))
            self.memory = Memory(network.memory, widths[-1], network.memory_size, memory_index)
            width = network.memory_size
        widths = [width + extra, *hidden[self.early_layers :]]
        self.input_norm = plain_batch_norm(widths[0]) if network.scale_free else None
        self.layers.extend(network.blocks(widths))
        self.width: int = widths[-1]
        # The early layer's output goes round the cell, if that is as wide.
        self.skips_memory = network.residual and self.early_layers and hidden[0] == width

    @property
    def is_mlp(self) -> bool:
        return isinstance(self.encoder, StandardEncoder) and not self.encoder.image_keys

    def forward(self, prepared: Tensors, extra: Tensor | None = None) -> Tensor:
        features = self.encode(prepared)
        if extra is not None:
            features = torch.cat([features, extra], dim=1)
        if self.input_norm is not None:
            features = self.input_norm(features.float())
        return _through(list(self.layers)[self.early_layers :], features)

    def encode(self, prepared: Tensors) -> Tensor:
        """All that comes before the extra columns, and so all that moves the state."""
        with hidden_precision():
            features = self.encoder(prepared)
        if self.memory is None:
            return features
        features = _through(list(self.layers)[: self.early_layers], features)
        recall = recall_of(prepared)
        remembered = self.memory(features, recall)
        return remembered + recall.unskipped(features) if self.skips_memory else remembered

    def init_orthogonal(self) -> None:
        """The user's encoder keeps the weights that it came with, as does the memory."""
        if isinstance(self.encoder, StandardEncoder):
            init_orthogonal(self.encoder, gain=math.sqrt(2))
        init_orthogonal(self.layers, gain=math.sqrt(2))

    @torch.no_grad()
    def follow_batch_statistics(self, prepared: Tensors) -> None:
        """For a learner whose steps run in evaluation mode, where they would never move."""
        with training_mode(self.layers):
            self(prepared)


class Network(nn.Module):
    """For a purpose of the user's: raw observations -> [B, outputs]. It only borrows `inputs`."""

    inputs: Inputs

    def __init__(self, trunk: Trunk, inputs: Inputs, outputs: int) -> None:
        super().__init__()
        self.trunk, self.output = trunk, dense(trunk.width, outputs)
        trunk.init_orthogonal()
        init_orthogonal(self.output, gain=1)
        vars(self)["inputs"] = inputs  # Plain assignment would make it a submodule.

    def forward(self, obs: Tensors) -> Tensor:
        return self.output(self.trunk(self.inputs(dict(without_skipped(obs)))))


def _through(blocks: list[nn.Module], features: Tensor) -> Tensor:
    for block in blocks:
        # Observations and actions keep all their digits; their layer is narrow anyway.
        reads_inputs = block is blocks[0] and features.dtype == torch.float32
        with nullcontext() if reads_inputs else hidden_precision():
            features = block(features)
    return features.float()


@contextmanager
def training_mode(module: nn.Module) -> Iterator[None]:
    """Networks rest in evaluation mode: dropout and batch statistics belong to gradient steps."""
    module.train()
    try:
        yield
    finally:
        module.eval()
