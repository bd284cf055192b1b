"""Makes a captured graph faster without changing what it computes."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# As csrc/dense/network.h numbers them.
_NONE, _TANH, _RELU, _ELU = range(4)

_LONG_LOOP = 1024


@torch.library.custom_op("fastrl::product", mutates_args=())
def _product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    activated: Tensor | None,
    activation: int,
    bf16: bool,
) -> Tensor:
    """`Product` of csrc/dense/product.h, flattened so that a gradient can be written in place."""
    raise NotImplementedError("it exists only inside a compiled update")


@_product.register_fake
def _(left: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty(left.shape[0] * right.shape[1])


@torch.library.custom_op("fastrl::stored", mutates_args=())
def _stored(value: Tensor) -> Tensor:
    """The same value, which the compiler must not work out anew wherever it is used."""
    return value.clone()


_stored.register_fake(torch.empty_like)

product = torch.ops.fastrl.product.default
stored = torch.ops.fastrl.stored.default


def written_in_place(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory some operation changes."""
    return {base_of(node) for node in graph.nodes if _is_in_place(node)}


def base_of(node: fx.Node) -> fx.Node:
    """The node that made this one's memory."""
    while (
        getattr(node.target, "is_view", False)
        or node.target is operator.getitem
        or _is_in_place(node)
    ):
        node = node.all_input_nodes[0]
    return node


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def compute_scalars_once(module: fx.GraphModule) -> None:
    """Otherwise each step of an optimizer's loop repeats the roots that give its coefficients."""
    graph = module.graph
    for node in list(graph.nodes):
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or _size(node) < _LONG_LOOP:
            continue
        for operand in node.all_input_nodes:
            if _size(operand) == 1 and torch.Tag.pointwise in getattr(operand.target, "tags", ()):
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graph.call_function(stored, (operand,)))
    module.recompile()


def _size(node: fx.Node) -> int:
    return math.prod(node.meta["layout"].shape) if "layout" in node.meta else 0


def use_native_products(module: fx.GraphModule) -> None:
    """Fuses into each product the activation, or the derivative of one, that follows it."""
    graph = module.graph
    written = written_in_place(graph)
    for node in graph.find_nodes(op="call_function", target=aten.elu_backward.default):
        _differentiate_elu_by_its_result(node, written)
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _sum_rows_as_a_product(node)
    for node in list(graph.nodes):
        if operands := _operands(node):
            _swap(node, *operands)
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        node.update_arg(0, [_flat_product_behind(piece) for piece in node.args[0]])
    module.recompile()


def _flat_product_behind(piece: fx.Node) -> fx.Node:
    """Without the views between them, a gradient goes straight to its place in the flat one."""
    if piece.target is not aten.view.default or len(piece.meta["layout"].shape) != 1:
        return piece
    source: Any = piece.args[0]
    transposed = False
    while source.target is aten.t.default:
        source, transposed = source.args[0], not transposed
    if transposed or source.target is not aten.view.default or source.args[0].target is not product:
        return piece
    return source.args[0]


def _differentiate_elu_by_its_result(backward: fx.Node, written: set[fx.Node]) -> None:
    """Autograd keeps ELU's argument, which a fused layer never stores."""
    gradient, *scales, is_result, argument = backward.args
    if not is_result and isinstance(argument, fx.Node):
        for user in list(argument.users):
            is_kept = user < backward and user not in written
            if _activation(user) == _ELU and is_kept and scales == [1, 1, 1]:
                backward.args = gradient, *scales, True, user


def _sum_rows_as_a_product(node: fx.Node) -> None:
    """A bias's gradient. Inductor's loop would cross the whole matrix once for each vector."""
    match node.args:
        case fx.Node() as matrix, [0], True if not node.kwargs:
            layout = matrix.meta["layout"]
        case _:
            return
    if len(layout.shape) == 2 and layout.dtype == torch.float32 and layout.device == "cpu":
        with node.graph.inserting_before(node):
            one = node.graph.call_function(aten.ones.default, ([1, 1],), {"dtype": layout.dtype})
            ones = node.graph.call_function(aten.expand.default, (one, [1, layout.shape[0]]))
        ones.meta["layout"] = layout._replace(shape=(1, layout.shape[0]))
        node.target, node.args = aten.mm.default, (ones, matrix)


def _operands(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """Left, right and bias, if the node is a product that the native kernel can do."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *bias, left, right = operands = [arg for arg in node.args if isinstance(arg, fx.Node)]
    layouts = [each.meta["layout"] for each in operands]
    if any(each.dtype != torch.float32 or each.device != "cpu" for each in layouts):
        return None
    if any(0 in each.shape for each in layouts):
        return None
    if bias and layouts[0].shape != layouts[-1].shape[1:]:
        return None
    return left, right, bias[0] if bias else None


def _swap(node: fx.Node, left: fx.Node, right: fx.Node, bias: fx.Node | None) -> None:
    """The new node takes the product's place in the order, as later steps overwrite weights."""
    last, activated, activation = node, None, _NONE
    if len(node.users) == 1:
        (user,) = node.users
        if activation := _activation(user):
            last = user
        elif bias is None and (derivative := _derivative(user, node)):
            last, (activation, activated) = user, derivative
    graph, layout = node.graph, node.meta["layout"]
    with graph.inserting_before(node):
        bf16 = node.meta.get("bf16", False)
        flat = graph.call_function(product, (left, right, bias, activated, activation, bf16))
        result = graph.call_function(aten.view.default, (flat, list(layout.shape)))
    result.meta["layout"] = layout
    last.replace_all_uses_with(result)
    for spent in dict.fromkeys([last, node]):
        graph.erase_node(spent)


def _activation(node: fx.Node) -> int:
    if node.kwargs or any(scale != 1 for scale in node.args[1:]):
        return _NONE
    known: dict[object, int] = {
        aten.tanh.default: _TANH,
        aten.relu.default: _RELU,
        aten.elu.default: _ELU,
    }
    return known.get(node.target, _NONE)


def _derivative(node: fx.Node, gradient: fx.Node) -> tuple[int, fx.Node] | None:
    """The activation and its result, if the node takes `gradient` back through one."""
    match node.target, node.args:
        case aten.tanh_backward.default, (_, fx.Node() as activated):
            activation = _TANH
        case aten.threshold_backward.default, (_, fx.Node() as activated, 0):
            activation = _RELU
        case aten.elu_backward.default, (_, 1, 1, 1, True, fx.Node() as activated):
            activation = _ELU
        case _:
            return None
    fits = activated < gradient and activated.meta["layout"] == gradient.meta["layout"]
    return (activation, activated) if fits else None
