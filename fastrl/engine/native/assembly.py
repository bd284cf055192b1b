"""Gives grouped instructions their memory, and makes the native program that runs them."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl import _core
from fastrl.engine.capture import Call, CaptureError, Repeat
from fastrl.engine.native.branches import Group, into_sections
from fastrl.engine.native.instructions import Instruction
from fastrl.engine.native.loops import Loop, LoopMaker, Operand, group
from fastrl.engine.native.lowering import lower
from fastrl.engine.native.memory import ALIGNMENT, place, place_by_thread
from fastrl.engine.native.simplify import simplify
from fastrl.engine.views import Buffer, View, leaves, mapped
from fastrl.spec import Array
from fastrl.torch_state import current_generator, lending_generator


class Part(NamedTuple):
    """One group of instructions, on its own."""

    instructions: list[Instruction]
    run: Callable[[], None]


class Turns(NamedTuple):
    """How often a loop's body runs, and the bytes by which its views of some buffers move on."""

    times: int
    strides: Mapping[Buffer, int]


def assemble(calls: list[Call], threads: int, turns: Turns | None = None) -> "Assembly":
    """Lowers and simplifies the calls, and works out their constants."""
    once, every_call = simplify(lower(calls, threads))
    for stage in Assembly(once, threads).stages:
        stage()
    return Assembly(every_call, threads, turns)


class Assembly:
    """`stages` run it all: each is a stretch of native loops, or one call of torch."""

    def __init__(
        self, instructions: list[Instruction], threads: int, turns: Turns | None = None
    ) -> None:
        self._threads = threads
        sections = _lay_out(instructions, threads, has_branches=turns is None)
        steps = [step for section in sections for lane in section for step in lane]
        self._starts, size = place_by_thread(
            [[[step.temporaries for step in lane] for lane in section] for section in sections]
        )
        # Untouched pages cost nothing, and a step that reads memory it never set still repeats.
        block = np.zeros(size + ALIGNMENT, np.uint8)
        self._arena = block[-block.ctypes.data % ALIGNMENT :]
        self.nbytes = size
        lasting = dict.fromkeys(b for step in steps for b in step.buffers if b.tensor is not None)
        self._numbers = {buffer: number for number, buffer in enumerate(lasting, 1)}
        self._scratch_bytes = 0
        described = [self._describe(loop) for step in steps for loop in step.loops]
        if turns:
            if any(each.call for each in instructions):
                raise CaptureError("a scan's step has an operation that only torch can do")
            described = self._in_turns(described, turns)
        arrays = [self._arena, *map(self._bytes_of, lasting)]
        self.forks = _forks_among(sections)
        program = _core.Program(arrays, self._scratch_bytes, described, self.forks)

        self.parts: list[Part] = []
        self.stages: list[Callable[[], None]] = []
        begun = done = 0
        for members, loops in steps:
            if call := members[0].call:
                self.parts.append(Part(members, self._runner_of(call)))
                self.stages += [program.stretch(begun, done)] * (begun < done)
                self.stages.append(self.parts[-1].run)
                begun = done
            else:
                self.parts.append(Part(members, program.stretch(done, done + len(loops))))
                done += len(loops)
        self.stages += [program.stretch(begun, len(described))] * (begun < done)

    def _describe(self, loop: Loop) -> Any:
        scratch = [[o.view.buffer for o in call.operands if o.is_scratch] for call in loop.calls]
        scratch_starts, size = place(scratch)
        self._scratch_bytes = max(self._scratch_bytes, size)

        def describe(operand: Operand) -> Any:
            buffer, dtype, offset, *_ = operand.view
            if operand.is_scratch:
                number, start = len(self._numbers) + 1, scratch_starts[buffer]
            else:
                number, start = self._numbers.get(buffer, 0), self._starts.get(buffer, 0)
            name, offset = str(dtype).removeprefix("torch."), offset + start // dtype.itemsize
            return number, offset, name, operand.steps, operand.turn_steps

        calls = [(*call[:3], list(map(describe, call.operands))) for call in loop.calls]
        return loop.counts, loop.parts, calls

    def _in_turns(self, described: list[Any], turns: Turns) -> list[Any]:
        strides = {self._numbers.get(buffer): step for buffer, step in turns.strides.items()}

        def moved(operand: Any, turn: int) -> Any:
            number, offset, name, *steps = operand
            if number not in strides:
                return operand
            return (
                number,
                offset + turn * strides[number] // getattr(torch, name).itemsize,
                name,
                *steps,
            )

        return [
            (counts, parts, [(*call[:3], [moved(x, turn) for x in call[3]]) for call in calls])
            for turn in range(turns.times)
            for counts, parts, calls in described
        ]

    def _bytes_of(self, buffer: Buffer) -> Array:
        if buffer.tensor is None:
            return self._arena[self._starts[buffer] :][: buffer.nbytes]
        return buffer.tensor.view(torch.uint8).numpy()

    def _tensor_of(self, view: View) -> Tensor:
        storage = torch.from_numpy(self._bytes_of(view.buffer)).untyped_storage()
        return torch.empty(0, dtype=view.dtype).set_(storage, view.offset, view.shape, view.strides)

    def _runner_of(self, call: Call) -> Callable[[], None]:
        repeat = call.operation
        if not isinstance(repeat, Repeat):
            return self._call_of_torch(call)
        # To the body, which is a plan of its own, this one's temporaries are tensors that last.
        lasting = {
            known: Buffer(known.nbytes, tensor=self._tensor_of(view))
            for known, view in zip(repeat.buffers, call.args, strict=True)
        }
        body = mapped(
            View, lambda v: v._replace(buffer=lasting.get(v.buffer, v.buffer)), repeat.calls
        )
        turns = Turns(repeat.times, dict(zip(lasting.values(), repeat.strides, strict=True)))
        (stage,) = assemble(body, self._threads, turns).stages
        return stage

    def _call_of_torch(self, call: Call) -> Callable[[], None]:
        args, kwargs = mapped(View, self._tensor_of, (call.args, call.kwargs))
        given = {view.buffer for view in leaves(View, (call.args, call.kwargs))}
        made = enumerate(leaves(View, call.result))
        targets = {n: self._tensor_of(view) for n, view in made if view.buffer not in given}
        operation = _from_runs_generator(call) if call.is_random else call.operation

        def run() -> None:
            for n, tensor in enumerate(leaves(Tensor, operation(*args, **kwargs))):
                if n in targets:
                    targets[n].copy_(tensor)

        return run


