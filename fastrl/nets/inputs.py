"""From raw observations to the float tensors that encoders take."""

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.nets.normalizer import Normalizer
from fastrl.spec import GOAL_KEYS, Array, EnvSpec, FieldSpec, Observations

Tensors: TypeAlias = dict[str, Tensor]


def as_tensors(obs: Observations) -> Tensors:
    return {key: torch.from_numpy(values) for key, values in obs.items()}


class Inputs(nn.Module):
    """Vectors are standardised if asked, categories become one-hot, images [C, H, W] in 0..1.

    The result lists the vectors, then the categories, then the images. An image's history
    becomes more channels.
    """

    category_column: Tensor
    category_value: Tensor

    def __init__(self, spec: EnvSpec, *, normalize: bool) -> None:
        super().__init__()
        self.spec = spec
        self.vector_keys = spec.keys_of("vector")
        self.category_keys = spec.keys_of("category")
        self.image_keys = spec.keys_of("image")
        columns = sum(spec.size_of(key) for key in self.vector_keys)
        self.normalizer = Normalizer(columns) if normalize and columns else None
        # Hindsight puts achieved goals in the place of desired ones, which may never vary.
        self._pools_goals = spec.has_goals

        categories = [spec.fields[key] for key in self.category_keys]
        self.sizes = [size for field in categories for size in field.sizes * spec.history]
        self.starts = [start for field in categories for start in field.starts * spec.history]
        sizes = torch.tensor(self.sizes, dtype=torch.int64)
        column = torch.repeat_interleave(sizes)
        offset = torch.tensor(self.starts, dtype=torch.int64) - (sizes.cumsum(0) - sizes)
        self.register_buffer("category_column", column, persistent=False)
        self.register_buffer(
            "category_value", torch.arange(len(column)) + offset[column], persistent=False
        )

    def forward(self, obs: Tensors) -> Tensors:
        images = {key: _image(obs[key], self.spec.fields[key]) for key in self.image_keys}
        return self._vectors(obs) | self._categories(obs) | images

    def observe(self, obs: Observations, valid: Array | None = None) -> None:
        """Updates the running statistics, if any, with a batch."""
        if self.normalizer is None:
            return
        batches = [obs]
        if self._pools_goals:
            achieved, desired = GOAL_KEYS
            batches.append(obs | {achieved: obs[desired], desired: obs[achieved]})
        for batch in batches:
            parts = [batch[key].reshape(len(batch[key]), -1) for key in self.vector_keys]
            self.normalizer.update(parts[0] if len(parts) == 1 else np.hstack(parts), valid)

    def example(self) -> Tensors:
        """A prepared batch, from which layers learn their input sizes."""
        return self(as_tensors(self.spec.zeros(2)))

    def _vectors(self, obs: Tensors) -> Tensors:
        vectors = {key: obs[key].float() for key in self.vector_keys}
        if self.normalizer is None:
            return vectors
        joined = self.normalizer(join(list(vectors.values())))
        parts = joined.split([self.spec.size_of(key) for key in vectors], dim=1)
        return {key: part.view_as(obs[key]) for key, part in zip(vectors, parts, strict=True)}

    def _categories(self, obs: Tensors) -> Tensors:
        if not self.category_keys:
            return {}
        columns = join([obs[key].long() for key in self.category_keys])
        one_hot = (columns.index_select(1, self.category_column) == self.category_value).float()
        fields = [self.spec.fields[key] for key in self.category_keys]
        parts = one_hot.split([sum(field.sizes) * self.spec.history for field in fields], dim=1)
        return dict(zip(self.category_keys, parts, strict=True))


def join(parts: list[Tensor]) -> Tensor:
    """[B, ...] each -> [B, columns]."""
    rows = [part.reshape(part.shape[0], -1) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)


def _image(pixels: Tensor, field: FieldSpec) -> Tensor:
    if field.channels_last:
        pixels = pixels.movedim(-1, -3)
    pixels = pixels.reshape(pixels.shape[0], -1, *pixels.shape[-2:])
    return pixels.contiguous(memory_format=torch.channels_last).float() * (1 / 255)
