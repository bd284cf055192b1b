"""`compile_step`: the native executor for a step of someone's own training script."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastrl.engine import internals
from fastrl.engine.capture import CaptureError, is_recording
from fastrl.engine.native.plan import Plan
from fastrl.engine.script_state import Assumptions, ScriptState
from fastrl.engine.views import mapped
from fastrl.errors import UsageError

ResultT = TypeVar("ResultT")

_MOST_PLANS = 32


def compile_step(step: Callable[..., ResultT]) -> "CompiledStep[ResultT]":
    """Turns a training step of your own into one native call on the CPU.

    For each combination of argument shapes, dtypes and Python values, the first call runs eagerly,
    so that optimizers can create their state, and the second is recorded. See docs/compiling.md for
    the rules.

    Args:
        step: A function that takes tensors or arrays, alone or in lists, tuples and dicts, and may
            return tensors in the same way.

    Returns:
        A function that does what `step` does.

    Raises:
        UsageError: If `step` is not callable.
    """
    if not callable(step):
        raise UsageError(f"compile_step takes a function, not {type(step).__name__}")
    return CompiledStep(step)


class CompiledStep(Generic[ResultT]):
    def __init__(self, step: Callable[..., ResultT]) -> None:
        update_wrapper(self, step, updated=())
        self._step = step
        self._state = ScriptState()
        self._recordings: dict[Hashable, list[_Recording]] = {}
        self._latest: _Recording | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> "Self | CompiledStep[ResultT]":
        """As a method, it has plans of its own for each object."""
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, CompiledStep(MethodType(self._step, instance)))

    def __call__(self, *args: Any, **kwargs: Any) -> ResultT:
        if is_recording():  # It becomes part of the step that calls it.
            return self._step(*args, **kwargs)
        tensors: list[Tensor] = []
        signature = _signature((args, kwargs), tensors), torch.is_grad_enabled()
        step = partial(_call_with, self._step, (args, kwargs))
        if (known := self._recordings.get(signature)) is None:
            self._require_room()
            with self._state.noting():
                result = step(tensors)
            _require_plain(result)
            self._recordings[signature] = []
            return mapped(Tensor, lambda tensor: tensor.detach().clone(), result)
        self._latest = next((each for each in known if each.holds()), None)
        if self._latest is None:
            known[:] = [each for each in known if each.plan.is_current]
            self._require_room()
            try:
                name = getattr(self._step, "__name__", "The step")
                self._latest = _Recording(step, name, tensors, self._state)
            except (CaptureError, internals.MissingInternalError) as error:
                raise UsageError(f"the step cannot be compiled, because {error}") from error
            known.append(self._latest)
        return self._latest(tensors)

    def report(self) -> str:
        """What each part of the latest call costs, and which parts call torch."""
        if self._latest is None or not self._latest.plan.is_current:
            raise UsageError("the step has no plan to report on; call it once more")
        return self._latest.plan.report()

    def _require_room(self) -> None:
        if sum(len(each) or 1 for each in self._recordings.values()) >= _MOST_PLANS:
            raise UsageError(
                f"the step needs over {_MOST_PLANS} plans, so something changes at every call: "
                "a shape (pad the batches), a Python number (pass such numbers as tensors), or an "
                "optimizer's setting (only the learning rate may, and only in Adam, AdamW, SGD "
                "and Adagrad)"
            )


class _Recording:
    """One plan, with the way into it and out of it."""

    _assumed: Assumptions

    def __init__(
        self,
        step: Callable[[list[Tensor]], Any],
        name: str,
        tensors: list[Tensor],
        state: ScriptState,
    ) -> None:
        with torch.inference_mode(False):
            self._inputs = inputs = [tensor.detach().clone() for tensor in tensors]
        self._written: list[int] = []

        def recorded() -> Any:
            # On copies, which cost nothing in the plan, so that keeping an argument is seen.
            copies = [each.clone() for each in inputs]
            with state.recording() as self._assumed:
                result = step(copies)
            self._written = [n for n, each in enumerate(copies) if internals.was_changed(each)]
            return result, [copies[n] for n in self._written], self._assumed.pop_new_gradients()

        self.plan = Plan(recorded, name, keep_result=True)
        self._assumed.bind(self.plan)

    def holds(self) -> bool:
        return self._assumed.hold() and self.plan.is_current

    def __call__(self, tensors: list[Tensor]) -> Any:
        for own, theirs in zip(self._inputs, tensors, strict=True):
            own.copy_(theirs)
        self._assumed.enter()
        self.plan.run_unchecked()
        result, written, gradients = self.plan.result
        self._assumed.leave(gradients)
        for n, changed in zip(self._written, written, strict=True):
            tensors[n].copy_(changed)
        return mapped(Tensor, Tensor.clone, result)


def _signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """All that a plan takes for fixed in these arguments. Their tensors are added to `tensors`."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        can_share = array.flags.writeable and min(array.strides, default=0) >= 0
        value = torch.from_numpy(array if can_share else array.copy())
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise UsageError("a step's arguments are copied, so they cannot require gradients")
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if isinstance(value, dict):
        return dict, *((key, _signature(item, tensors)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *(_signature(item, tensors) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return type(value).__name__, value
    raise UsageError(
        "a step takes tensors, arrays, numbers and text, alone or in lists, tuples and dicts, "
        f"not {type(value).__name__}"
    )


def _require_plain(result: Any) -> None:
    """Any other object would keep the tensors that it had when the step was recorded."""
    if isinstance(result, dict | list | tuple):
        for item in result.values() if isinstance(result, dict) else result:
            _require_plain(item)
    elif not (result is None or isinstance(result, Tensor | bool | int | float | str)):
        raise UsageError(
            f"the step returns a {type(result).__name__}; return tensors, alone or in lists, "
            "tuples and dicts"
        )


def _call_with(step: Callable[..., Any], arguments: Any, tensors: list[Tensor]) -> Any:
    kinds: Any = Tensor | np.ndarray | np.generic
    remaining: Iterator[Tensor] = iter(tensors)
    args, kwargs = mapped(kinds, lambda _: next(remaining), arguments)
    return step(*args, **kwargs)
