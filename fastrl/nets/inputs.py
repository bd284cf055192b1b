"""From raw observations to the float tensors that encoders take."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.nets.normalizer import Normalizer, standardised
from fastrl.nets.recall import Recalled
from fastrl.spec import GOAL_KEYS, Array, EnvSpec, FieldSpec, Observations

Tensors: TypeAlias = dict[str, Tensor]

_PER_LEVEL = 1 / 255
_IMAGE_ROWS = 256


def as_tensors(obs: Observations) -> Tensors:
    return {key: torch.from_numpy(values) for key, values in obs.items()}


class Inputs(nn.Module):
    """Categories become one-hot, and images [C, H, W] in 0..1, with history as more channels.

    If asked, each number of a vector and each pixel is standardised. With `codes`, vectors of
    integers instead gain a one-hot axis of that length. The result lists the vectors, then these,
    then the categories, then the images.
    """

    category_column: Tensor
    category_value: Tensor
    code_values: Tensor

    def __init__(self, spec: EnvSpec, *, normalize: bool, codes: int | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.code_keys = spec.integer_keys() if codes else []
        if codes:  # Only then, since checkpoints hold a target network's buffers by position.
            self.register_buffer("code_values", torch.arange(float(codes)), persistent=False)
        self.vector_keys = [key for key in spec.keys_of("vector") if key not in self.code_keys]
        self.category_keys = spec.keys_of("category")
        self.image_keys = spec.keys_of("image")
        self.columns: dict[str, slice] = {}  # Where each field lies in the normaliser.
        end = 0
        for key in self.vector_keys + self.image_keys:
            self.columns[key] = slice(end, end := end + spec.size_of(key))
        self.normalizer = Normalizer(end) if normalize and end else None
        if self.normalizer is not None:
            for key in self.image_keys:  # Until there are statistics.
                self.normalizer.scale[self.columns[key]] = _PER_LEVEL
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
        images = {key: self._image(key, obs[key]) for key in self.image_keys}
        codes = {key: self._codes(obs[key]) for key in self.code_keys}
        prepared = self._vectors(obs) | codes | self._categories(obs) | images
        return Recalled(prepared, obs.recall) if isinstance(obs, Recalled) else prepared

    def observe(self, obs: Observations, valid: Array | None = None) -> None:
        """Updates the running statistics, if any, with a batch."""
        if (normalizer := self.normalizer) is None:
            return
        batches = [obs]
        if self._pools_goals:
            achieved, desired = GOAL_KEYS
            batches.append(obs | {achieved: obs[desired], desired: obs[achieved]})
        for batch in batches:
            parts = [batch[key].reshape(len(batch[key]), -1) for key in self.columns]
            if len(parts) == 1:
                normalizer.update(parts[0], valid)
                continue
            hstack: Any = torch.hstack if isinstance(parts[0], Tensor) else np.hstack
            # Joining widens pixels to the vectors' dtype, so they go a few rows at a time.
            step = _IMAGE_ROWS if self.image_keys else max(len(parts[0]), 1)
            for rows in (slice(at, at + step) for at in range(0, max(len(parts[0]), 1), step)):
                joined = hstack([part[rows] for part in parts])
                normalizer.update(joined, None if valid is None else valid[rows])

    def example(self) -> Tensors:
        """A prepared batch, from which layers learn their input sizes."""
        return self(as_tensors(self.spec.zeros(2)))

    def _vectors(self, obs: Tensors) -> Tensors:
        vectors = {key: obs[key].float() for key in self.vector_keys}
        if self.normalizer is None or not vectors:
            return vectors
        own = slice(self.columns[self.vector_keys[-1]].stop)
        mean, scale = self.normalizer.mean[own], self.normalizer.scale[own]
        joined = standardised(join(list(vectors.values())), mean, scale)
        parts = joined.split([self.spec.size_of(key) for key in vectors], dim=1)
        return {key: part.view_as(obs[key]) for key, part in zip(vectors, parts, strict=True)}

    def _codes(self, values: Tensor) -> Tensor:
        return (values.float().unsqueeze(-1) == self.code_values).float()

    def _image(self, key: str, pixels: Tensor) -> Tensor:
        field = self.spec.fields[key]
        levels = _as_channels(pixels, field).float()
        if self.normalizer is None:
            return levels * _PER_LEVEL
        mean, scale = (
            _as_channels(each[self.columns[key]].view(1, *pixels.shape[1:]), field)
            for each in (self.normalizer.mean, self.normalizer.scale)
        )
        return standardised(levels, mean, scale)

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


def _as_channels(pixels: Tensor, field: FieldSpec) -> Tensor:
    if field.channels_last:
        pixels = pixels.movedim(-1, -3)
    pixels = pixels.reshape(pixels.shape[0], -1, *pixels.shape[-2:])
    return pixels.contiguous(memory_format=torch.channels_last)
