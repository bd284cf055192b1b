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
from fastrl.engine.rewrites import compute_scalars_once, product, stored, use_native_products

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
    use_native_products(graph)
    compute_scalars_once(graph)
    files = _generate(graph, captured, _SOURCES_ONLY)
    wrapper = "".join(Path(name).read_text() for name in files if name.endswith(".wrapper.cpp"))
    body = _RUN_IMPL.search(wrapper)
    if body is None or "proxy_executor," in body[0] or "constants_->" in body[0]:
        raise RuntimeError("the update needs parts of torch's own runtime")
    source = [
        _LOOPS_START + wrapper.partition(_LOOPS_START)[2],
        f"#define FASTRL_THREADS {torch.get_num_threads()}",
        Path(__file__).with_name("shim.h").read_text(),
        *re.findall(r"^CACHE_TORCH_.*", wrapper, re.MULTILINE),
        f"namespace torch::aot_inductor {{\n{body[0]}\n}}",
    ]
    expose_native_kernels()
    try:
        library: Any = _LibraryBuilder.load("\n".join(source))
    except OSError as error:
        raise RuntimeError(error) from error
    write_library(Path(library._name), file)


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


def _lower_stored(value: Any) -> Any:
    value.realize()
    return lowering.clone(value)


def _lower_product(left: Any, right: Any, bias: Any, activated: Any, activation: int) -> Any:
    """A call into the shim, whose result goes where Inductor plans it."""
    kernel: Any = ir.ExternKernel
    inputs = [kernel.realize_input(left), kernel.realize_input(right)]
    name = "product"
    for role, extra in ("forward", bias), ("backward", activated):
        if extra is not None:
            name = role
            inputs.append(kernel.require_contiguous(kernel.realize_input(extra)))
    size = left.get_size()[0] * right.get_size()[1]
    layout = ir.FlexibleLayout(left.get_device(), torch.float32, [size])
    name = f"aoti_torch_fastrl_{name}"
    call = ir.ExternKernelOut(
        layout, inputs, [activation], python_kernel_name=name, cpp_kernel_name=name
    )
    return ir.TensorBox.create(call)