def _from_runs_generator(call: Call) -> Callable[..., Any]:
    if call.operation is torch.ops.aten.random_.default and not call.kwargs:  # As for dropout.
        return lambda seed: seed.random_(generator=current_generator())
    return lending_generator()(call.operation)


class _Step(NamedTuple):
    members: Group
    loops: list[Loop]  # Empty for a call of torch.

    @property
    def buffers(self) -> list[Buffer]:
        if not self.loops:
            return [view.buffer for view in self.members[0].views]
        operands = (each for call in self.loops[0].calls for each in call.operands)
        return [each.view.buffer for each in operands if not each.is_scratch]

    @property
    def temporaries(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.tensor is None]


def _lay_out(
    instructions: list[Instruction], threads: int, *, has_branches: bool
) -> list[list[list[_Step]]]:
    """By section and thread. Only where a section has one lane do threads share each step."""
    shared, alone = LoopMaker(instructions, threads), LoopMaker(instructions, 1)
    sections = into_sections(group(instructions), threads if has_branches else 1, shared.parts_of)

    def steps_of(lane: list[Group], make_loops: LoopMaker) -> list[_Step]:
        return [_Step(each, [] if each[0].call else make_loops(each)) for each in lane]

    return [
        [steps_of(lane, shared if len(section) == 1 else alone) for lane in section]
        for section in sections
    ]


def _forks_among(sections: list[list[list[_Step]]]) -> list[list[int]]:
    """Of each section with several lanes: the loop at which each begins, and then their end."""
    forks, done = [], 0
    for section in sections:
        lengths = (sum(len(step.loops) for step in lane) for lane in section)
        bounds = list(itertools.accumulate(lengths, initial=done))
        if len(section) > 1:
            forks.append(bounds)
        done = bounds[-1]
    return forks
