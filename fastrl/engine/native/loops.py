"""Turns instructions into the loops of csrc/executor/program.h, and shares them among threads."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fastrl.engine.native.instructions import (
    ACTIVATIONS,
    CONVOLUTIONS,
    ELEMENTWISE,
    SCATTERS,
    WORK_PER_MOVE,
    Instruction,
)
from fastrl.engine.views import Buffer, Dim, View, merged_dims

TILE = 1024  # Elements. A few tiles of floats fit the first-level cache together.
_SHORTEST_ROW = 8  # A shorter one costs more to begin than to do.
_PATCH_ROWS, _PATCH_PADDING = 132, 32  # As in csrc/dense/convolution_kernels.h.
# Of `Instruction.work`. With less, handing work to a thread costs more than it saves.
_LEAST_WORK_PER_THREAD = 200_000
_LEAST_SHARED_PLAN = 4_000_000  # A shorter plan is over before a sleeping thread would wake.


class Operand(NamedTuple):
    view: View  # Its buffer, dtype and offset; the rest is in the steps.
    steps: Sequence[int]
    turn_steps: Sequence[int]
    is_scratch: bool = False  # The buffer is each thread's own, and lasts through one turn.


class KernelCall(NamedTuple):
    kernel: str
    sizes: Sequence[int]
    settings: Sequence[int]
    operands: list[Operand]


class Loop(NamedTuple):
    counts: Sequence[int]
    parts: int
    calls: list[KernelCall]


def group(instructions: list[Instruction]) -> list[list[Instruction]]:
    """Joins elementwise instructions on more than a tile, to be run tile by tile. Others go alone,
    as does a transposing copy, which would keep the whole group from using vectors.

    One that has nothing to do with the open group goes ahead of it, and so does not end it.
    """
    groups: list[list[Instruction]] = []
    members: list[Instruction] = []
    touched: dict[Buffer, list[tuple[View, bool]]] = {}  # By the members, and whether written.
    for each in instructions:
        accesses = [(view, True) for view in each.writes] + [(view, False) for view in each.reads]
        clashes = [
            view == theirs
            for view, is_written in accesses
            for theirs, they_write in touched.get(view.buffer, ())
            if (is_written or they_write) and view.overlaps(theirs)
        ]
        is_tiled = each.kernel in ELEMENTWISE and each.out.size > TILE and not each.transposes
        joins = is_tiled and members and each.out.shape == members[0].out.shape and all(clashes)
        # Going ahead of the group, a long instruction would push the group's inputs out of cache.
        if members and not joins and (clashes or is_tiled or each.work > 64 * TILE):
            groups.append(members)
            members, touched = [], {}
        if is_tiled:
            members.append(each)
            for view, is_written in accesses:
                touched.setdefault(view.buffer, []).append((view, is_written))
        else:
            groups.append([each])
    return [*groups, members] if members else groups


class LoopMaker:
    def __init__(self, instructions: list[Instruction], threads: int) -> None:
        is_long = sum(each.work for each in instructions) >= _LEAST_SHARED_PLAN
        self._threads = threads if is_long else 1
        self._uses = Counter(view.buffer for each in instructions for view in each.views)

    def __call__(self, members: list[Instruction]) -> list[Loop]:
        first = members[0]
        if first.kernel in ELEMENTWISE:
            return list(self._elementwise(members))
        if first.kernel == "matmul":
            return [self._matmul(first)]
        return [self._convolution(first) if first.kernel in CONVOLUTIONS else self._strided(first)]

    def parts_of(self, work: int) -> int:
        return max(1, min(work // _LEAST_WORK_PER_THREAD, self._threads))

    def _elementwise(self, members: list[Instruction]) -> Iterator[Loop]:
        views = Counter(view for each in members for view in each.views)
        # A temporary that the group alone uses, and in one way, never needs more than a tile.
        tiles = {
            view: View.temporary(view.dtype, [TILE])
            for view in (each.out for each in members)
            if view.buffer.tensor is None and views[view] == self._uses[view.buffer]
        }
        stored = [view for view in views if view not in tiles]
        stored.sort(key=lambda view: all(view != each.out for each in members))  # Results lead.
        *outer, rows, columns = _arranged(
            merged_dims(members[0].out.shape, [v.strides for v in stored]), len(stored)
        )
        work = max(sum(each.work for each in members), members[0].out.size * WORK_PER_MOVE)
        if len(members) == 1 and self.parts_of(work) == 1:
            width, height = columns.size, rows.size
        else:
            width = min(columns.size, TILE // rows.size if rows.size < _SHORTEST_ROW else TILE)
            width -= width % 64 if width < columns.size else 0
            height = min(rows.size, TILE // width)
        for first_row, down, tile_rows in _pieces(rows.size, height):
            for first_column, across, tile_columns in _pieces(columns.size, width):
                turns = [*outer, _scaled(rows, down, height), _scaled(columns, across, width)]
                turns = [dim for dim in turns if dim.size > 1]
                operands = {
                    view: Operand(tile, (tile_columns, 1, 0), [0] * len(turns), is_scratch=True)
                    for view, tile in tiles.items()
                }
                for n, view in enumerate(stored):
                    steps = rows.strides[n], columns.strides[n], 0
                    start = view.offset + first_row * steps[0] + first_column * steps[1]
                    turn_steps = [dim.strides[n] for dim in turns]
                    operands[view] = Operand(view._replace(offset=start), steps, turn_steps)
                calls = [
                    _flattened(
                        each.kernel, tile_rows, tile_columns, [operands[v] for v in each.views]
                    )
                    for each in members
                ]
                counts = [dim.size for dim in turns]
                share = math.prod(counts) * tile_rows * tile_columns / members[0].out.size
                yield Loop(counts, self.parts_of(int(work * share)), calls)

    def _strided(self, each: Instruction) -> Loop:
        """A reduction, a gather or a scatter, with one more dimension in some of its views."""
        views = each.views
        rank = min(len(view.shape) for view in views) - (each.kernel == "cumsum")
        longest = max(views, key=lambda view: len(view.shape))
        leader = each.out if each.kernel == "gather" else each.reads[0]
        strides = [view.strides[:rank] for view in (*views, leader)[::-1]]
        dims = [Dim(n, steps[:0:-1]) for n, steps in merged_dims(leader.shape[:rank], strides)]
        turns: list[Dim] = []
        parts = 1 if each.kernel in (*SCATTERS, "uniform") else self.parts_of(each.work)
        if parts > 1 and dims and dims[0].size % parts == 0:
            size = dims[0].size // parts
            turns.append(_scaled(dims[0], parts, size))
            dims[:1] = [Dim(size, dims[0].strides)] * (size > 1)
        *outer, rows, columns = _arranged(dims, len(views))
        turns += outer
        operands = [
            Operand(
                view,
                (rows.strides[n], columns.strides[n], sum(view.strides[rank:])),
                [dim.strides[n] for dim in turns],
            )
            for n, view in enumerate(views)
        ]
        sizes = rows.size, columns.size, math.prod(longest.shape[rank:])
        call = KernelCall(each.kernel, sizes, each.settings, operands)
        return Loop([dim.size for dim in turns], parts, [call])

    def _matmul(self, each: Instruction) -> Loop:
        *batch, rows, columns = each.out.shape
        turns = merged_dims(batch, [view.strides[:-2] for view in each.views])
        threads = self.parts_of(each.work)
        parts = threads if math.prod(batch) < threads else 1
        turns.append(Dim(parts, (0,) * len(each.views)))
        operands = []
        for n, view in enumerate(each.views):
            # The kernel looks for steps of 1, and any step will do for a size of 1.
            pairs = zip(view.shape[-2:], view.strides[-2:], strict=True)
            down, across = (step if size > 1 else 1 for size, step in pairs)
            steps = {1: (down, 0, across), 2: (0, across, down)}.get(n, (down, across, 0))
            operands.append(Operand(view, steps, [dim.strides[n] for dim in turns]))
        has_start = len(each.reads) - each.is_backward == 3
        activation = ACTIVATIONS.index(each.activation)
        settings = parts, activation, *each.settings, has_start, each.is_backward
        call = KernelCall("matmul", (rows, columns, each.reads[0].shape[-1]), settings, operands)
        return Loop([dim.size for dim in turns], threads, [call])

    def _convolution(self, each: Instruction) -> Loop:
        threads = self.parts_of(each.work)
        parts = each.out.shape[0] if each.kernel == "filter_gradient" else threads
        size = _spare_floats(each)
        operands = [Operand(view, (0, 0, 0), [0]) for view in each.views]
        operands.append(Operand(View.temporary(torch.float32, [size]), (0, 0, 0), [0], True))
        settings = parts, ACTIVATIONS.index(each.activation), *each.settings
        return Loop([parts], threads, [KernelCall(each.kernel, (1, 1, 1), settings, operands)])


def _spare_floats(each: Instruction) -> int:
    """The working memory that csrc/dense/convolution_kernels.h asks for."""
    _, batch, height, width, channels, filters, *window, down, across = each.settings
    window_size = math.prod(window) * channels
    if each.kernel == "input_gradient":
        return _PATCH_ROWS * (window_size + _PATCH_PADDING)
    windows = ((height - window[0]) // down + 1) * ((width - window[1]) // across + 1)
    group_size = min(batch, 2 * math.ceil(_PATCH_ROWS / windows))
    more = window_size if each.kernel == "convolution" else group_size * windows
    return group_size * height * width * channels + more * filters


def _arranged(dims: list[Dim], views: int) -> list[Dim]:
    """At least two, with the one last along which a kernel does best to run."""
    dims = [Dim(1, (0,) * views)] * (2 - len(dims)) + dims
    if dims[-1].size == 1:
        dims[-1] = Dim(1, (1,) * views)
    longest = max(reversed(range(len(dims))), key=lambda n: dims[n].size)
    if dims[-1].size < _SHORTEST_ROW and dims[longest].size >= 2 * _SHORTEST_ROW:
        dims.append(dims.pop(longest))
    return dims


def _pieces(size: int, piece: int) -> Iterator[tuple[int, int, int]]:
    """Where they begin, how many they are and how long: the whole pieces, and then the rest."""
    count, rest = divmod(size, piece)
    yield 0, count, piece
    if rest:
        yield count * piece, 1, rest


def _scaled(dim: Dim, count: int, size: int) -> Dim:
    """Goes over `count` pieces of `dim` that are `size` long."""
    return Dim(count, tuple(step * size for step in dim.strides))


def _flattened(kernel: str, rows: int, columns: int, operands: list[Operand]) -> KernelCall:
    """With one long row in place of many, if that is how all the operands lie."""
    if all(each.steps[0] == each.steps[1] * columns for each in operands):
        rows, columns = 1, rows * columns
    return KernelCall(kernel, (rows, columns, 1), (), operands)
