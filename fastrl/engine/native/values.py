"""Lets a rule be written as arithmetic: each operation on a `Value` adds an instruction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from fastrl.engine.native.instructions import Instruction
from fastrl.engine.views import Buffer, View, merged_dims

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Number"

# The dtype in which the kernels work on each that torch may ask for.
_WORKING = {
    **dict.fromkeys((torch.float32, torch.bfloat16, torch.bool), torch.float32),
    **dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), torch.int64),
    torch.float64: torch.float64,
}
_READABLE = {*_WORKING, torch.float16, torch.uint16, torch.uint32, torch.uint64}
_FOR_INTEGERS = {"neg", "abs", "add", "sub", "mul", "maximum", "minimum", "where"}
_FOR_INTEGERS |= {"lt", "le", "eq", "ne"}
_KERNELS_FOR = {torch.int64: _FOR_INTEGERS, torch.float64: _FOR_INTEGERS | {"div", "sqrt"}}
_LEAST_SHARED_REDUCTION = 32_768  # Elements for each thread.


class UnsupportedError(Exception):
    """No kernel does this, so the operation is left to torch."""


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _WORKING:
        raise UnsupportedError
    return _WORKING[dtype]


class Builder:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.instructions: list[Instruction] = []
        self.source = ""  # The operation that is being lowered,
        self.result: Any = None  # and the views in which torch gave its results.
        self.seed: Value | None = None  # Of this call's random numbers, once something needs it.
        self._numbers: dict[tuple[torch.dtype, str], Value] = {}

    def value(self, view: View) -> "Value":
        """Strides that never apply become 0, so that views of the same elements are equal."""
        if view.dtype not in _READABLE:
            raise UnsupportedError
        strides = tuple(s if n > 1 else 0 for s, n in zip(view.strides, view.shape, strict=True))
        return Value(self, view._replace(strides=strides))

    def constant(self, tensor: torch.Tensor) -> "Value":
        buffer = Buffer(tensor.nbytes, tensor=tensor.flatten(), is_constant=True)
        return self.value(View.temporary(tensor.dtype, tensor.shape)._replace(buffer=buffer))

    def number(self, number: Number, dtype: torch.dtype) -> "Value":
        if isinstance(number, complex) or (isinstance(number, int) and abs(number) >> 63):
            raise UnsupportedError
        key = dtype, repr(number)
        if key not in self._numbers:
            self._numbers[key] = self.constant(torch.from_numpy(np.array(number)).to(dtype))
        return self._numbers[key]

    def empty(
        self, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> "Value":
        return Value(self, View.temporary(dtype, shape, order))

    def zeros(self, dtype: torch.dtype, shape: Sequence[int]) -> "Value":
        return self.empty(dtype, shape).assign(0)

    def emit(
        self, kernel: str, out: "Value", *reads: "Value", settings: Sequence[int] = ()
    ) -> "Value":
        views = [each.view for each in reads]
        if any(0 in view.shape for view in (out.view, *views)):
            raise UnsupportedError
        self.instructions.append(Instruction(kernel, [out.view], views, self.source, (*settings,)))
        return out

    def map(self, kernel: str, *operands: Operand) -> "Value":
        """The values among the operands have one dtype, which is a working one."""
        (dtype,) = {each.dtype for each in operands if isinstance(each, Value)}
        if dtype is not torch.float32 and kernel not in _KERNELS_FOR.get(dtype, ()):
            raise UnsupportedError
        values = [x if isinstance(x, Value) else self.number(x, dtype) for x in operands]
        shape = np.broadcast_shapes(*(each.shape for each in values))
        if 0 in shape:
            raise UnsupportedError
        views = [each.expand(shape).view for each in values]
        # What every operand only repeats is worked out once.
        needed = tuple(n if any(v.strides[d] for v in views) else 1 for d, n in enumerate(shape))
        fullest = min(views, key=lambda view: view.strides.count(0))
        out = self.empty(dtype, needed, _order_of(fullest))
        inputs = (Value(self, view._replace(shape=needed)) for view in views)
        return self.emit(kernel, out, *inputs).expand(shape)


@dataclass(frozen=True, slots=True)
class Value:
    builder: Builder
    view: View

    @property
    def order(self) -> list[int]:
        return _order_of(self.view)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    # Other views of the same memory, which cost nothing.

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Value":
        buffer, dtype, offset, *_ = self.view
        return self.builder.value(View(buffer, dtype, offset + skip, tuple(shape), tuple(strides)))

    def expand(self, shape: Sequence[int]) -> "Value":
        if shape == self.shape:
            return self
        return self.strided(shape, (0,) * (len(shape) - self.ndim) + self.view.strides)

    def permute(self, *dims: int) -> "Value":
        """Dimensions of size 1 may be left out."""
        return self.strided([self.shape[d] for d in dims], [self.view.strides[d] for d in dims])

    def transposed(self) -> "Value":
        return self.permute(*range(self.ndim - 2), -1, -2)

    def moved_last(self, dim: int) -> "Value":
        return self.permute(*(d for d in range(self.ndim) if d != dim % self.ndim), dim)

    def unsqueeze(self, dim: int, count: int = 1) -> "Value":
        shape, strides, at = list(self.shape), list(self.view.strides), dim % (self.ndim + 1)
        shape[at:at], strides[at:at] = [1] * count, [0] * count
        return self.strided(shape, strides)

    def sliced(self, dim: int, start: int, length: int, step: int = 1) -> "Value":
        shape, strides = list(self.shape), list(self.view.strides)
        skip = start * strides[dim]
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, skip)

    # Copies.

    def assign(self, source: Operand) -> "Value":
        """Broadcasts and converts, as `copy_` does."""
        if not isinstance(source, Value):
            source = self.builder.number(source, self.dtype)
        if self.dtype not in _WORKING and self.dtype is not source.dtype:
            raise UnsupportedError
        if self.dtype is torch.bool and source.dtype is not torch.bool:
            source = source.working().compare("ne", 0)  # So a copy into bools is of 0s and 1s.
        return (
            self.builder.emit("copy", self, source.expand(self.shape)) if self.view.size else self
        )

    def clone(
        self, dtype: torch.dtype | None = None, order: Sequence[int] | None = None
    ) -> "Value":
        order = self.order if order is None else order
        return self.builder.empty(dtype or self.dtype, self.shape, order).assign(self)

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype is self.dtype else self.clone(dtype)

    def working(self) -> "Value":
        return self.to(working_dtype(self.dtype))

    # Arithmetic, in a working dtype.

    def map(self, kernel: str, *others: Operand) -> "Value":
        return self.builder.map(kernel, self, *others)

    def compare(self, kernel: str, other: Operand) -> "Value":
        """As bools, where `map` gives 0s and 1s of the working dtype."""
        truth = self.map(kernel, other)
        bools = self.builder.empty(torch.bool, truth.shape, truth.order)
        return self.builder.emit("copy", bools, truth)

    def __add__(self, other: Operand) -> "Value":
        return self.map("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.map("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self if other == 1 else self.map("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self if other == 1 else self.map("div", other)

    def __rsub__(self, other: Number) -> "Value":
        return self.builder.map("sub", other, self)

    def __rtruediv__(self, other: Number) -> "Value":
        return self.builder.map("div", other, self)

    def __neg__(self) -> "Value":
        return self.map("neg")

    __radd__, __rmul__ = __add__, __mul__

    # Reductions, which leave a size of 1 in the place of each dimension.

    def reduce(self, kernel: str, dims: Sequence[int]) -> "Value":
        if 0 in self.shape:
            raise UnsupportedError
        dims = [dim % self.ndim for dim in dims] if self.ndim else []
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        runs = merged_dims([self.shape[d] for d in dims], [[self.view.strides[d] for d in dims]])
        if not runs:
            return self
        if len(runs) > 1:  # The longest first, so that little is left for the others.
            longest = max(dims, key=lambda dim: self.shape[dim])
            return self.reduce(kernel, [longest]).reduce(kernel, dims)
        ((length, (step,)),), threads = runs, self.builder.threads
        kept = self.strided(shape, self.view.strides)
        is_long = self.view.size >= threads * _LEAST_SHARED_REDUCTION and length > kept.view.size
        if threads > 1 and is_long and length % threads == 0:  # A stretch for each thread.
            length //= threads
            parts = kept.strided((threads, *shape), (length * step, *kept.view.strides))
            totals = parts.along(kernel, length, step)
            kept = totals.strided(shape, totals.view.strides[1:])
            length, step = threads, totals.view.strides[0]
        return kept.along(kernel, length, step)

    def along(
        self, kernel: str, length: int, step: int, dtype: torch.dtype | None = None, *settings: int
    ) -> "Value":
        """Reduces the run of `length` values, `step` apart, that begins at each element."""
        out = self.builder.empty(dtype or self.dtype, self.shape, self.order)
        runs = self.strided((*self.shape, length), (*self.view.strides, step))
        return self.builder.emit(kernel, out, runs, settings=settings)

    def sum(self, *dims: int) -> "Value":
        return self.reduce("sum", dims)

    def mean(self, *dims: int) -> "Value":
        total = self.sum(*dims)
        return total / (math.prod(self.shape) // math.prod(total.shape))


def _order_of(view: View) -> list[int]:
    """Its dimensions from the outermost in. One that only repeats stays behind the one before."""
    keys, key = [], math.inf
    for stride in view.strides:
        keys.append(key := stride or key)
    return sorted(range(len(keys)), key=lambda dim: -keys[dim])
