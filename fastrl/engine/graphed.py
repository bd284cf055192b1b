"""Acting on a GPU, where launching a small network's operations takes longer than running them."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.cuda.placement import OnDevice
from fastrl.engine.capture import CaptureError, capture, require_on
from fastrl.engine.compiler import Graph, unfused
from fastrl.engine.forward import ForwardPass, Network, given_inputs
from fastrl.engine.internals import MissingInternalError
from fastrl.errors import first_line
from fastrl.spec import Array

logger = logging.getLogger(__name__)


class _Recorded(NamedTuple):
    graph: Graph
    # Each tensor on the GPU, with its stage in pinned memory.
    inputs: list[tuple[Tensor, Tensor]]
    outputs: list[tuple[Tensor, Tensor]]


class GraphedPass:
    """As `ForwardPass`, from arrays to arrays by way of a GPU, for which each call waits once.

    Only `prepare` records a CUDA graph, since no other thread may use the GPU meanwhile. That graph
    also serves fewer rows. Any other call runs eagerly.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], network: Network, name: str
    ) -> None:
        assert isinstance(network.place, OnDevice)
        self._function, self._name = function, name
        self._place, self._may_record = network.place, network.may_record
        self._recorded: _Recorded | None = None

    def pad_batches(self) -> None:
        """It always does."""

    def prepare(self, obs: dict[str, Array], *more: Array | None) -> None:
        if not self._may_record:
            return
        place, inputs = self._place, list(map(self._place.tensor, given_inputs(obs, more)))
        try:
            captured = capture(lambda: self._call(obs, inputs), keep_result=True)
            require_on(place.device, captured)
        except (CaptureError, MissingInternalError) as error:
            self._do_without(error)
            return
        step = unfused(captured)
        graph = Graph(place.gpu, captured, step, step, on_failure=self._do_without)
        graph.record()
        sides = (
            [(x, place.pinned_like(x).copy_(x)) for x in side] for side in (inputs, captured.result)
        )
        self._recorded = _Recorded(graph, *sides)

    def run(self, obs: dict[str, Array], *more: Array | None) -> list[Array]:
        """Those of `more` that are None are left out."""
        place, recorded, given = self._place, self._recorded, given_inputs(obs, more)
        rows = len(given[0])
        if not recorded or len(given) != len(recorded.inputs) or rows > len(recorded.inputs[0][0]):
            return list(map(place.read, self._call(obs, list(map(place.tensor, given)))))
        for values, (tensor, stage) in zip(given, recorded.inputs, strict=True):
            stage.numpy()[:rows] = values  # The spare rows keep earlier, valid observations.
            tensor.copy_(stage, non_blocking=True)
        recorded.graph()
        stages = [stage.copy_(tensor, non_blocking=True) for tensor, stage in recorded.outputs]
        place.gpu.mark()()
        return [stage.numpy()[:rows].copy() for stage in stages]

    @torch.no_grad()
    def _call(self, obs: dict[str, Array], inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._function(dict(zip(obs, inputs, strict=False)), *inputs[len(obs) :])

    def _do_without(self, error: Exception) -> None:
        reason = first_line(error)
        logger.warning(
            "%s runs without a CUDA graph, which is slower, because %s.", self._name, reason
        )


def pass_on_arrays(
    function: Callable[..., Sequence[Tensor]], network: Network, name: str
) -> ForwardPass | GraphedPass:
    """The kind that takes and gives arrays, wherever the network is."""
    return (ForwardPass if network.place.is_host else GraphedPass)(function, network, name)
