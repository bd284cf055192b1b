"""Writes a policy as one C99 header, which needs only math.h and allocates nothing."""

import itertools
import json
import re
import textwrap
from pathlib import Path
from string import Template
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.errors import UsageError
from fastrl.exporting.c_kernels import KERNELS
from fastrl.files import written_whole
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.blocks import DenseBlock
from fastrl.nets.encoders import UserEncoder
from fastrl.nets.heads import AtomsHead, DeterministicHead, SquashedGaussianHead
from fastrl.nets.memory import Memory
from fastrl.nets.normalizer import LIMIT
from fastrl.nets.policy import Policy
from fastrl.spec import BoxActions, DiscreteActions, MixedActions
from fastrl.version import __version__

MAX_NUMBERS = 20_000_000  # Compilers need gigabytes for more.
_WHOLE_FLOATS = 2**24  # Beyond this, a float cannot hold every integer.


def is_header(path: Path) -> bool:
    return path.suffix.lower() == ".h"


def write_header(path: Path, policy: Policy) -> None:
    """Its names begin with the file's, so that a program can include several."""
    _require_supported(policy)
    prefix = re.sub(r"[^a-z0-9]+", "_", path.stem.lower()).strip("_")
    prefix = prefix if prefix[:1].isalpha() else f"policy_{prefix}".rstrip("_")
    with written_whole(path) as file:
        file.write(_Header(policy, prefix).text().encode("ascii"))


def _require_supported(policy: Policy) -> None:
    spec, encoder, key = policy.spec, policy.trunk.encoder, policy.architecture.candidates
    listings: list[Any] = [*spec.fields.values(), *filter(None, [spec.choices])]
    ends = [
        abs(x) + size for each in listings for x, size in zip(each.starts, each.sizes, strict=True)
    ]
    numbers = sum(each.numel() for each in policy.parameters())
    obstacles = {
        f"the image {', '.join(map(repr, spec.keys_of('image')))}": spec.keys_of("image"),
        f"your own encoder, {type(getattr(encoder, 'module', None)).__name__}": isinstance(
            encoder, UserEncoder
        ),
        f"the scorer of the candidates {key!r}": key is not None,
        f"discrete values beyond {_WHOLE_FLOATS:,}": max(ends, default=0) > _WHOLE_FLOATS,
        f"{numbers:,} weights, where the limit is {MAX_NUMBERS:,}": numbers > MAX_NUMBERS,
    }
    if found := [what for what, applies in obstacles.items() if applies]:
        raise UsageError(f"a C header cannot hold {' or '.join(found)}; export to .onnx instead")


