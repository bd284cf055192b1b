"""Rewrites instructions into fewer and faster ones that leave the program's tensors the same."""

from collections import Counter
from collections.abc import Hashable

import torch

from fastrl.engine.native.dataflow import Dataflow
from fastrl.engine.native.instructions import ACTIVATIONS, ELEMENTWISE, Instruction
from fastrl.engine.views import Buffer, View, relocated

_LARGEST_CONSTANT = 1 << 20  # Bytes. A larger one is not worth the memory that it would keep.
_WIDEST_NARROW = 7  # Columns. Rows this short cannot fill a vector.


def simplify(instructions: list[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """Gives those that work out constants, to be run once, and those of every call."""
    flow = Dataflow(_without_unused(instructions))
    _widen_temporaries(flow)
    _remove_copies(flow)
    _share_repeated_work(flow)
    once = _take_out_constants(flow)
    for instruction in flow:
        if instruction.kernel in ("convolution", "filter_gradient"):
            _read_pixels_as_bytes(flow, instruction)
    _store_narrow_matrices_by_columns(flow)
    for instruction in flow:
        if instruction.kernel in ("matmul", "convolution"):
            _fuse_activation(flow, instruction)
        elif instruction.kernel == "mul":
            _fuse_into_sum(flow, instruction)
    # Moving a value can leave an earlier copy with the same memory on both sides.
    return once, _without_unused([x for x in flow if x.kernel != "copy" or x.reads != x.writes])


def _without_unused(instructions: list[Instruction]) -> list[Instruction]:
    needed: set[Buffer] = set()
    kept = []
    for instruction in reversed(instructions):
        written = [view.buffer for view in instruction.writes]
        if _has_side_effects(instruction) or any(
            b.tensor is not None or b in needed for b in written
        ):
            needed.update(view.buffer for view in instruction.reads)
            kept.append(instruction)
    return kept[::-1]


def _has_side_effects(instruction: Instruction) -> bool:
    call = instruction.call
    if call is None:
        return False
    return call.is_random or call.result is None or call.operation.namespace != "aten"


def _widen_temporaries(flow: Dataflow) -> None:
    """Kernels work on bools and bfloat16 as floats, so holding them as such spares the casts."""
    for buffer, users in list(flow.users.items()):
        if buffer.tensor is not None or any(user.kernel != "copy" for user in users):
            continue
        dtype, *others = {v.dtype for user in users for v in user.views if v.buffer is buffer}
        if dtype in (torch.bool, torch.bfloat16) and not others:
            size = buffer.nbytes // dtype.itemsize
            flow.move(View(buffer, dtype, 0, (size,), (1,)), View.temporary(torch.float32, [size]))


def _remove_copies(flow: Dataflow) -> None:
    for copy in flow:
        if copy.kernel != "copy" or copy.out.dtype is not copy.reads[0].dtype:
            continue
        target, (source,) = copy.out, copy.reads
        if copy.transposes and not all(each.transposes for each in flow.users[target.buffer]):
            continue  # That spares its readers from doing so again and again.
        if source == target or _read_the_source(flow, copy) or _write_to_the_target(flow, copy):
            flow.remove(copy)


def _read_the_source(flow: Dataflow, copy: Instruction) -> bool:
    target, (source,) = copy.out, copy.reads
    return (
        flow.defines(copy)
        and not flow.is_written(source, copy.position, flow.last_use(target.buffer))
        and flow.move(target, source, but=copy)
    )


def _write_to_the_target(flow: Dataflow, copy: Instruction) -> bool:
    target, (source,) = copy.out, copy.reads
    if source.buffer.tensor is not None or source.buffer is target.buffer:
        return False
    writers = sorted(flow.writers(source.buffer), key=lambda each: each.position)
    if (
        not (writers and source.is_whole and target.is_dense)
        or writers[-1].position > copy.position
    ):
        return False
    first = writers[0]
    # Until the copy, the target's old values may be read only in the act of replacing them.
    in_place = relocated(first.out, source, target) if first.kernel in ELEMENTWISE else None
    for user in flow.users[target.buffer]:
        if first.position <= user.position < copy.position and any(
            view.overlaps(target) and not (user is first and view == in_place)
            for view in user.views
        ):
            return False
    if flow.is_written(target, copy.position, flow.last_use(source.buffer)):
        return False
    return flow.move(source, target, but=copy)


def _share_repeated_work(flow: Dataflow) -> None:
    known: dict[Hashable, View] = {}
    writes_so_far: Counter[Buffer] = Counter()
    for each in flow:
        if each.call is None and flow.defines(each):
            inputs = tuple((view, writes_so_far[view.buffer]) for view in each.reads)
            key = each.kernel, each.settings, inputs, each.out[1:]
            if key in known and flow.move(each.out, known[key], but=each):
                flow.remove(each)
                continue
            known[key] = each.out
        writes_so_far.update(view.buffer for view in each.writes)


def _take_out_constants(flow: Dataflow) -> list[Instruction]:
    once = []
    for each in flow:
        if (
            all(view.buffer.is_constant for view in each.reads)
            and all(view.buffer.nbytes <= _LARGEST_CONSTANT for view in each.writes)
            and not _has_side_effects(each)
            and flow.defines(each)
        ):
            for view in each.writes:
                view.buffer.tensor = torch.zeros(view.buffer.nbytes, dtype=torch.uint8)
                view.buffer.is_constant = True
            flow.remove(each)
            once.append(each)
    return once


def _store_narrow_matrices_by_columns(flow: Dataflow) -> None:
    """Such as logits, [B, 2]. Vectors then run along the batch."""
    for each in flow:
        if each.call is not None or each.out.buffer.tensor is not None:
            continue
        buffer, dtype, _, shape, strides = each.out
        inner = [size for size, step in zip(shape, strides, strict=True) if step == 1]
        outer = [step for step in strides if step > 1]
        columns = min(outer, default=0)
        if (
            not inner
            or not 1 < columns <= _WIDEST_NARROW
            or buffer.nbytes % (columns * dtype.itemsize)
        ):
            continue
        rows = buffer.nbytes // dtype.itemsize // columns
        if rows > _WIDEST_NARROW:
            by_rows = View(buffer, dtype, 0, (rows, columns), (columns, 1))
            flow.move(by_rows, View.temporary(dtype, (rows, columns), order=(1, 0)))


def _read_pixels_as_bytes(flow: Dataflow, layer: Instruction) -> None:
    """A convolution of bytes times a number reads those two, so no image is stored as floats."""
    images = layer.reads[0]
    if (scaling := flow.definition(images)) is None or scaling.kernel != "mul":
        return
    levels, scale = scaling.reads
    if (cast := flow.definition(levels)) is None or cast.kernel != "copy" or any(scale.strides):
        return
    (pixels,) = cast.reads
    if (
        pixels.dtype is torch.uint8
        and pixels.strides == images.strides
        and not any(flow.is_written(x, cast.position, layer.position) for x in (pixels, scale))
    ):
        flow.change(layer, layer.writes, [pixels, *layer.reads[1:], scale])


def _fuse_activation(flow: Dataflow, layer: Instruction) -> None:
    """A matmul or convolution applies an activation, or its derivative, to results in cache."""
    if (reader := flow.sole_reader(layer)) is None:
        return
    activation = reader.kernel.removesuffix("_backward")
    if activation not in ACTIVATIONS or not flow.defines(reader):
        return
    given, *activated = reader.reads
    if given.buffer is not layer.out.buffer or not given.is_whole:
        return
    if activated and (layer.kernel != "matmul" or activated[0].buffer is given.buffer):
        return
    if activated and flow.is_written(activated[0], layer.position, reader.position):
        return
    views = []
    for view in reader.out, *activated:
        moved = relocated(layer.out, given, view)
        if moved is None or moved.strides != layer.out.strides:
            return
        views.append(moved)
    if layer.kernel == "convolution" or 1 in layer.out.strides[-2:]:
        layer.activation, layer.is_backward = activation, bool(activated)
        flow.remove(reader)
        flow.change(layer, views[:1], layer.reads + views[1:])


def _fuse_into_sum(flow: Dataflow, matmul: Instruction) -> None:
    reader = flow.sole_reader(matmul)
    if (
        reader is None
        or reader.kernel not in ("add", "sub")
        or reader.out.dtype is not torch.float32
    ):
        return
    other, term = reader.reads
    if reader.kernel == "add" and other == matmul.out:
        other, term = term, other
    if term != matmul.out or other.buffer is term.buffer:
        return
    is_changed = any(flow.is_written(v, matmul.position, reader.position - 1) for v in matmul.reads)
    if not is_changed and all(v == reader.out or not v.overlaps(reader.out) for v in matmul.reads):
        reader.kernel += "_product"
        flow.remove(matmul)
        flow.change(reader, reader.writes, [other, *matmul.reads])
