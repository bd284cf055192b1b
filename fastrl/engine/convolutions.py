"""Swaps in native code for the slowest parts of a CNN's update."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


@torch.library.custom_op("fastrl::filter_gradient", mutates_args=())
def _filter_gradient(images: Tensor, gradient: Tensor, window: int, stride: int) -> Tensor:
    """`FilterGradient` of csrc/dense/product.h, with a part for each thread."""
    raise NotImplementedError("it exists only inside a compiled update")


@_filter_gradient.register_fake
def _(images: Tensor, gradient: Tensor, window: int, stride: int) -> Tensor:
    shape = filter_gradient_shape(images.shape[1], gradient.shape[1], window)
    return images.new_empty(shape, dtype=torch.float32)


filter_gradient = torch.ops.fastrl.filter_gradient.default


def filter_gradient_shape(channels: int, filters: int, window: int) -> list[int]:
    return [torch.get_num_threads(), window * window * channels + 1, filters]


def use_native_filter_gradients(module: fx.GraphModule, dtypes: Collection[torch.dtype]) -> None:
    """Torch still works out each convolution's result, and the gradient of its input."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        gradient, images, weight, _, *geometry, (to_images, to_weight, _) = node.args
        dtype, device, shape = weight.meta["layout"]
        match shape, geometry:
            case (_, _, window, width), [[stride, across], [0, 0], [1, 1], False, _, 1]:
                is_plain = window == width and stride == across and all(images.meta["layout"].shape)
            case _:
                continue
        if is_plain and to_weight and dtype in dtypes and device == "cpu":
            with graph.inserting_before(node):
                parts = graph.call_function(filter_gradient, (images, gradient, window, stride))
                results = _weight_and_bias(parts, shape, dtype)
            for user in list(node.users):
                if user.target is operator.getitem and user.args[1] > 0:
                    user.replace_all_uses_with(results[user.args[1] - 1], propagate_meta=True)
                    graph.erase_node(user)
            node.update_arg(len(node.args) - 1, [to_images, False, False])
    module.recompile()


def _weight_and_bias(parts: fx.Node, shape: tuple[int, ...], dtype: torch.dtype) -> list[fx.Node]:
    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return parts.graph.call_function(target, args, kwargs)

    filters, channels, window, _ = shape
    rows = call(aten._to_copy.default, call(aten.sum.dim_IntList, parts, [0]), dtype=dtype)
    weight = call(aten.slice.Tensor, rows, 0, 0, -1)
    weight = call(aten.view.default, weight, [window, window, channels, filters])
    weight = call(aten.permute.default, weight, [3, 2, 0, 1])
    weight = call(aten.clone.default, weight, memory_format=torch.contiguous_format)
    return [weight, call(aten.select.int, rows, 0, -1)]


def interleave_frames_as_words(module: fx.GraphModule) -> None:
    """Inductor would put four stacked frames channels last a byte at a time."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        dtype, _, shape = node.meta.get("layout", (None, None, ()))
        is_channels_last = node.kwargs.get("memory_format") == torch.channels_last
        if not is_channels_last or dtype != torch.uint8 or shape[1] != 4:
            continue
        with graph.inserting_before(node):
            frames = fx.Proxy(node.args[0], fx.proxy.GraphAppendingTracer(graph))
            byte: list[Any] = [frames.select(1, frame).int() for frame in range(4)]
            words = byte[0] | byte[1] << 8 | byte[2] << 16 | byte[3] << 24  # Little-endian.
            pixels = words.contiguous().unsqueeze(3).view(torch.uint8).permute(0, 3, 1, 2)
        pixels.node.meta["layout"] = node.meta["layout"]
        node.replace_all_uses_with(pixels.node)
    module.recompile()
