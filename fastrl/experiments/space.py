"""The `[space]` table of a sweep's file: which settings are searched, and over what."""

import json
from dataclasses import dataclass
from typing import Any

from fastrl.config.base import CHANGEABLE, RunConfig
from fastrl.config.settings import OTHER_NAMES, Rule, Setting, settings_of
from fastrl.errors import UsageError, unknown_name

MAX_CHOICES = 1000
MAX_DIMENSIONS = 100
_OPTION = "env_option."
_RANGE_KEYS = ("low", "high", "log")
_FORMS = "a list of choices, or a range such as { low = 1e-5, high = 1e-2, log = true }"


@dataclass(frozen=True)
class Range:
    low: float  # Both are ints if only whole numbers may be drawn.
    high: float
    log: bool

    def __str__(self) -> str:
        return f"{self.low} to {self.high}{', log' if self.log else ''}"

    def suggest(self, trial: Any, name: str) -> Any:
        suggest = trial.suggest_int if isinstance(self.low, int) else trial.suggest_float
        return suggest(name, self.low, self.high, log=self.log)


@dataclass(frozen=True)
class Choices:
    by_text: dict[str, Any]  # Optuna stores only plain values, and `hidden` is a list.

    def __str__(self) -> str:
        return f"[{', '.join(self.by_text)}]"

    def suggest(self, trial: Any, name: str) -> Any:
        return self.by_text[trial.suggest_categorical(name, list(self.by_text))]


@dataclass(frozen=True)
class Space:
    dimensions: dict[str, Range | Choices]

    def suggest(self, trial: Any, fixed: RunConfig) -> dict[str, Any]:
        """Settings for an Optuna trial. One that already has values keeps them."""
        settings: dict[str, Any] = {"env_option": dict(fixed.env_option)}
        for name, dimension in self.dimensions.items():
            table = settings["env_option"] if name.startswith(_OPTION) else settings
            table[name.removeprefix(_OPTION)] = dimension.suggest(trial, name)
        return settings


def read_space(table: object, config_type: type[RunConfig], fixed: dict[str, Any]) -> Space:
    """`fixed` are the file's other settings."""
    if not isinstance(table, dict) or not table:
        raise UsageError(f"a [space] table must give each setting to search {_FORMS}")
    entries = {name.replace("-", "_"): entry for name, entry in table.items()}
    if len(entries) < len(table):
        raise UsageError("[space] gives a setting twice, once with - and once with _")
    options = entries.pop("env_option", {})
    if not isinstance(options, dict) or not 0 < len(entries) + len(options) <= MAX_DIMENSIONS:
        raise UsageError(
            f"[space] and [space.env_option] are tables, of 1 to {MAX_DIMENSIONS} settings in all"
        )
    declared, dimensions = settings_of(config_type), {}
    for name, entry in entries.items():
        if name not in declared:
            raise unknown_name("setting in [space]", name, declared, OTHER_NAMES.get(name, ""))
        if name in ("seed", "eval_episodes", *CHANGEABLE):
            raise UsageError(f"{name} cannot be searched; give it one value, above [space]")
        if name in fixed:
            raise UsageError(f"{name} is both fixed and in [space]; remove one")
        dimensions[name] = _dimension(name, entry, declared[name])
    for name, entry in options.items():
        if name in fixed.get("env_option", {}):
            raise UsageError(f"{_OPTION}{name} is both fixed and in [space]; remove one")
        dimensions[_OPTION + name] = _dimension(_OPTION + name, entry, None)
    return Space(dict(sorted(dimensions.items())))


def _dimension(name: str, entry: object, setting: Setting | None) -> Range | Choices:
    if isinstance(entry, dict):
        return _range(name, entry, setting)
    if not isinstance(entry, list):
        raise UsageError(f"{name} in [space] must be {_FORMS}; a fixed value goes above [space]")
    if not 1 <= len(entry) <= MAX_CHOICES:
        raise UsageError(f"{name} in [space] must have from 1 to {MAX_CHOICES:,} choices")
    values = [setting.convert(each) for each in entry] if setting else entry
    return Choices({json.dumps(x, ensure_ascii=False, default=str): x for x in values})


def _range(name: str, entry: dict[str, Any], setting: Setting | None) -> Range:
    for key in entry.keys() - _RANGE_KEYS:
        raise unknown_name(f"key of {name}'s range", key, _RANGE_KEYS)
    if not {"low", "high"} <= entry.keys() or not isinstance(entry.get("log", False), bool):
        raise UsageError(f"{name} in [space] must be {_FORMS}")
    if setting is None:
        kind = int if all(isinstance(entry[end], int) for end in ("low", "high")) else float
        setting = Setting(name, kind, None, Rule())
    low, high, log = setting.convert(entry["low"]), setting.convert(entry["high"]), entry.get("log")
    if not {type(low), type(high)} <= {int, float}:
        raise UsageError(f"{name} cannot range from {low!r} to {high!r}; list its choices")
    if low >= high:
        raise UsageError(f"the range of {name} needs a low below its high, not {low} and {high}")
    if log and low <= 0:
        raise UsageError(f"the log range of {name} needs a low above 0, not {low}")
    return Range(low, high, bool(log))
