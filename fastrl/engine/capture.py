"""Records a step as the ATen operations that it runs, and the memory that each of them touches.

A step takes no arguments: it reads and writes tensors that stay in place. Recording finds them, so
what is built from a recording can never be called with others. Unlike `make_fx`, recording does
not import torch's compiler.
"""

import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, fx
from torch.overrides import TorchFunctionMode

from fastrl.engine import internals
from fastrl.engine.views import Buffer, View, leaves, mapped
from fastrl.torch_state import LOCK

aten = torch.ops.aten

_MOST_RECORDINGS = 3
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_LEAVING_TORCH = Tensor.numpy, Tensor.tolist, Tensor.__array__
_MAKING_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor
_is_recording = ContextVar("is_recording", default=False)
_is_paused = ContextVar("is_paused", default=False)
_loop_keeper: "ContextVar[_Recorder | None]" = ContextVar("loop_keeper", default=None)


class CaptureError(RuntimeError):
    """The step does something that a fixed list of operations cannot repeat."""


class Call(NamedTuple):
    """One operation, with a `View` in place of each tensor."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: list[View]  # The arguments that it changes.

    @property
    def views(self) -> list[View]:
        return list(leaves(View, (self.args, self.kwargs, self.result)))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operation.tags


@dataclass(frozen=True)
class Repeat:
    """The operation of a call that runs other calls several times. It is given whole buffers."""

    calls: list[Call]
    times: int
    buffers: list[Buffer]  # What those calls know its arguments as. Their other buffers are theirs.
    strides: list[int]  # The bytes by which the views of each move on, from one turn to the next.

    tags = ()
    namespace = "fastrl"


@dataclass(frozen=True)
class Capture:
    calls: list[Call]
    buffers: list[Buffer]  # Those that were there before the step.
    anchors: list[Tensor]  # For each of them, a tensor of the program's own that showed it.
    result: Any  # What the step returned, in tensors of its own that the calls refill.

    @property
    def inputs(self) -> list[Tensor]:
        return [buffer.tensor for buffer in self.buffers if buffer.tensor is not None]

    @cached_property
    def graph(self) -> fx.GraphModule:
        """Takes `inputs`, writes to some of them, and returns nothing."""
        from fastrl.engine.fx_graph import graph_of

        return graph_of(self)

    def describe(self) -> str:
        """Text that two captures share only if they are the same computation."""
        layouts = [(tensor.dtype, tensor.device, tuple(tensor.shape)) for tensor in self.inputs]
        return f"{layouts}\n{self.graph.code}"


def capture(
    step: Callable[[], Any], *, keep_result: bool = False, keep_loops: bool = False
) -> Capture:
    """Runs `step` to record it, then undoes all that it wrote and drew.

    A tensor that the step makes and keeps, such as a `.grad`, is refilled by every call. The step
    is then run again, to see that it does not carry state in such tensors.
    With `keep_loops`, each `scan` becomes one `Repeat`, and is otherwise unrolled.
    """
    kept_earlier: set[UntypedStorage] = set()
    for _ in range(_MOST_RECORDINGS):
        recorder = _Recorder()
        result = recorder.record(step, keep_result, keep_loops)
        if any(recorder.writes(storage) for storage in kept_earlier):
            raise CaptureError("it makes a tensor on its first call that later calls update")
        kept = recorder.adopt_kept_tensors()
        if not kept or (kept_earlier and not any(map(recorder.reads, kept_earlier))):
            return Capture(
                recorder.calls, list(recorder.anchors), [*recorder.anchors.values()], result
            )
        kept_earlier = kept
    raise CaptureError(
        "each call reads a tensor that the call before made; update one tensor with copy_ instead"
    )


is_recording = _is_recording.get  # On this thread.


def keeps_loops() -> bool:
    return _loop_keeper.get() is not None


@contextmanager
def repeating(times: int, stepped: list[Tensor], *, reverse: bool) -> Iterator[None]:
    """The block is a loop's first turn. By its end, `stepped` lists what the turns move along."""
    recorder = _loop_keeper.get()
    assert recorder
    first = len(recorder.calls)
    yield
    recorder.fold(first, times, stepped, -1 if reverse else 1)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Within a step, this is for making a tensor that is to count as having been there before."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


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
    read = [view for call in captured.calls for view in leaves(View, (call.args, call.kwargs))]
    used = {view.buffer.device for view in read if view.shape or view.buffer in captured.buffers}
    if others := used - {device.type}:  # Numbers that the step makes are constants anyway.
        raise CaptureError(f"it uses a tensor on {min(others)}, not {device}")
    for call in captured.calls:
        if call.is_random and any(
            v.buffer.device != device.type for v in leaves(View, call.result)
        ):
            raise CaptureError(f"it draws a random number on the host, not on {device}")


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.anchors: dict[Buffer, Tensor] = {}
        # Weak, so that recording needs no more memory than the step itself.
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, Buffer]
        self._buffers = weakref.WeakKeyDictionary()
        self._written: set[Buffer] = set()
        self._borrowed: set[Buffer] = set()  # Copies of NumPy's memory.
        self._undoing = ExitStack()
        self._states_drawn_from: set[bytes] = set()

    def record(self, step: Callable[[], Any], keep_result: bool, keep_loops: bool) -> Any:
        # The lock is for the generator, and for flags of modes that all of torch's threads share.
        # Without the last context, a GPU's backward pass would run on another thread.
        with LOCK, self._undoing, torch.autograd.set_multithreading_enabled(False):
            self._undoing.callback(_is_recording.reset, _is_recording.set(True))
            keeper = self if keep_loops else None
            self._undoing.callback(_loop_keeper.reset, _loop_keeper.set(keeper))
            self._undoing.enter_context(_outside_inference_mode())
            with _FunctionGuard(), internals.intercepting(self._run):
                result = step()
            return mapped(Tensor, self._refilled_copy, result) if keep_result else None

    def fold(self, first: int, times: int, stepped: list[Tensor], direction: int) -> None:
        """Puts one `Repeat` in the place of the calls from `first` on."""
        body, self.calls = self.calls[first:], self.calls[:first]
        moving = map(self._view_of, stepped)
        strides = {v.buffer: direction * v.strides[0] * v.dtype.itemsize for v in moving}
        own: set[Buffer] = set()
        for call in body:
            given = {view.buffer for view in leaves(View, (call.args, call.kwargs))}
            own |= {view.buffer for view in leaves(View, call.result)} - given - strides.keys()
        used = dict.fromkeys(view.buffer for call in body for view in call.views)
        wholes = {b: View(b, torch.uint8, 0, (b.nbytes,), (1,)) for b in used if b not in own}
        written = {view.buffer for call in body for view in call.written}
        repeat = Repeat(body, times, list(wholes), [strides.get(each, 0) for each in wholes])
        changed = [view for buffer, view in wholes.items() if buffer in written]
        self.calls.append(Call(repeat, tuple(wholes.values()), {}, None, changed))

    def reads(self, storage: UntypedStorage) -> bool:
        return storage in self._buffers

    def writes(self, storage: UntypedStorage) -> bool:
        return self._buffers.get(storage) in self._written

    def adopt_kept_tensors(self) -> set[UntypedStorage]:
        """Gives the storages that the step made and the program still holds."""
        if all(buffer in self.anchors for buffer in self._buffers.values()):
            return set()
        gc.collect()  # Or the plan, and so its last bits, would depend on when Python collects.
        kept = {s: buffer for s, buffer in self._buffers.items() if buffer not in self.anchors}
        for storage, buffer in kept.items():
            buffer.tensor = _over(storage, torch.uint8)
        return set(kept)

    def _refilled_copy(self, tensor: Tensor) -> Tensor:
        copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return self._run(aten.copy_.default, (copy, tensor.detach()), {})

    def _run(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _is_paused.get():
            return operation(*args, **kwargs)
        tags = operation.tags
        if _DEPENDS_ON_VALUES.intersection(tags) or operation is aten.is_nonzero.default:
            _require_fixed_shape_indexing(operation, args)
        if operation is aten.lift_fresh.default:
            return self._run_literal(args[0])
        operands = mapped(Tensor, self._view_of_operand, (tuple(args), kwargs))
        written = [] if torch.Tag.inplace_view in tags else _written_by(operation, args, kwargs)
        for tensor in written:
            self._prepare_to_write(self._buffers[tensor.untyped_storage()])
        is_random = torch.Tag.nondeterministic_seeded in tags
        result = self._draw(operation, args, kwargs) if is_random else operation(*args, **kwargs)
        if written and kwargs:  # An `out` argument may have been resized.
            operands = mapped(Tensor, self._view_of, (tuple(args), kwargs))
        if operation is not aten.detach.default and operation.namespace != "profiler":
            views = mapped(Tensor, self._view_of, (result, written))
            self.calls.append(Call(operation, *operands, *views))
        return result

    def _draw(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        generator = kwargs.get("generator") or torch.default_generator
        before = generator.get_state()
        result = operation(*args, **kwargs)
        if not torch.equal(generator.get_state(), before):
            self._undoing.callback(generator.set_state, before)
            if (state := before.numpy().tobytes()) in self._states_drawn_from:
                raise CaptureError("it rewinds a generator, as checkpointing with dropout does")
            self._states_drawn_from.add(state)
        return result

    def _run_literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor([...])` must start from its value in every call, so it is copied."""
        is_own = tensor.untyped_storage().resizable()  # Unlike `torch.from_numpy(...)`.
        self._view_of_operand(tensor).buffer.is_constant = is_own
        copy = self._run(aten.clone.default, (tensor,), {})
        if not is_own:
            self._borrowed.add(self._buffers[copy.untyped_storage()])
        return copy

    def _prepare_to_write(self, buffer: Buffer) -> None:
        if buffer in self._borrowed:
            raise CaptureError("it writes to a NumPy array; make that tensor outside the step")
        if buffer.tensor is not None and buffer not in self._written:
            self._undoing.callback(buffer.tensor.copy_, buffer.tensor.clone())
            self._written.add(buffer)

    def _view_of_operand(self, tensor: Tensor) -> View:
        """Tensors that share storage, as flat parameters do, become views of one buffer."""
        is_new = _storage_of(tensor) not in self._buffers
        view = self._view_of(tensor)
        if is_new:
            view.buffer.tensor = _over(tensor.untyped_storage(), tensor.dtype)
            self.anchors[view.buffer] = tensor
        return view

    def _view_of(self, tensor: Tensor) -> View:
        storage = _storage_of(tensor)
        if (buffer := self._buffers.get(storage)) is None:
            buffer = self._buffers[storage] = Buffer(0, tensor.device.type)
        offset = int(tensor.storage_offset())
        view = View(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())
        buffer.nbytes = storage.nbytes() or view.end  # A tensor of zeros may have no memory.
        return view


def _storage_of(tensor: Tensor) -> UntypedStorage:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or tensor.is_conj() or tensor.is_neg():
        raise CaptureError("it uses a sparse, nested, quantized or conjugated tensor")
    return tensor.untyped_storage()


@torch.inference_mode(False)
def _over(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if operation in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default):
        return list(leaves(Tensor, args[3:5])) if args[5] else []  # These two do not declare it.
    declared = internals.written_arguments(operation)
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in declared]
    return list(leaves(Tensor, written))


def _require_fixed_shape_indexing(operation: Any, args: Sequence[Any]) -> None:
    """Of the operations that may depend on values, only indexing by integers is repeatable."""
    if operation is not aten.index.Tensor or any(
        index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
    ):
        raise _dependence_on_values(str(operation))


def _dependence_on_values(how: str) -> CaptureError:
    """Names the innermost line that is neither torch's nor the recorder's."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributions."):
            return CaptureError(
                "a distribution checks its values; make it with validate_args=False"
            )
        if not f"{module}.".startswith(("torch.", "fastrl.engine.")):
            how += f", at {frame.f_code.co_filename}:{line}"
            break
    return CaptureError(f"its shapes or its branches depend on a tensor's values ({how})")


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """In that mode, torch does not break layers into their operations."""
    grad_mode = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
        yield


class _FunctionGuard(TorchFunctionMode):
    """Sees calls before torch breaks them into ATen operations."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        _refuse_unseen_reads(func, args)
        with ExitStack() as modes:
            if torch.is_inference_mode_enabled() and not any(
                each.is_inference() for each in leaves(Tensor, args)
            ):
                modes.enter_context(_outside_inference_mode())
            if func is torch.lstm:  # oneDNN's is one opaque operation, where torch's is its cells.
                modes.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
            return func(*args, **(kwargs or {}))


def _refuse_unseen_reads(func: Any, args: Sequence[Any]) -> None:
    """These read values without an ATen operation, which would freeze them into the recording."""
    if func in _LEAVING_TORCH:
        raise CaptureError(f"it takes values out of torch with {func.__name__}()")
    lists = [each for each in args if isinstance(each, list | tuple)]
    if func in _MAKING_FROM_DATA and any(True for _ in leaves(Tensor, lists)):
        raise CaptureError(f"it gives {func.__name__}() a list of tensors; use torch.stack")
    is_split = func in (torch.tensor_split, Tensor.tensor_split)
    if func is Tensor.__float__ or (is_split and any(isinstance(x, Tensor) for x in args[1:])):
        raise _dependence_on_values(func.__name__)
