"""From ATen operations to instructions: by a rule where there is one, or else a call of torch."""

import torch

from fastrl.engine.capture import Call, Repeat
from fastrl.engine.native.instructions import Instruction
from fastrl.engine.native.rules import find_rule
from fastrl.engine.native.values import Builder, UnsupportedError, Value
from fastrl.engine.views import Buffer, View, leaves, mapped

_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def lower(calls: list[Call], threads: int) -> list[Instruction]:
    lowering = _Lowering(Builder(threads))
    for call in calls:
        if isinstance(call.operation, Repeat):
            lowering.add_whole(call, "scan")
        elif _does_work(call):
            lowering.add(call)
    return lowering.builder.instructions


def _does_work(call: Call) -> bool:
    """A view is no work, since every later call names the memory that it uses."""
    name = call.operation.overloadpacket.__name__
    if torch.Tag.inplace_view in call.operation.tags or name in _ONLY_ALLOCATE:
        return False
    if call.written or call.result is None:  # One that gives nothing may check something.
        return True
    given = {view.buffer for view in leaves(View, (call.args, call.kwargs))}
    return any(view.buffer not in given for view in leaves(View, call.result))


class _Lowering:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        # A temporary that is overwritten gets a new buffer, so that most are written only once.
        self._successors: dict[Buffer, Buffer] = {}

    def add(self, call: Call) -> None:
        builder = self.builder
        builder.source = call.operation.overloadpacket.__name__
        before, seed = len(builder.instructions), builder.seed
        try:
            self._add_by_rule(call)
        except UnsupportedError:
            del builder.instructions[before:]
            builder.seed = seed
            self.add_whole(call, builder.source)

    def _add_by_rule(self, call: Call) -> None:
        builder, rule = self.builder, find_rule(call.operation)
        builder.result = call.result
        args, kwargs = mapped(
            View, lambda view: builder.value(self._current(view)), (call.args, call.kwargs)
        )
        values = rule(builder, *args, **kwargs)
        if isinstance(call.result, View):
            pairs = [(call.result, values)]
        else:
            pairs = list(zip(call.result or (), values or (), strict=True))
        successors = {}
        for view, value in pairs:
            if view is None or not view.size:
                continue
            target = self._current(view)
            if view in call.written and view.buffer.tensor is None and view.is_whole:
                successors[view.buffer] = Buffer(view.buffer.nbytes)
                target = view._replace(buffer=successors[view.buffer])
            builder.value(target).assign(_in_shape(value, view.shape))
        self._successors |= successors

    def add_whole(self, call: Call, source: str) -> None:
        """As one instruction that the later stages do not look into."""
        call = Call(call.operation, *mapped(View, self._current, call[1:]))
        reads = list(leaves(View, (call.args, call.kwargs)))
        given = {view.buffer for view in reads}
        made = [view for view in leaves(View, call.result) if view.buffer not in given]
        self.builder.instructions.append(
            Instruction("torch", call.written + made, reads, source, call=call)
        )

    def _current(self, view: View) -> View:
        successor = self._successors.get(view.buffer)
        return view._replace(buffer=successor) if successor else view


def _in_shape(value: Value | float, shape: tuple[int, ...]) -> Value | float:
    """A rule may give a result with other dimensions of size 1 than torch's, as reductions do."""
    if not isinstance(value, Value) or value.shape == shape:
        return value
    dims = [(n, step) for n, step in zip(value.shape, value.view.strides, strict=True) if n != 1]
    if [n for n, _ in dims] != [n for n in shape if n != 1]:
        return value  # It is broadcast.
    steps = iter(step for _, step in dims)
    return value.strided(shape, [next(steps) if n != 1 else 0 for n in shape])
