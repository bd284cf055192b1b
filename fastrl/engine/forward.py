"""Runs a network without gradients, as acting does, on batches that arrive as arrays."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastrl import _core
from fastrl.cuda.placement import Placement
from fastrl.engine.capture import CaptureError
from fastrl.engine.internals import MissingInternalError
from fastrl.engine.native.plan import Plan
from fastrl.spec import Array

logger = logging.getLogger(__name__)

_EXACT_SIZES = 4  # Further sizes, as async batches have, are padded to a few more.


class Network(Protocol):
    place: Placement
    may_record: bool


class _Planned(NamedTuple):
    plan: Plan
    inputs: list[Array]
    outputs: list[Array]


_Exchange: TypeAlias = Callable[[dict[str, Any], tuple[Any, ...]], list[Array] | None]


class ForwardPass:
    """Calls `function(obs, *more)`, which takes and gives tensors with one row for each sample.

    On the host it is planned for each size of batch on first use, and follows the weights from
    then on. It takes and gives the placement's operands. Only one thread may call at a time.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        network: Network,
        name: str,
        *,
        most_rows: int = sys.maxsize,
    ) -> None:
        """A batch of more than `most_rows` goes in pieces, which bounds the memory."""
        self._function = function
        self._place = network.place
        self._name = name
        self._most_rows = most_rows
        self._exact_sizes = _EXACT_SIZES
        self._is_eager = not (network.place.is_host and network.may_record)
        # Both are by rows and number of inputs. Several exchanges may share a padded plan.
        self._planned: dict[tuple[int, int], _Planned] = {}
        self._exchanges: dict[tuple[int, int], _Exchange] = {}
        self._latest: _Exchange = lambda obs, more: None

    def run(self, obs: dict[str, Any], *more: Any) -> list[Any]:
        """Those of `more` that are None are left out."""
        return self._latest(obs, more) or self._run_another(obs, [x for x in more if x is not None])

    def pad_batches(self) -> None:
        """Pads all sizes, so that no result depends on which sizes this process met first."""
        self._exact_sizes = 0

    def prepare(self, obs: dict[str, Any], *more: Any) -> None:
        """Plans for such a batch now, so that its first run takes no longer than the others."""
        given = given_inputs(obs, more)
        rows = len(given[0])
        for size in {min(rows, self._most_rows), rows % self._most_rows} - {0}:
            self._exchange_for(list(obs), [each[:size] for each in given])

    def _run_another(self, obs: dict[str, Any], more: list[Any]) -> list[Any]:
        given = [*obs.values(), *more]
        if len(given[0]) > self._most_rows:
            return self._in_pieces(obs, more)
        if (exchange := self._exchange_for(list(obs), given)) is None:
            return self._eagerly(obs, more)
        self._latest = exchange
        results = exchange({}, tuple(given)) or exchange({}, tuple(map(_in_plain_form, given)))
        if results is None:
            forms = ", ".join(f"{each.dtype} {list(each.shape)}" for each in given)
            raise ValueError(f"{self._name} was planned for other shapes or dtypes than {forms}")
        return results

    def _exchange_for(self, keys: list[str], given: list[Array]) -> _Exchange | None:
        rows, count = key = len(given[0]), len(given)
        if self._is_eager or key in self._exchanges:
            return self._exchanges.get(key)
        size = rows if len(self._planned) < self._exact_sizes else _padded(rows)
        if (size, count) not in self._planned:
            # The spare rows repeat real ones, since zeros need not be valid observations.
            inputs = [_in_plain_form(each[np.arange(size) % rows]) for each in given]
            try:
                self._planned[size, count] = self._record(keys, inputs)
            except (CaptureError, MissingInternalError) as error:
                logger.warning("%s runs eagerly, which is slower, because %s.", self._name, error)
                self._is_eager = True
                return None
        plan, *arrays = self._planned[size, count]
        inputs, outputs = ([each[:rows] for each in side] for side in arrays)
        return self._exchanges.setdefault(key, _core.exchange(inputs, plan.run, outputs))

    def _record(self, keys: list[str], inputs: list[Array]) -> _Planned:
        tensors, function = [torch.from_numpy(each) for each in inputs], self._function
        obs, more = dict(zip(keys, tensors, strict=False)), tensors[len(keys) :]

        @torch.no_grad()
        def step() -> Sequence[Tensor]:
            return function(obs, *more)

        name = f"{self._name} on {len(inputs[0]):,} rows"
        plan = Plan(step, name, keep_result=True, private=tensors)
        return _Planned(plan, inputs, [each.numpy() for each in plan.result])

    @torch.no_grad()
    def _eagerly(self, obs: dict[str, Any], more: Sequence[Any]) -> list[Any]:
        tensors = {key: torch.as_tensor(values) for key, values in obs.items()}
        results = self._function(tensors, *map(torch.as_tensor, more))
        return [self._place.operand(result) for result in results]

    def _in_pieces(self, obs: dict[str, Any], more: Sequence[Any]) -> list[Any]:
        pieces = []
        for start in range(0, len(next(iter(obs.values()))), self._most_rows):
            rows = slice(start, start + self._most_rows)
            part = {key: values[rows] for key, values in obs.items()}
            pieces.append(self.run(part, *(values[rows] for values in more)))
        return [self._place.concatenate(list(column)) for column in zip(*pieces, strict=True)]


def given_inputs(obs: dict[str, Any], more: Sequence[Any]) -> list[Any]:
    """The fields of `obs`, then those of `more` that are not None."""
    return [*obs.values(), *(each for each in more if each is not None)]


def _in_plain_form(array: Array) -> Array:
    """C-contiguous, and with the one dtype object that NumPy has for its kind and size."""
    return np.ascontiguousarray(array).view(array.dtype.str)


def _padded(rows: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that holds them."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= rows else power
