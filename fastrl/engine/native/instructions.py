"""What a plan is made of: calls of one native kernel, or of torch, on views."""

import math
from dataclasses import dataclass, field

from fastrl.engine.capture import Call, Repeat
from fastrl.engine.views import View, merged_dims

# Each element of the result follows from the same element of the inputs. The number is roughly how
# many additions it takes as long as.
ELEMENTWISE = {
    **dict.fromkeys(("copy", "neg", "abs", "add", "sub", "mul", "add_product", "sub_product"), 1),
    **dict.fromkeys(("maximum", "minimum", "lt", "le", "eq", "ne", "where", "relu"), 1),
    **dict.fromkeys(("tanh_backward", "relu_backward", "elu_backward"), 1),
    **dict.fromkeys(("div", "sqrt"), 4),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "erf", "sigmoid", "tanh", "elu"), 10),
}
CONVOLUTIONS = "convolution", "input_gradient", "filter_gradient"
SCATTERS = "scatter", "scatter_add"
ACTIVATIONS = "none", "tanh", "relu", "elu"  # As csrc/dense/product.h numbers them.
WORK_PER_MOVE = 8  # Of an element from one core's cache to another's.
_WORK_PER_ADDITION = 2


@dataclass(eq=False, slots=True)
class Instruction:
    """A kernel writes one view, and its inputs have that view's shape, with these exceptions.

    The input of a reduction, the source of a gather and the result of a scatter have one more
    dimension, the last, along which they are reduced or indexed. A matmul reads [..., M, K] and
    [..., K, N], and then any others. A convolution's views are dense, in the order that it needs;
    its images may be bytes, and it then reads their scale last.
    """

    kernel: str  # "torch" makes `call`, which is of torch or a `Repeat`.
    writes: list[View]
    reads: list[View]
    source: str  # The ATen operation that it stems from.
    settings: tuple[int, ...] = ()
    activation: str = "none"  # Of a matmul or a convolution.
    # The matmul takes its result back through `activation`, whose own result it reads last.
    is_backward: bool = False
    call: Call | None = None
    position: int = field(default=0, repr=False)

    @property
    def out(self) -> View:
        return self.writes[0]

    @property
    def views(self) -> list[View]:
        return self.writes + self.reads

    @property
    def calls_torch(self) -> bool:
        return self.call is not None and not isinstance(self.call.operation, Repeat)

    @property
    def work(self) -> int:
        """Roughly how many of a matmul's multiplications it takes as long as."""
        if self.kernel in ELEMENTWISE:
            return self.out.size * ELEMENTWISE[self.kernel] * _WORK_PER_ADDITION
        if self.kernel == "matmul":
            # Moving a matrix takes as long as a few multiplications for each of its values.
            *batch, rows, columns = self.out.shape
            return math.prod(batch) * (rows + 8) * (columns + 8) * (self.reads[0].shape[-1] + 8)
        if self.kernel in CONVOLUTIONS:
            _, *sizes, stride_down, stride_across = self.settings
            return math.prod(sizes) // (stride_down * stride_across)
        moved = self.reads[-1:] if self.kernel in ("gather", *SCATTERS) else self.views
        return max((view.size for view in moved), default=0) * WORK_PER_MOVE

    @property
    def transposes(self) -> bool:
        """Whether it is a copy whose two sides lie in different orders."""
        if self.kernel != "copy":
            return False
        dims = merged_dims(self.out.shape, [self.out.strides, self.reads[0].strides])
        return len(dims) > 1 and dims[-1].strides[0] == 1 and dims[-1].strides[1] > 1

    def accepts(self, view: View, replacement: View) -> bool:
        """Whether it could work on other memory than it was made for."""
        if self.kernel in CONVOLUTIONS or self.kernel == "uniform":
            return view.strides == replacement.strides
        return self.call is None
