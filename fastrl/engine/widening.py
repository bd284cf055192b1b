"""Turns autocast's bfloat16 dense layers into float32 ones whose products round their operands.

The native product rounds while it copies them anyway, so all the casts around it can go.
"""

from typing import Any

import torch
from torch import fx

from fastrl.engine.rewrites import base_of, written_in_place

aten = torch.ops.aten

_CAST = aten._to_copy.default
_PRODUCTS = aten.mm.default, aten.addmm.default
_CONTIGUOUS = *_PRODUCTS, aten.sum.dim_IntList
_BETWEEN_PRODUCTS = (
    *(aten.t.default, aten.sum.dim_IntList),
    *(aten.tanh.default, aten.relu.default, aten.elu.default),
    *(aten.tanh_backward.default, aten.threshold_backward.default, aten.elu_backward.default),
)


def has_faster_bf16() -> bool:
    """Whether the CPU has bf16 instructions that torch's kernels use and fastrl's do not."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("amx_bf16", "bf16"))


def widen_dense_layers(module: fx.GraphModule) -> None:
    """Marks each product that is to round with `meta["bf16"]`."""
    graph = module.graph
    # A tensor that is changed in place has no stand-in. Weights change only after their gradients.
    written = written_in_place(graph) - set(graph.find_nodes(op="placeholder"))
    wide: dict[fx.Node, fx.Node] = {}  # The float32 value that a bfloat16 one is rounded from.
    widened = set()

    for node in list(graph.nodes):
        source = next(iter(node.all_input_nodes), node)
        is_plain_cast = node.target is _CAST and "memory_format" not in node.kwargs
        if _holds(node, torch.bfloat16) and _can_widen(node, wide):
            source = _widen(node, wide)
            widened.add(node)
        elif not is_plain_cast:
            continue
        if not written.isdisjoint([base_of(node), base_of(source)]):
            continue
        if _holds(node, torch.bfloat16) and _holds(source, torch.float32):
            wide[node] = source
        elif _holds(node, torch.float32) and source in widened and source in wide:
            node.replace_all_uses_with(wide[source])
    for node in reversed(graph.find_nodes(op="call_function", target=_CAST)):
        if not node.users:
            graph.erase_node(node)
    module.recompile()


def _holds(node: fx.Node, dtype: torch.dtype) -> bool:
    return "layout" in node.meta and node.meta["layout"][:2] == (dtype, "cpu")


def _can_widen(node: fx.Node, wide: dict[fx.Node, fx.Node]) -> bool:
    inputs = node.all_input_nodes
    if node.kwargs:
        return False
    if node.target in _PRODUCTS:
        return True
    if node.target is aten.view.default:
        return inputs[0] in wide and wide[inputs[0]].target in _CONTIGUOUS
    return node.target in _BETWEEN_PRODUCTS and all(each in wide for each in inputs)


def _widen(node: fx.Node, wide: dict[fx.Node, fx.Node]) -> fx.Node:
    """Gives the same operation in float32, and makes `node` a cast of that."""

    def in_float32(like: fx.Node, target: Any, args: Any, **kwargs: Any) -> fx.Node:
        made = node.graph.call_function(target, args, kwargs)
        made.meta["layout"] = like.meta["layout"]._replace(dtype=torch.float32)
        return made

    def operand(each: fx.Node) -> fx.Node:
        return wide.get(each) or in_float32(each, _CAST, (each,), dtype=torch.float32)

    with node.graph.inserting_before(node):
        twin = in_float32(node, node.target, fx.map_arg(node.args, operand))
    twin.meta["bf16"] = node.target in _PRODUCTS
    node.target, node.args, node.kwargs = _CAST, (twin,), {"dtype": torch.bfloat16}
    return twin
