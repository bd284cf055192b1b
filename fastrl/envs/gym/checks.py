"""Finds what is doubtful about a Gymnasium environment, and explains what is wrong with one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from fastrl.envs.gym.factories import GymEnv

_OLD_API = (
    "That is the old Gym API. In Gymnasium, reset(*, seed=None, options=None) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)"
)
RUNNING_STATISTICS = {"obs_rms": "normalize_obs", "return_rms": "normalize_reward"}


def layers_of(env: GymEnv) -> Iterator[GymEnv]:
    """Its wrappers from the outside in, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def doubts_about_wrappers(wrappers: Iterable[Any]) -> Iterator[str]:
    """Each completes a sentence that begins with the environment's name."""
    for layer in wrappers:
        for statistics in RUNNING_STATISTICS:
            # Not `vars`: once an object's dict has been asked for, its attributes are slower.
            is_frozen = not getattr(layer, "update_running_mean", getattr(layer, "training", True))
            if hasattr(layer, statistics) and not is_frozen:
                yield doubt_about_statistics(type(layer).__name__, statistics)


def doubt_about_statistics(wrapper: str, statistics: str) -> str:
    setting = RUNNING_STATISTICS[statistics]
    return (
        f"is wrapped in {wrapper}, whose statistics are not stored and start anew in every "
        f"evaluation, so scores will be wrong. Remove the wrapper, and use {setting} "
        f"(--{setting.replace('_', '-')})."
    )


def doubts_about(env: GymEnv) -> Iterator[str]:
    """As `doubts_about_wrappers`."""
    *wrappers, core = layers_of(env)
    yield from doubts_about_wrappers(wrappers)
    is_atari = any(base.__module__.startswith("ale_py") for base in type(core).__mro__)
    if is_atari and env.observation_space.shape in ((210, 160), (210, 160, 3), (210, 160, 1)):
        game = str(getattr(core, "_game", "pong")).title().replace("_", "")
        yield (
            "gives raw frames of 210 by 160, without Atari's standard preprocessing or a history. "
            f"EnvPool's {game}-v5 has both; or wrap it in gymnasium.wrappers.AtariPreprocessing "
            "in a factory, and use --history 4."
        )


def fault_in_reset(result: Any) -> str | None:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        return None
    return f"its reset() must return (observation, info), not {_outline(result)}. {_OLD_API}"


def fault_in_step(result: Any) -> str | None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        return f"its step() must return five values, not {_outline(result)}" + (
            f". {_OLD_API}" if isinstance(result, tuple | list) and len(result) == 4 else ""
        )
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        if not _is_one_number(value):
            return f"its step() must return one number or flag as {name}, not {value!r}"
    if not isinstance(result[4], Mapping):
        return f"its step() must return a dict as info, not {_outline(result[4])}"
    return None


def old_api_hint(error: Exception) -> str:
    """A line to follow the traceback, where the old API failed within the env or a wrapper."""
    signs = "reset() got an unexpected keyword", "values to unpack (expected 5, got 4)"
    return f"\n{_OLD_API}" if any(sign in str(error) for sign in signs) else ""


def _is_one_number(value: Any) -> bool:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return array.size == 1 and array.dtype.kind in "biuf"


def _outline(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(part).__name__ for part in value[:8])})"
    return "None" if value is None else f"one {type(value).__name__}"
