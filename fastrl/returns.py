"""Advantages and value targets for a rollout, from native kernels.

Every array is [T, N] (time, then environments) or [T], and all have one shape:

- `next_value[t]` is the value of the observation that step t led to. At a time limit that is the
  episode's final observation, not the next one's first. Where `terminated[t]`, it is ignored.
- `terminated` and `truncated` both end an episode, but only a termination stops bootstrapping.
- `valid` is False on rows that are not transitions, such as the step that an environment spends on
  a reset. Their results are 0, and what they hold, even NaN, changes no other result.

Results are float32 and carry no gradient. They are tensors if any array was a tensor, and NumPy
arrays otherwise. Contiguous float32 numbers and bool flags are read in place; others are converted.
If any array is on a GPU, all must be, and the kernel runs there, on torch's current stream.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fastrl import _core
from fastrl.cuda import find_torch_gpu
from fastrl.spec import Array

if TYPE_CHECKING:
    from fastrl.cuda.devices import Device

__all__ = ["gae", "n_step_returns", "vtrace"]

# A NumPy array, a tensor or a list. A union would make callers narrow every result.
Steps: TypeAlias = Any

_find_gpu = functools.cache(find_torch_gpu)  # Its checks take longer than a launch.
_NO_NUMBERS, _NO_FLAGS = np.zeros(0, np.float32), np.zeros(0, np.bool_)


def gae(
    reward: Steps,
    value: Steps,
    next_value: Steps,
    terminated: Steps,
    truncated: Steps,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
    valid: Steps | None = None,
) -> tuple[Steps, Steps]:
    """Generalised advantage estimation (Schulman et al. 2016).

    Args:
        reward, value, next_value, terminated, truncated, valid: [T, N] or [T] each.
        gamma, lam: The discount factor and GAE's lambda, each from 0 to 1.

    Returns:
        The advantage, and the target: `advantage + value`, which is the lambda-return.

    Raises:
        ValueError: If a shape differs or a setting is out of range.
        TypeError: If an array is not numeric.
    """
    if _core.need_no_conversion((reward, value, next_value), terminated, truncated, valid):
        return _core.gae(reward, value, next_value, terminated, truncated, valid, gamma, lam)
    numbers = {"reward": reward, "value": value, "next_value": next_value}
    return _convert_and_run(_core.gae, numbers, terminated, truncated, valid, gamma, lam)


def n_step_returns(
    reward: Steps,
    next_value: Steps,
    terminated: Steps,
    truncated: Steps,
    *,
    n: int,
    gamma: float = 0.99,
    valid: Steps | None = None,
) -> Steps:
    """The discounted sum of the next `n` rewards, plus the discounted value after them.

    A window stops early, and bootstraps there, at the end of its episode or of the rollout.

    Args:
        reward, next_value, terminated, truncated, valid: [T, N] or [T] each.
        n: The most steps in a window.
        gamma: The discount.

    Returns:
        The targets.

    Raises:
        ValueError: If a shape differs or a setting is out of range.
        TypeError: If an array is not numeric.
    """
    if _core.need_no_conversion((reward, next_value), terminated, truncated, valid):
        return _core.n_step_returns(reward, next_value, terminated, truncated, valid, n, gamma)
    numbers = {"reward": reward, "next_value": next_value}
    return _convert_and_run(_core.n_step_returns, numbers, terminated, truncated, valid, n, gamma)


def vtrace(
    reward: Steps,
    value: Steps,
    next_value: Steps,
    terminated: Steps,
    truncated: Steps,
    log_ratio: Steps,
    *,
    gamma: float = 0.99,
    lam: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    valid: Steps | None = None,
) -> tuple[Steps, Steps]:
    """V-trace (Espeholt et al. 2018), for off-policy rollouts. With ratios of 1, it is `gae`.

    Args:
        reward, value, next_value, terminated, truncated, valid: [T, N] or [T] each.
        log_ratio: The action's log-probability under the policy being learned, minus that under the
            policy that acted.
        gamma, lam: As for `gae`.
        max_rho, max_c: The clipping thresholds of the importance ratio: rho-bar for the TD errors,
            and c-bar for the trace.

    Returns:
        The advantage, already multiplied by the clipped importance ratio, and the value target.

    Raises:
        ValueError: If a shape differs or a setting is out of range.
        TypeError: If an array is not numeric.
    """
    numbers = {"reward": reward, "value": value, "next_value": next_value, "log_ratio": log_ratio}
    rest = (terminated, truncated, valid, gamma, lam, max_rho, max_c)
    if _core.need_no_conversion(tuple(numbers.values()), terminated, truncated, valid):
        return _core.vtrace(reward, value, next_value, log_ratio, *rest)
    return _convert_and_run(_core.vtrace, numbers, *rest)


def _convert_and_run(
    kernel: Callable[..., Any],
    numbers: dict[str, Steps],
    terminated: Steps,
    truncated: Steps,
    valid: Steps | None,
    *settings: float,
) -> Any:
    """Calls a kernel, which checks shapes and settings, and answers in the kind it was given."""
    arrays = numbers | {"terminated": terminated, "truncated": truncated}
    if valid is not None:
        arrays["valid"] = valid
    tensors = _tensors_among(arrays.values())
    if gpu := _gpu_of(tensors):
        from fastrl.cuda.returns import estimate

        # On no steps at all, the CPU's kernel only checks the settings.
        kernel(*[_NO_NUMBERS] * len(numbers), _NO_FLAGS, _NO_FLAGS, None, *settings)
        return estimate(gpu, kernel.__name__, arrays, settings)

    result = kernel(
        *[_as_float32(name, steps) for name, steps in numbers.items()],
        _as_flags("terminated", terminated),
        _as_flags("truncated", truncated),
        None if valid is None else _as_flags("valid", valid),
        *settings,
    )
    if not tensors:
        return result
    to_tensor = sys.modules["torch"].from_numpy
    return tuple(map(to_tensor, result)) if isinstance(result, tuple) else to_tensor(result)


def _as_float32(name: str, steps: Steps) -> Array:
    array = _as_array(name, steps)
    if array.dtype == np.float32:
        return _dense(array)
    with np.errstate(over="ignore", invalid="ignore"):  # Masked rows may hold anything.
        return array.astype(np.float32, order="C")


def _as_flags(name: str, steps: Steps) -> Array:
    array = _as_array(name, steps)
    if array.dtype == np.bool_:
        return _dense(array)
    flags: Array = array.astype(np.bool_, order="C")
    if (stray := array != flags).any():
        where = np.argwhere(stray)[0].tolist()
        raise ValueError(f"{name}{where} is {array[tuple(where)]}; expected True, False, 0 or 1")
    return flags


def _dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _as_array(name: str, steps: Steps) -> Array:
    """Real numbers of any dtype and layout."""
    if _is_tensor(steps):
        array = _tensor_to_array(name, steps)
    elif type(steps) is np.ndarray:
        array = steps
    else:
        array = _other_to_array(name, steps)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers or bools")
    return array


def _is_tensor(steps: Steps) -> bool:
    # Nobody can hold a tensor before torch is imported, so there is never a need to import it.
    return isinstance(steps, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensors_among(arrays: Iterable[Steps]) -> list[Any]:
    """A list of tensors counts as its first."""
    firsts = (steps[0] if isinstance(steps, list | tuple) and steps else steps for steps in arrays)
    return [first for first in firsts if _is_tensor(first)]


def _gpu_of(tensors: list[Any]) -> "Device | None":
    return next((_find_gpu(tensor.device) for tensor in tensors if tensor.is_cuda), None)


def _tensor_to_array(name: str, tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}; expected a CPU or CUDA tensor")
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()  # NumPy has no bfloat16.
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor that cannot be read as an array: {error}") from None


def _other_to_array(name: str, steps: Steps) -> Array:
    if isinstance(steps, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; expected a plain one, with its mask as valid=")
    if isinstance(steps, list | tuple):  # Perhaps a tensor per step, straight from the critic.
        steps = [_tensor_to_array(name, row) if _is_tensor(row) else row for row in steps]
    elif not hasattr(steps, "__len__") or isinstance(steps, str | dict):
        kind = type(steps).__name__
        raise TypeError(f"{name} has type {kind}; expected an array, a tensor or a list")
    try:
        return np.asarray(steps)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as a [T, N] or [T] array: {error}") from None
