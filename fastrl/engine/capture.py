"""Records an update as a graph of ATen operations over the tensors that it touches.

An update takes no arguments: it reads and writes tensors that stay in place. Recording finds
them and makes them the graph's inputs, so the graph is a pure function of exactly those tensors
and can never be called with others. Unlike `make_fx`, recording does not import the compiler
stack, which keeps a start from the cache short.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class CaptureError(RuntimeError):
    """The update does something that a fixed graph cannot repeat."""


class Layout(NamedTuple):
    """Each node that gives a tensor has one, as `meta["layout"]`."""

    dtype: torch.dtype
    device: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Capture:
    graph: fx.GraphModule  # Writes to some of its inputs and returns nothing.
    inputs: list[Tensor]

    def describe(self) -> str:
        """Text that two captures share only if they are the same computation."""
        layouts = [(tensor.dtype, tensor.device, tuple(tensor.shape)) for tensor in self.inputs]
        return f"{layouts}\n{self.graph.code}"


def capture(update: Callable[[], None]) -> Capture:
    """Runs `update` once to record it, then undoes all that it wrote."""
    recorder = _Recorder()
    try:
        # A GPU's backward pass would otherwise run on another thread.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, torch.random.fork_rng(devices=[]), _HostReadGuard(), recorder:
            update()
    finally:
        for tensor, original in zip(recorder.inputs, recorder.originals, strict=True):
            tensor.copy_(original)
    recorder.graph.output(())
    return Capture(fx.GraphModule({}, recorder.graph), recorder.inputs)


@contextmanager
def restoring(tensors: list[Tensor]) -> Iterator[None]:
    originals = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)


def require_on(device: torch.device, captured: Capture) -> None:
    """A CUDA graph would keep the value that a host tensor had when it was captured."""
    layouts = [node.meta.get("layout") for node in captured.graph.graph.nodes if node.users]
    used = {layout.device for layout in layouts if layout and layout.shape}  # Not constants.
    if others := used.union(tensor.device.type for tensor in captured.inputs) - {device.type}:
        raise CaptureError(f"it uses a tensor on {min(others)}, not {device}")
    for node in captured.graph.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "layout" in node.meta and node.meta["layout"].device != device.type:
            raise CaptureError(f"it draws a random number on the host, not on {device}")


def _storage_of(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata


def _view_of(tensor: Tensor) -> Hashable:
    """Autograd rewraps tensors freely, so one is known by the memory that it shows."""
    return _storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[Tensor] = []
        self.originals: list[Tensor] = []
        self._storages: dict[Hashable, fx.Node | None] = {}  # None: made by the update itself.
        # Holding the tensors stops their addresses from being reused.
        self._views: dict[Hashable, tuple[fx.Node, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo would import it.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            _require_fixed_shape_indexing(func, args)
        if func is aten.lift_fresh.default:
            func = aten.clone.default  # A literal must start from its value on every call.
        operands = tree_map_only(Tensor, self._node_of, (tuple(args), kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is not aten.detach.default:
            self._remember(result, self.graph.call_function(_out_of_place_view(func), *operands))
        return result

    def _remember(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._storages.setdefault(_storage_of(result), None)
            self._bind(result, node)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._remember(item, self.graph.call_function(operator.getitem, (node, index)))

    def _node_of(self, tensor: Tensor) -> fx.Node:
        view = _view_of(tensor)
        if view not in self._views:
            self._bind(tensor, self._view_of_input(tensor))
        return self._views[view][0]

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        self._views[_view_of(tensor)] = node, tensor
        node.meta["layout"] = Layout(tensor.dtype, tensor.device.type, tuple(tensor.shape))

    def _view_of_input(self, tensor: Tensor) -> fx.Node:
        """Tensors that share storage, as flat parameters do, become views of one input."""
        if _storage_of(tensor) not in self._storages:
            self._storages[_storage_of(tensor)] = self._add_input(tensor)
        node = self._storages[_storage_of(tensor)]
        if node is None:
            raise CaptureError("it makes a tensor in a way that torch does not report")
        call, start, shape = self.graph.call_function, tensor.storage_offset(), list(tensor.shape)
        if not tensor.is_contiguous():
            return call(aten.as_strided.default, (node, shape, list(tensor.stride()), start))
        if tensor.nbytes != tensor.untyped_storage().nbytes():
            node = call(aten.slice.Tensor, (node, 0, start, start + tensor.numel()))
        return call(aten.view.default, (node, shape))

    def _add_input(self, tensor: Tensor) -> fx.Node:
        whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        whole.set_(tensor.untyped_storage())
        self.inputs.append(whole)
        self.originals.append(whole.clone())
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before():
            return self.graph.placeholder(f"input_{len(earlier)}")


def _require_fixed_shape_indexing(func: Any, args: Sequence[Any]) -> None:
    """Of the operations that may depend on values, only indexing by integers is repeatable."""
    if func is not aten.index.Tensor or any(
        index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
    ):
        raise CaptureError(f"its shapes or its branches depend on a tensor's values ({func})")


def _out_of_place_view(func: Any) -> Any:
    """A node stands for every tensor with its layout, so `squeeze_` must not reshape it."""
    if torch.Tag.inplace_view not in func.tags:
        return func
    name = func.overloadpacket.__name__.removesuffix("_")
    return getattr(getattr(aten, name), func._overloadname)


class _HostReadGuard(TorchFunctionMode):
    """Values that leave torch are not seen by the recorder, and would freeze into the graph."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise CaptureError(f"it takes values out of torch with {func.__name__}()")
        return func(*args, **(kwargs or {}))
