"""Rules for arithmetic, comparisons, activations and their derivatives, and fills."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from fastrl.engine.native.rules.registry import RULES, promoted, rule
from fastrl.engine.native.values import Builder, Number, Operand, UnsupportedError, Value

_ROOT_OF_HALF = math.sqrt(0.5)
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def formula(*names: str, to_float: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """A rule that is given its tensors in their common working dtype, and no builder."""

    def register(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def on_promoted(builder: Builder, *args: Any, **kwargs: Any) -> Any:
            tensors = (each for each in args if isinstance(each, Value))
            values = iter(promoted(builder, *tensors, to_float=to_float))
            return function(*(next(values) if isinstance(x, Value) else x for x in args), **kwargs)

        rule(*names)(on_promoted)
        return function

    return register


def _kernel(kernel: str, builder: Builder, *operands: Operand, to_float: bool = False) -> Value:
    return builder.map(kernel, *promoted(builder, *operands, to_float=to_float))


def _comparison(kernel: str, swap: bool, builder: Builder, a: Operand, b: Operand) -> Value:
    left, right = promoted(builder, *((b, a) if swap else (a, b)))
    return left.compare(kernel, right)


for _name in "neg", "abs", "maximum", "minimum", "relu", "tanh_backward":
    rule(_name)(partial(_kernel, _name))
for _name in "sqrt", "exp", "expm1", "log", "log1p", "erf", "sigmoid", "tanh":
    rule(_name)(partial(_kernel, _name, to_float=True))
rule("mul.Tensor", "mul.Scalar")(partial(_kernel, "mul"))
rule("div.Tensor", "div.Scalar")(partial(_kernel, "div", to_float=True))
rule("clamp_min", "clamp_min.Tensor")(partial(_kernel, "maximum"))
rule("clamp_max", "clamp_max.Tensor")(partial(_kernel, "minimum"))
for _name, _mirror in {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}.items():
    rule(f"{_mirror}.Tensor", f"{_mirror}.Scalar")(partial(_comparison, _name, True))
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_comparison, _name, False))


@rule("clone", "_to_copy")
def _same(builder: Builder, x: Value, **layout: Any) -> Value:
    return x


@rule("copy")
def _copy(builder: Builder, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return source.expand(target.shape)


for _name in "zero", "zeros", "zeros_like", "new_zeros", "_efficientzerotensor":
    rule(_name)(lambda *args, **layout: 0)
rule("ones", "ones_like", "new_ones")(lambda *args, **layout: 1)
for _name in "full", "full_like", "new_full", "fill.Scalar", "fill.Tensor", "scalar_tensor":
    rule(_name)(lambda *args, **layout: args[-1])


@rule("add.Tensor", "add.Scalar")
def _add(builder: Builder, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    left, right = promoted(builder, a, b)
    return left + right * alpha


@rule("sub.Tensor", "sub.Scalar")
def _sub(builder: Builder, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    left, right = promoted(builder, a, b)
    return left - right * alpha


@rule("rsub.Tensor", "rsub.Scalar")
def _rsub(builder: Builder, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    return _sub(builder, b, a, alpha)


@rule(
    "_foreach_add_.Scalar", "_foreach_add_.Tensor", "_foreach_mul_.Scalar", "_foreach_mul_.Tensor"
)
def _each_in_place(builder: Builder, tensors: list[Value], other: Operand, **alpha: Number) -> None:
    one = RULES[builder.source.removeprefix("_foreach_").removesuffix("_") + ".Tensor"]
    for tensor in tensors:
        tensor.assign(one(builder, tensor, other, **alpha))


@rule("pow.Tensor_Scalar")
def _pow(builder: Builder, base: Value, exponent: Number) -> Operand:
    x, _ = promoted(builder, base, exponent)
    powers: dict[float, Callable[[], Operand]] = {
        0: lambda: 1,
        0.5: lambda: x.map("sqrt"),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
    }
    if abs(exponent) not in powers:
        raise UnsupportedError
    power = powers[abs(exponent)]()
    return power if exponent >= 0 else builder.map("div", 1, power)


@rule("clamp", "clamp.Tensor")
def _clamp(builder: Builder, x: Value, low: Any = None, high: Any = None) -> Value:
    bounds = {k: bound for k, bound in (("maximum", low), ("minimum", high)) if bound is not None}
    x, *limits = promoted(builder, x, *bounds.values())
    for kernel, limit in zip(bounds, limits, strict=True):
        x = x.map(kernel, limit)
    return x


@rule("where.self")
def _where(builder: Builder, condition: Value, a: Operand, b: Operand) -> Value:
    chosen, otherwise = promoted(builder, a, b)
    return condition.to(chosen.dtype).map("where", chosen, otherwise)


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(builder: Builder, x: Value, mask: Value, filling: Operand) -> Value:
    return _where(builder, mask, builder.empty(x.dtype, ()).assign(filling), x)


def _logical(kernel: str, bitwise: bool, builder: Builder, a: Value, b: Operand = True) -> Value:
    if not isinstance(b, Value):
        b = builder.number(b, torch.bool if isinstance(b, bool) else torch.int64)
    if bitwise and {a.dtype, b.dtype} != {torch.bool}:
        raise UnsupportedError
    return a.to(torch.bool).working().map(kernel, b.to(torch.bool).working())


for _name, _kernel_name in {"and": "mul", "or": "maximum", "xor": "ne", "not": "ne"}.items():
    rule(f"logical_{_name}")(partial(_logical, _kernel_name, False))
    rule(f"bitwise_{_name}" + ".Tensor" * (_name != "not"))(partial(_logical, _kernel_name, True))

formula("isnan", to_float=False)(lambda x: x.compare("ne", x))
formula("sign", "sgn", to_float=False)(lambda x: x.builder.map("lt", 0, x) - x.map("lt", 0))
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.map("sqrt"))
formula("addcmul", to_float=False)(lambda x, a, b, value=1: x + a * value * b)
formula("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
formula("sigmoid_backward")(lambda gradient, y: gradient * (1 - y) * y)
formula("silu")(lambda x: x * x.map("sigmoid"))


@formula("lerp.Scalar", "lerp.Tensor")
def _lerp(start: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, as torch does, so that a weight of 1 gives exactly `end`."""
    if not isinstance(weight, Value):
        weight = start.builder.number(weight, start.dtype)
    is_near = weight.map("abs").map("lt", 0.5)
    part = is_near.map("where", weight, weight - 1)
    return is_near.map("where", start, end) + part * (end - start)


