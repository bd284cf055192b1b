"""Writes a policy as one ONNX file that needs nothing of fastrl."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.errors import UsageError, require
from fastrl.exporting.onnx_check import in_float32, narrowed, require_agreement, state_names
from fastrl.files import written_whole
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.policy import Policy
from fastrl.nets.recall import Recall, Recalled
from fastrl.spec import ActionPart, DiscreteActions
from fastrl.version import __version__

FORMAT = 1
OPSET = 18  # Fixed, so that a newer torch does not ask for a newer runtime.


class StandalonePolicy(nn.Module):
    """All that `Policy.act` computes, as tensor operations that can be traced.

    Raw observations, one tensor for each of `keys` -> deterministic actions for the env, one
    tensor for each of `parts`. With memory, the state comes last on both sides.
    """

    def __init__(self, policy: Policy, *, float32: bool = False) -> None:
        super().__init__()
        self.policy = policy
        self.keys = list(policy.spec.zeros())
        self.parts = nn.ModuleList(
            _EnvActions(part, float32) for part in policy.spec.parts_or_whole()
        )
        self.eval()

    def forward(self, fields: list[Tensor]) -> list[Tensor]:
        obs = dict(zip(self.keys, fields, strict=False))
        recall = Recall(fields[-1].unsqueeze(1)) if self.policy.has_memory else None
        action = self.policy(Recalled(obs, recall) if recall else obs).sample(None)[0]
        return [
            *(part(action) for part in self.parts),
            *(recall.reached.values() if recall else ()),
        ]


class _EnvActions(nn.Module):
    """A row as learners see it -> one part of it, in the env's units, shape and dtype."""

    slope: Tensor
    offset: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, part: ActionPart, float32: bool) -> None:
        super().__init__()
        self.columns = part.columns
        self.actions = actions = part.actions
        dtype = "float64" if np.dtype(actions.dtype) == np.longdouble else actions.dtype
        self.dtype: torch.dtype = getattr(torch, narrowed(dtype) if float32 else dtype)
        if isinstance(actions, DiscreteActions):
            self.register_buffer("offset", torch.tensor(actions.starts))
        else:
            offset, slope = ActionMapping(actions).offset_and_slope()
            low, high = actions.float32_bounds() if float32 else (actions.low, actions.high)
            parts = {"offset": offset, "slope": slope, "low": low, "high": high}
            for name, values in parts.items():
                wide = torch.tensor(values, dtype=torch.float64)
                self.register_buffer(name, wide.float() if float32 else wide)

    def forward(self, row: Tensor) -> Tensor:
        action = row[:, self.columns]
        if isinstance(self.actions, DiscreteActions):
            action = action.long() + self.offset
        else:
            action = self.offset + self.slope * action.to(self.slope.dtype)
            action = action.maximum(self.low).minimum(self.high)
        return action.reshape(action.shape[0], *self.actions.shape).to(self.dtype)


def write_onnx(path: Path, policy: Policy, *, float32: bool = False) -> None:
    """The file is put in place only once onnxruntime has acted as the policy does."""
    for library in "onnx", "onnxscript", "onnxruntime":
        require(library)
    with written_whole(path) as file:
        model = _traced(policy, float32)
        if float32:
            _require_no_float64(model.graph)
        _name_values(model.graph, policy)
        model.producer_name, model.producer_version = "fastrl", __version__
        # JSON has no infinity, and other languages' parsers hold to that.
        spec = json.loads(json.dumps(policy.spec.to_json()), parse_constant=lambda _: None)
        memory = {"state": state_names(policy)} if policy.has_memory else {}
        model.metadata_props["fastrl"] = json.dumps({"format": FORMAT, "spec": spec} | memory)
        content = require("onnxscript").ir.to_proto(model).SerializeToString()
        require_agreement(content, policy, float32=float32)
        file.write(content)


def _require_no_float64(graph: Any) -> None:
    values = *graph.initializers.values(), *(v for n in graph.all_nodes() for v in n.outputs)
    if any(value.dtype == require("onnxscript").ir.DataType.DOUBLE for value in values):
        raise UsageError("the policy's encoder computes in float64, which --float32 rules out")


def _traced(policy: Policy, float32: bool) -> Any:
    # Tracing takes a batch of 1 for a constant.
    blanks = policy.spec.zeros(2)
    example = list(map(torch.from_numpy, (in_float32(blanks) if float32 else blanks).values()))
    example += [torch.from_numpy(policy.initial_state(2))] if policy.has_memory else []
    batch = torch.export.Dim.DYNAMIC
    try:
        with _quiet():
            program = torch.onnx.export(
                StandalonePolicy(policy, float32=float32),
                (example,),
                dynamic_shapes=([{0: batch}] * len(example),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
        raise UsageError(
            "torch cannot turn this policy into ONNX. An encoder must leave the batch size open "
            "(x.shape[0], not len(x)), not branch on its values, and use only operations that "
            f"ONNX has.\n{cause}"
        ) from error
    assert program is not None
    return program.model


def _name_values(graph: Any, policy: Policy) -> None:
    """Any text may be a key, so the graph's other values make way."""
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    graph.metadata_props.clear()
    spec, state = policy.spec, state_names(policy)
    names = [*spec.zeros(), *state[:1]]  # Of the inputs, and then the outputs.
    for part in spec.parts_or_whole():
        output = ".".join(map(str, ("action", *part.path)))
        while output in names:
            output += "_"
        names.append(output)
    names += state[1:]
    inner = [*graph.initializers.values(), *(v for n in graph.all_nodes() for v in n.outputs)]
    taken = {*names, *(value.name for value in inner)}
    for value in inner:
        if (name := value.name) in names:
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
        value.shape = require("onnxscript").ir.Shape(["batch", *value.shape[1:]])


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