class _Header:
    """Each stage appends statements. The features are `_width` numbers in the array `_here`."""

    def __init__(self, policy: Policy, prefix: str) -> None:
        self._policy, self._spec, self._prefix = policy, policy.spec, prefix
        self._constants: list[str] = []
        self._statements: list[str] = []
        self._kernels: set[str] = set()
        self._scratch = {"a": 0}  # The size of each array on the stack.
        self._here, self._width = "a", 0
        sizes = [self._spec.size_of(key) for key in self._spec.fields]
        self._offsets = dict(
            zip(self._spec.fields, itertools.accumulate([0, *sizes]), strict=False)
        )
        self._obs_size = sum(sizes)
        self._inputs()
        self._trunk()
        self._head()

    def text(self) -> str:
        spec, memory, name = self._spec, self._policy.trunk.memory, self._prefix
        sizes = {"OBS": self._obs_size, "ACTION": spec.actions.width}
        parameters = ["const float *obs"]
        notes = ["obs: the raw observation, with each part flat and its history oldest first."]
        notes += [
            f"  From {at}: {_quoted(key)}, {list(spec.shape_of(key))}."
            for key, at in self._offsets.items()
        ]
        if spec.choices and spec.masked:
            sizes["MASK"] = sum(spec.choices.sizes)
            parameters.append("const unsigned char *mask")
            notes.append("mask: not 0 for each legal value of each choice. Each needs one.")
        if memory is not None:
            sizes["STATE"] = memory.state_size
            parameters.append("float *state")
            notes.append("state: zeros at an episode's start. Each call moves it on.")
        is_discrete = isinstance(spec.actions, DiscreteActions)
        parameters.append("long *action" if is_discrete else "float *action")
        notes.append("action: gets the deterministic action, flat, as the env accepts it.")
        notes += [
            f"  From {part.first_column}: {_quoted(part.path)}, {list(part.actions.shape)}."
            for part in spec.action_parts
        ]
        arrays = ", ".join(f"{array}[{size}]" for array, size in self._scratch.items())
        stack = f"{4 * sum(self._scratch.values()):,}"
        return "\n".join(
            [
                f"/* A policy from fastrl {__version__}. {name}_act checks none of its arguments,",
                f" * and keeps {stack} bytes of arrays on the stack. */",
                f"#ifndef {name.upper()}_FASTRL_H\n#define {name.upper()}_FASTRL_H\n",
                "#include <math.h>\n",
                *(f"#define {name.upper()}_{part}_SIZE {size}" for part, size in sizes.items()),
                *(
                    Template(code).substitute(p=name)
                    for k, code in KERNELS.items()
                    if k in self._kernels
                ),
                *self._constants,
                "/* " + "\n * ".join(notes) + " */",
                f"static inline void {name}_act({', '.join(parameters)}) {{",
                f"  float {arrays};",
                *(f"  {statement}" for statement in self._statements),
                "}\n\n#endif\n",
            ]
        )

    def _inputs(self) -> None:
        """In the order of `Inputs.forward`."""
        inputs, spec = self._policy.inputs, self._spec
        for key in inputs.vector_keys:
            self._call(
                "copy",
                f"obs + {self._offsets[key]}",
                spec.size_of(key),
                self._next(spec.size_of(key)),
            )
        if (normalizer := inputs.normalizer) is not None:
            mean, scale = (
                self._array("mean", normalizer.mean),
                self._array("scale", normalizer.scale),
            )
            self._call("standardise", "a", self._width, mean, scale, _literal(LIMIT))
        for key in *inputs.code_keys, *inputs.category_keys:
            field, at = spec.fields[key], self._offsets[key]
            choices = list(zip(field.starts, field.sizes, strict=True)) * spec.history
            if key in inputs.code_keys:
                choices = [(0, len(inputs.code_values))] * spec.size_of(key)
            for (start, size), alike in itertools.groupby(choices):
                count = len(list(alike))
                self._call("one_hot", f"obs + {at}", count, start, size, self._next(count * size))
                at += count

    def _trunk(self) -> None:
        """In the order of `Trunk.forward`."""
        trunk = self._policy.trunk
        blocks = [cast(DenseBlock, each) for each in trunk.layers]
        for block in blocks[: trunk.early_layers]:
            self._block(block)
        if trunk.memory is not None:
            self._memory(trunk.memory, adds_input=bool(trunk.skips_memory))
        if trunk.input_norm is not None:
            self._norm(trunk.input_norm)
        for block in blocks[trunk.early_layers :]:
            self._block(block)

    def _block(self, block: DenseBlock) -> None:
        before = self._here
        self._dense(block.weight, block.bias)
        if block.norm is not None:
            self._norm(block.norm)
        self._call(self._policy.architecture.activation, self._here, self._width)
        if block.adds_input:
            self._call("add", before, self._width, self._here)

    def _norm(self, norm: Any) -> None:
        if isinstance(norm, nn.LayerNorm):
            self._call("layer_norm", self._here, self._width, _literal(norm.eps))
            slope, offset = norm.weight, norm.bias
        else:
            slope = norm.weight * (norm.running_var + norm.eps).rsqrt()
            offset = norm.bias - norm.running_mean * slope
        arrays = self._array("slope", slope), self._array("offset", offset)
        self._call("affine", self._here, self._width, *arrays)

    def _memory(self, memory: Memory, *, adds_input: bool) -> None:
        gates, weight = memory.from_input.out_features, memory.recurrent_weight.T
        self._scratch |= {"from_input": gates, "from_output": gates}
        layer = memory.from_input
        arrays = self._array("weight", layer.weight), self._array("bias", layer.bias)
        self._call("dense", self._here, self._width, *arrays, gates, "from_input")
        self._call(
            "dense", "state", memory.size, self._array("weight", weight), 0, gates, "from_output"
        )
        self._call(
            self._policy.architecture.memory, "from_input", "from_output", memory.size, "state"
        )
        self._resize(self._here, memory.size)
        self._call("add" if adds_input else "copy", "state", memory.size, self._here)

    def _head(self) -> None:
        head, spec = self._policy.head, self._spec
        features, width = self._here, self._width
        mask, choices = "mask" if spec.masked else "0", spec.choices
        if isinstance(head, SquashedGaussianHead):  # The other half are standard deviations.
            self._dense(head.output.weight.chunk(2)[0], head.output.bias.chunk(2)[0])
        else:
            self._dense(head.output.weight, head.output.bias)
        if isinstance(head, SquashedGaussianHead | DeterministicHead):
            self._call("tanh", self._here, self._width)
        # Without atoms, dueling shifts all of a state's values alike, which changes no choice.
        if isinstance(head, AtomsHead):
            self._expected_returns(head, features, width, mask)
        for index, at in enumerate(choices.offsets if choices else ()):
            assert choices
            own = f"{self._here} + {at}", choices.sizes[index], f"mask + {at}" if spec.masked else 0
            best = f"{choices.starts[index]}L + {self._named('best')}({', '.join(map(str, own))})"
            cast_to = "(float)" if isinstance(spec.actions, MixedActions) else ""
            self._statements.append(f"action[{index}] = {cast_to}({best});")
        box = spec.actions.box if isinstance(spec.actions, MixedActions) else spec.actions
        if isinstance(box, BoxActions):
            self._real_numbers(box, sum(choices.sizes) if choices else 0)

    def _expected_returns(self, head: AtomsHead, features: str, width: int, mask: str) -> None:
        sizes = sum(head.sizes), head.per_action
        if (layer := head.state_value) is not None:
            self._scratch["value"] = head.per_action
            arrays = self._array("weight", layer.weight), self._array("bias", layer.bias)
            self._call("dense", features, width, *arrays, head.per_action, "value")
            self._call("duel", self._here, *sizes, "value", mask)
        self._call("expect", self._here, *sizes, self._array("atoms", head.atoms))

    def _real_numbers(self, box: BoxActions, first: int) -> None:
        offset, slope = ActionMapping(box).offset_and_slope()
        out, largest = f"action + {self._spec.actions.width - box.width}", np.finfo(np.float32).max
        low, high = (bound.clip(-largest, largest) for bound in box.float32_bounds())
        self._call("copy", f"{self._here} + {first}", box.width, out)
        self._call(
            "affine", out, box.width, self._array("slope", slope), self._array("offset", offset)
        )
        self._call("clip", out, box.width, self._array("low", low), self._array("high", high))

    def _dense(self, weight: Tensor, bias: Tensor | None) -> None:
        source, inputs = self._here, self._width
        self._resize("b" if source == "a" else "a", len(weight))
        arrays = self._array("weight", weight), 0 if bias is None else self._array("bias", bias)
        self._call("dense", source, inputs, *arrays, self._width, self._here)

    def _next(self, count: int) -> str:
        """Makes room for more inputs, and says where."""
        self._resize("a", self._width + count)
        return f"a + {self._width - count}"

    def _resize(self, array: str, width: int) -> None:
        self._here, self._width = array, width
        self._scratch[array] = max(self._scratch.get(array, 0), width)

    def _call(self, kernel: str, *arguments: object) -> None:
        self._statements.append(f"{self._named(kernel)}({', '.join(map(str, arguments))});")

    def _named(self, kernel: str) -> str:
        self._kernels.add(kernel)
        return f"{self._prefix}_{kernel}"

    def _array(self, role: str, values: Any) -> str:
        name = f"{self._prefix}_{role}_{len(self._constants)}"
        numbers = list(map(_literal, torch.as_tensor(values).detach().float().flatten().tolist()))
        rows = (", ".join(numbers[at : at + 6]) for at in range(0, len(numbers), 6))
        body = textwrap.indent(",\n".join(rows), "  ")
        self._constants.append(f"static const float {name}[{len(numbers)}] = {{\n{body}\n}};\n")
        return name


def _literal(number: float) -> str:
    return f"{number:.8e}f"


def _quoted(text: object) -> str:
    """Any text may be a key. This one cannot end a comment, begin one, or be a trigraph."""
    return json.dumps(text).replace("*", "\\u002a").replace("??", "?\\u003f")