@formula("threshold_backward")
def _threshold_backward(gradient: Value, x: Value, threshold: Number) -> Value:
    if threshold:
        return x.map("le", threshold).map("where", 0, gradient)
    # After a flatten, a convolution's gradient has its channels first and its result has them last.
    return (gradient.clone(order=x.order) if x.ndim > 2 else gradient).map("relu_backward", x)


@formula("leaky_relu")
def _leaky_relu(x: Value, slope: Number = 0.01) -> Value:
    return _leaky_relu_backward(x, x, slope)


@formula("leaky_relu_backward")
def _leaky_relu_backward(
    gradient: Value, x: Value, slope: Number, is_result: bool = False
) -> Value:
    return x.builder.map("lt", 0, x).map("where", gradient, gradient * slope)


@formula("hardtanh")
def _hardtanh(x: Value, low: Number = -1, high: Number = 1) -> Value:
    return x.map("maximum", low).map("minimum", high)


@formula("hardtanh_backward")
def _hardtanh_backward(gradient: Value, x: Value, low: Number, high: Number) -> Value:
    return (x.map("le", low) + x.builder.map("le", high, x)).map("where", 0, gradient)


@formula("elu")
def _elu(x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    if alpha == scale == input_scale == 1:
        return x.map("elu")
    return x.map("le", 0).map("where", (x * input_scale).map("expm1") * alpha, x) * scale


@formula("elu_backward")
def _elu_backward(
    gradient: Value, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Value
) -> Value:
    # From the result, which the forward pass shares, so that a fused layer need store nothing else.
    y = x if is_result else _elu(x, alpha, scale, input_scale)
    if alpha == scale == input_scale == 1:
        return gradient.map("elu_backward", y)
    return gradient * x.map("le", 0).map("where", (y + alpha * scale) * input_scale, scale)


def _gelu_gate(x: Value, approximate: str) -> Value:
    """From -1 to 1."""
    if approximate == "tanh":
        return (x * (x * x * (_GELU_CUBIC * _GELU_SLOPE) + _GELU_SLOPE)).map("tanh")
    return (x * _ROOT_OF_HALF).map("erf")


@formula("gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return x * (_gelu_gate(x, approximate) * 0.5 + 0.5)


@formula("gelu_backward")
def _gelu_backward(gradient: Value, x: Value, *, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        inner = x * x * (1.5 * _GELU_CUBIC * _GELU_SLOPE) + 0.5 * _GELU_SLOPE
        slope = inner.map("tanh_backward", gate)
    else:
        slope = (x * x * -0.5).map("exp") * (0.5 * _GELU_SLOPE)
    return gradient * (gate * 0.5 + 0.5 + x * slope)


@formula("silu_backward")
def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = x.map("sigmoid")
    return gradient * gate * (1 + x * (1 - gate))


@formula("softplus")
def _softplus(x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    is_linear = x.builder.map("lt", threshold, x * beta)
    return is_linear.map("where", x, (x * beta).map("exp").map("log1p") / beta)


@formula("softplus_backward")
def _softplus_backward(gradient: Value, x: Value, beta: Number, threshold: Number) -> Value:
    is_linear = x.builder.map("lt", threshold, x * beta)
    return is_linear.map("where", gradient, gradient * (x * beta).map("sigmoid"))
