"""How a setting is declared, and how a value that someone typed becomes one of its type."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Any, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import name_of

T = TypeVar("T")

NONE = "none"  # TOML has no null.

# What other libraries call our settings. They are not accepted, only recognised in errors.
OTHER_NAMES = {
    "batch_size": "minibatch_size",
    "clip_range": "clip",
    "double": "target",
    "ent_coef": "entropy_coef",
    "learning_rate": "lr",
    "n_epochs": "epochs",
    "n_steps": "horizon",
    "net_arch": "hidden",
    "target_update_interval": "target_every",
    "total_timesteps": "steps",
    "train_freq": "train_every",
    "vf_coef": "value_coef",
}


def respelt(name: str, known: Iterable[str]) -> str:
    """The one known name that differs only in case and punctuation, as papers write TD3+BC.

    Otherwise `name` stays as it is.
    """

    def bare(text: str) -> str:
        return re.sub(r"[-_+ ]", "", text.casefold())

    alike = [each for each in known if bare(each) == bare(name)]
    return alike[0] if len(alike) == 1 else name


@dataclass(frozen=True, kw_only=True)
class Rule:
    help: str = ""
    low: float = -1e38  # Updates compute in float32.
    high: float = 1e38
    above: float = -math.inf
    takes_function: bool = False  # Beside its choices.


def setting(default: T, help: str, **bounds: Any) -> T:
    """Declares a field of a config, which becomes a flag, a TOML key and a keyword.

    Args:
        default: The default value.
        help: What `--help` says.
        **bounds: `low` and `high` are inclusive bounds, and `above` is an exclusive lower bound.

    Returns:
        A dataclass field.
    """
    metadata = {"rule": Rule(help=help, **bounds)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return dataclasses.field(default=default, metadata=metadata)


def schedule_setting(default: T, help: str) -> T:
    """One of some choices, or else a function of the user's, or `module:name` of one."""
    rule = Rule(help=help, takes_function=True)
    return dataclasses.field(default=default, metadata={"rule": rule})


class NamedFunction(str):
    """To all that stores or compares a config, it is the name. A stored one has no function."""

    function: Callable[..., Any] | None

    def __new__(cls, name: str, function: Callable[..., Any] | None = None) -> Self:
        named = super().__new__(cls, name)
        named.function = function
        return named


@dataclass(frozen=True)
class Setting:
    name: str
    type: Any
    default: Any
    rule: Rule

    def convert(self, value: object) -> Any:
        return self._convert(value, self.type)

    def _convert(self, value: Any, hint: Any) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if NoneType in arguments:
            word = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
            if value is None or (isinstance(word, str) and word.casefold() == NONE):
                return None
            return self._convert(value, arguments[0])
        if self.rule.takes_function and callable(value):
            return NamedFunction(name_of(value), value)
        if self.rule.takes_function and isinstance(value, str) and ":" in value:
            return value if isinstance(value, NamedFunction) else NamedFunction(value)
        if origin is Literal:
            if not isinstance(value, str) or (choice := respelt(value, arguments)) not in arguments:
                raise unknown_name(self.name, str(value), arguments)
            return choice
        if origin is tuple:
            if isinstance(value, str) and arguments[0] is not str:
                value = value.replace(",", " ").split()
            items = value if isinstance(value, list | tuple | np.ndarray) else [value]
            return tuple(self._convert(item, arguments[0]) for item in items)
        if origin is dict:
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                raise self._error("a table of names and values", value)
            return dict(value)
        if hint in (int, float):
            return self._number(value, hint)
        if hint is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        if not isinstance(value, hint):
            raise self._error({bool: "true or false", str: "text"}.get(hint, str(hint)), value)
        return value

    def _number(self, value: Any, hint: type) -> float:
        expected = "a whole number" if hint is int else "a finite number"
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise self._error(expected, value)
        try:
            number = float(value)
        except (ValueError, OverflowError):
            raise self._error(expected, value) from None
        if not math.isfinite(number) or (hint is int and not number.is_integer()):
            raise self._error(expected, value)
        if number <= self.rule.above:
            raise self._error(f"above {self.rule.above:,}", value)
        if number < self.rule.low:
            raise self._error(f"at least {self.rule.low:,}", value)
        if number > self.rule.high:
            raise self._error(f"at most {self.rule.high:,}", value)
        return hint(number)

    def _error(self, expected: str, value: object) -> UsageError:
        return UsageError(f"{self.name} must be {expected}, not {value!r}")


def settings_of(config_type: type) -> dict[str, Setting]:
    """A subclass that only changes a default keeps the help and the bounds of its base."""
    rules = {
        name: field.metadata["rule"]
        for base in reversed(config_type.__mro__)
        for name, field in getattr(base, "__dataclass_fields__", {}).items()
        if "rule" in field.metadata
    }
    hints = get_type_hints(config_type)
    return {
        field.name: Setting(
            field.name,
            hints[field.name],
            field.default_factory() if callable(field.default_factory) else field.default,
            rules.get(field.name, Rule()),
        )
        for field in dataclasses.fields(config_type)
    }


def value_unless_redeclared(config: object, owner: type, name: str) -> Any:
    """A setting of `owner`, or its default if the config has none or its own by that name.

    A user's config may have had the name before fastrl did, and means something else by it.
    """
    config_type: type = type(config)
    if _is_inherited(config_type, owner, name):
        return getattr(config, name)
    return getattr(owner, name)


@cache
def _is_inherited(config_type: type, owner: type, name: str) -> bool:
    if not issubclass(config_type, owner):
        return False
    theirs, ours = (settings_of(each)[name] for each in (config_type, owner))
    return (theirs.type, theirs.rule) == (ours.type, ours.rule)
