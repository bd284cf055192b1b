"""The user's functions: naming one, importing one by its name, and sending one elsewhere."""

import functools
import importlib
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fastrl.errors import UsageError, unknown_name


def name_of(function: Any) -> str:
    """`module:name` of a function or class, or of an object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def import_function(name: str, role: str) -> Callable[..., Any]:
    """What `module:name` names. `role` says what it is for, in errors."""
    module, _, dotted_name = name.partition(":")
    if not module or not dotted_name:
        raise UsageError(f"write the {role} as module:name, not {name!r}")
    owner: Any = import_module(module)
    for part in dotted_name.split("."):
        if not hasattr(owner, part):
            known = (n for n in dir(owner) if n[0] != "_" and callable(getattr(owner, n, None)))
            raise unknown_name(role, part, known)
        owner = getattr(owner, part)
    if not callable(owner):
        raise UsageError(f"the {role} {dotted_name} must be a function, not {type(owner).__name__}")
    return owner


def import_module(name: str) -> ModuleType:
    # A console script, unlike `python -m`, starts without the working directory on its path.
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if name.endswith(".py") or "/" in name:
            raise UsageError(
                f"{name!r} is a file; name the module as `import` would, such as my_envs.maze"
            ) from error
        raise UsageError(f"cannot import {name!r}: {error}") from error
    except Exception as error:
        raise UsageError(f"cannot import {name!r}:\n{user_traceback(error)}") from error


def pickled(code: Any, refusal: str, remedy: str = "") -> bytes:
    """What the user's script defines goes by value, so that the script is not run again."""
    from gymnasium.vector.utils import CloudpickleWrapper  # `--help` does without Gymnasium.

    try:
        return pickle.dumps(CloudpickleWrapper(code))
    except Exception as error:
        raise UsageError(f"{refusal}: {error}" + (f"; {remedy}" if remedy else "")) from error


def unpickled(code: bytes) -> Any:
    return pickle.loads(code).fn


def user_traceback(error: BaseException) -> str:
    """The traceback from below our own frames, which tell the user nothing."""
    frames = error.__traceback__
    while frames:
        package = frames.tb_frame.f_globals.get("__package__") or ""
        if package.partition(".")[0] not in ("fastrl", "importlib"):
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
