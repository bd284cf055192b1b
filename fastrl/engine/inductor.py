"""Drives torch's compiler. Importing this takes seconds, so a start from the cache does not."""

import copy
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import fx
from torch._inductor import codecache, config, ir, lowering
from torch._inductor.package.package import package_aoti

from fastrl.engine.binaries import expose_native_kernels, write_library
from fastrl.engine.capture import Capture
from fastrl.engine.convolutions import (
    filter_gradient,
    filter_gradient_shape,
    interleave_frames_as_words,
    use_native_filter_gradients,
)
from fastrl.engine.rewrites import compute_scalars_once, product, stored, use_native_products
from fastrl.engine.widening import has_faster_bf16, widen_dense_layers

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # No pool of worker processes outlives the compile.
    "cpp.min_chunk_size": 8192,  # A shorter loop is done before another thread could start.
    # Each of the rest takes seconds and does nothing for an update.
    "cpp.vec_isa_ok": True,
    "pattern_matcher": False,
    "size_asserts": False,
    "aot_inductor.enable_line_tables": False,
}
_SOURCES_ONLY = {"aot_inductor.package_cpp_only": True, "aot_inductor.precompile_headers": False}
_LOOPS_START = "#include <torch/csrc/inductor/cpp_prefix.h>"  # They run to the end of the file.
_RUN_IMPL = re.compile(
    r"^void AOTInductorModel::run_impl\(.*?^} // AOTInductorModel::run_impl", re.M | re.S
)
_LOOP_CALL = re.compile(r"^( +)(cpp_fused\w*)\(", re.M)
# These make views and buffers, or are noted by the shim. Any other call would be lost in a replay.
_REPLAYABLE = re.compile(
    r"CallLoop|aoti_torch_fastrl_\w+|aoti_torch_empty_strided|AOTI_TORCH_ERROR_CODE_CHECK|buf\d+"
    r"|reinterpret_tensor_wrapper|wrap_with_raii_handle_if_needed|data_ptr|reset|move|clear"
    r"|run_impl|__check_inputs_outputs|steal_from_raw_handles_to_raii_handles|get"
)


def compile_just_in_time(captured: Capture) -> Callable[[], Any]:
    """The first call compiles."""
    # On a GPU, Inductor keeps its checks of cuDNN's strides, which a graph's replay skips anyway.
    options = _known(_OPTIONS if captured.inputs[0].is_cpu else {"compile_threads": 1})
    compiled = torch.compile(captured.graph, fullgraph=True, dynamic=False, options=options)
    return partial(compiled, *captured.inputs)


def build_package(captured: Capture, file: Path) -> None:
    """Torch's own package, with its own kernels."""
    with file.open("w+b") as stream:
        package_aoti(stream, _generate(copy.deepcopy(captured.graph), captured, {}))


def build_library(captured: Capture, file: Path) -> None:
    """The same generated code with fastrl's matrix product, hosted by shim.h."""
    _register_lowerings()
    graph = copy.deepcopy(captured.graph)
    if has_faster_bf16():
        use_native_filter_gradients(graph, [torch.float32])
    else:
        widen_dense_layers(graph)
        use_native_filter_gradients(graph, [torch.float32, torch.bfloat16])
    interleave_frames_as_words(graph)
    use_native_products(graph)
    compute_scalars_once(graph)
    files = _generate(graph, captured, _SOURCES_ONLY)
    wrapper = "".join(Path(name).read_text() for name in files if name.endswith(".wrapper.cpp"))
    body = _RUN_IMPL.search(wrapper)
    if body is None or "proxy_executor," in body[0] or "constants_->" in body[0]:
        raise RuntimeError("the update needs parts of torch's own runtime")
    steps = _LOOP_CALL.sub(r"\1CallLoop(\2, ", body[0])
    source = [
        _LOOPS_START + wrapper.partition(_LOOPS_START)[2],
        f"#define FASTRL_THREADS {torch.get_num_threads()}",
        f"#define FASTRL_REPLAYS {int(_can_replay(steps))}",
        Path(__file__).with_name("shim.h").read_text(),
        *re.findall(r"^CACHE_TORCH_.*", wrapper, re.MULTILINE),
        f"namespace torch::aot_inductor {{\n{steps}\n}}",
    ]
    expose_native_kernels()
    try:
        library: Any = _LibraryBuilder.load("\n".join(source))
    except OSError as error:
        raise RuntimeError(error) from error
    write_library(Path(library._name), file)


def _can_replay(code: str) -> bool:
    calls = re.findall(r"(\w+)\(", re.sub(r"//.*", "", code))
    return all(map(_REPLAYABLE.fullmatch, calls))


class _LibraryBuilder(codecache.CppCodeCache):
    """Compiles with Inductor's flags and its precompiled header."""

    cpp_compile_command_flags = {"include_pytorch": True}  # noqa: RUF012

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str | None:
        return codecache._get_cpp_prefix_header(device)


def _generate(graph: fx.GraphModule, captured: Capture, options: dict[str, Any]) -> Any:
    """The paths of the files that AOTInductor makes."""
    options = _known(_OPTIONS) | {"aot_inductor.package": True} | options
    return torch._inductor.aot_compile(graph, tuple(captured.inputs), options=options)


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """These options only tune, so a torch that lacks one can do without."""
    known = config.get_config_copy()
    return {name: value for name, value in options.items() if name in known}


@cache
def _register_lowerings() -> None:
    lowering.register_lowering(product, type_promotion_kind=None)(_lower_product)
    lowering.register_lowering(stored, type_promotion_kind=None)(_lower_stored)
    lowering.register_lowering(filter_gradient, type_promotion_kind=None)(_lower_filter_gradient)


def _lower_stored(value: Any) -> Any:
    value.realize()
    return lowering.clone(value)


def _lower_product(
    left: Any, right: Any, bias: Any, activated: Any, activation: int, bf16: bool
) -> Any:
    kernel: Any = ir.ExternKernel
    inputs = [kernel.realize_input(left), kernel.realize_input(right)]
    name = "product"
    for role, extra in ("forward", bias), ("backward", activated):
        if extra is not None:
            name = role
            inputs.append(kernel.require_contiguous(kernel.realize_input(extra)))
    size = left.get_size()[0] * right.get_size()[1]
    return _call_shim(name, [size], inputs, [activation, int(bf16)])


def _lower_filter_gradient(images: Any, gradient: Any, window: int, stride: int) -> Any:
    inputs = [_densely_channels_last(each) for each in (images, gradient)]
    shape = filter_gradient_shape(images.get_size()[1], gradient.get_size()[1], window)
    bf16 = images.get_dtype() == torch.bfloat16
    return _call_shim("filter_gradient", shape, inputs, [window, stride, int(bf16)])


def _densely_channels_last(value: Any) -> Any:
    """`require_channels_last` asks only for an order of strides, which a crop has too."""
    kernel: Any = ir.ExternKernel
    strides = ir.FlexibleLayout.stride_ordered(value.get_size(), ir.NHWC_STRIDE_ORDER)
    return kernel.require_exact_strides(kernel.realize_input(value), strides)


def _call_shim(name: str, shape: list[Any], inputs: list[Any], numbers: list[int]) -> Any:
    """Its float32 result goes where Inductor plans it."""
    layout = ir.FlexibleLayout(torch.device("cpu"), torch.float32, shape)
    name = f"aoti_torch_fastrl_{name}"
    call = ir.ExternKernelOut(
        layout, inputs, numbers, python_kernel_name=name, cpp_kernel_name=name
    )
    return ir.TensorBox.create(call)
