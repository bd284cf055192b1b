"""Rules for matmuls and convolutions.

In bfloat16 the kernels round their operands as they read them, and all else stays in float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from fastrl.engine.native.rules.registry import rule
from fastrl.engine.native.values import Builder, Number, UnsupportedError, Value

_CHANNELS_LAST = 0, 2, 3, 1
_FILTERS_LAST = 2, 3, 1, 0


@cache
def torch_has_faster_bf16() -> bool:
    """Whether the CPU has bf16 instructions that torch's kernels use and fastrl's do not."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("amx_bf16", "bf16"))


def _is_bf16(x: Value) -> bool:
    is_bf16 = x.dtype is torch.bfloat16
    if x.dtype is not torch.float32 and (not is_bf16 or torch_has_faster_bf16()):
        raise UnsupportedError
    return is_bf16


def matmul(left: Value, right: Value, start: Value | None = None) -> Value:
    """start + left @ right, in float32. [..., M, K], [..., K, N] -> [..., M, N]."""
    is_bf16 = _is_bf16(left)
    out = left.builder.empty(torch.float32, (*left.shape[:-1], right.shape[-1]))
    starts = [] if start is None else [start.working().expand(out.shape)]
    operands = left.working(), right.working(), *starts
    return left.builder.emit("matmul", out, *operands, settings=[is_bf16])


rule("mm", "bmm")(lambda builder, left, right: matmul(left, right))
rule("mv")(lambda builder, left, right: matmul(left, right.unsqueeze(1)))
rule("dot")(lambda builder, left, right: matmul(left.unsqueeze(0), right.unsqueeze(1)))


@rule("addmm", "baddbmm")
def _addmm(
    builder: Builder,
    start: Value,
    left: Value,
    right: Value,
    *,
    beta: Number = 1,
    alpha: Number = 1,
) -> Value:
    if alpha != 1 or beta != 1:
        raise UnsupportedError
    return matmul(left, right, start)


class _Convolution:
    """Along one or two dimensions, with no dilation or groups."""

    def __init__(
        self,
        images: Value,
        weight: Value,
        stride: Sequence[int],
        padding: Sequence[int],
        *rest: Any,
    ) -> None:
        dilation, is_transposed, _, groups = rest
        if images.ndim not in (3, 4) or set(dilation) != {1} or is_transposed or groups != 1:
            raise UnsupportedError
        self.builder, is_bf16 = images.builder, _is_bf16(images)
        if images.ndim == 3:
            stride, padding = (1, *stride), (0, *padding)
        self.images, self.weight = _with_height(images), _with_height(weight)
        batch, channels, height, width = self.images.shape
        self._padding = padding[0], padding[-1]
        self.padded_shape = batch, channels, height + 2 * padding[0], width + 2 * padding[-1]
        filters, _, *window = self.weight.shape
        sizes = batch, *self.padded_shape[2:], channels, filters, *window, stride[0], stride[-1]
        self.settings = is_bf16, *sizes

    def unpadded(self, padded: Value) -> Value:
        (down, across), (*_, height, width) = self._padding, self.images.shape
        return padded.sliced(2, down, height).sliced(3, across, width)

    def padded_images(self) -> Value:
        padded = self.builder.empty(torch.float32, self.padded_shape, _CHANNELS_LAST)
        self.unpadded(padded.assign(0) if any(self._padding) else padded).assign(self.images)
        return padded

    def emit(self, kernel: str, shape: Sequence[int], order: Sequence[int], *reads: Value) -> Value:
        out = self.builder.empty(torch.float32, shape, order)
        return self.builder.emit(kernel, out, *reads, settings=self.settings)


def _with_height(x: Value) -> Value:
    return x.unsqueeze(2) if x.ndim == 3 else x


def _with_zero_channel(x: Value) -> Value:
    count, channels, *sizes = x.shape
    wider = x.builder.empty(x.dtype, (count, channels + 1, *sizes), (0, *range(2, x.ndim), 1))
    wider.assign(0).sliced(1, 0, channels).assign(x)
    return wider


@rule("convolution")
def _convolution(builder: Builder, images: Value, weight: Value, bias: Any, *options: Any) -> Value:
    if _is_bf16(images) and images.shape[1] % 2:  # The kernel takes channels in pairs.
        images, weight = _with_zero_channel(images), _with_zero_channel(weight)
    task = _Convolution(images, weight, *options)
    bias = builder.empty(torch.float32, weight.shape[:1]).assign(0 if bias is None else bias)
    reads = task.padded_images(), task.weight.clone(torch.float32, _FILTERS_LAST), bias
    shape = _with_height(builder.value(builder.result)).shape
    return task.emit("convolution", shape, _CHANNELS_LAST, *reads)


@rule("convolution_backward")
def _convolution_backward(
    builder: Builder, gradient: Value, images: Value, weight: Value, bias_shape: Any, *options: Any
) -> tuple[Value, Value, Value]:
    """What torch did not ask for is dropped later, as any unused result is."""
    task = _Convolution(images, weight, *options[:-1])
    gradient = _with_height(gradient).clone(torch.float32, _CHANNELS_LAST)
    weight = task.weight.clone(torch.float32, _CHANNELS_LAST)
    of_images = task.emit("input_gradient", task.padded_shape, _CHANNELS_LAST, gradient, weight)
    shape, order = (builder.threads, *weight.shape), (0, *(1 + dim for dim in _FILTERS_LAST))
    parts = task.emit("filter_gradient", shape, order, task.padded_images(), gradient)
    return task.unpadded(of_images), parts.sum(0), gradient.sum(0, 2, 3)
