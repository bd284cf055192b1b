"""All that defines a run, and the TOML files that hold it."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

import tomli_w

from fastrl.config.base import OPTION_TABLES, RunConfig
from fastrl.config.registry import ALGORITHMS, Algorithm
from fastrl.config.settings import NONE, respelt, settings_of
from fastrl.errors import UsageError

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
_BYTES = "percent_encoded"  # The one key of a table that stands for a path which is not UTF-8.
_HEADER_KEYS = ("format", "algo", "env", "encoder", "goal_reward", "preset", "preset_used")


@dataclass(frozen=True)
class RunSpec:
    algorithm: Algorithm
    env: str
    config: RunConfig
    # Only the names of the user's code: a file never causes an import.
    encoder: str | None = None
    goal_reward: str | None = None
    preset: str | None = None  # The table that the config began from, or "none", if that is known.

    def to_toml(self) -> str:
        """Complete, so that it repeats the run even after presets or defaults change."""
        values = {name: getattr(self.config, name) for name in settings_of(type(self.config))}
        header: dict[str, Any] = {
            "format": FORMAT,
            "algo": self.algorithm.name,
            "env": self.env,
            "preset": "none",
        }
        names = {
            "preset_used": self.preset,
            "encoder": self.encoder,
            "goal_reward": self.goal_reward,
        }
        header |= {key: name for key, name in names.items() if name}
        tables = {}
        for table in OPTION_TABLES:
            options = values.pop(table)
            tables[table] = {name: value for name, value in options.items() if _fits_toml(value)}
            if unsaved := [name for name in options if name not in tables[table]]:
                header[f"unsaved_{table}s"] = unsaved
        values = {name: _to_toml(value) for name, value in values.items()}
        return tomli_w.dumps({**header, **values, **dict(reversed(tables.items()))})


@dataclass(frozen=True)
class ConfigFile:
    """A TOML file's settings, and what it says about the run that they are for."""

    path: Path | None
    settings: dict[str, Any]
    algo: str | None = None
    env: str | None = None
    encoder: str | None = None
    goal_reward: str | None = None
    preset: str = "auto"
    preset_used: str | None = None  # The preset that the settings of a stored run began from.
    unsaved_options: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By their table.
    is_complete: bool = False  # As a config object is, to which no preset adds even an env option.

    @property
    def eval_env(self) -> str | None:
        name = self.settings.get("eval_env")
        return name if isinstance(name, str) and name.casefold() != NONE else None


NO_FILE = ConfigFile(None, {})


def read_config_file(path: Path) -> ConfigFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the {MAX_FILE_BYTES:,} bytes of any config")
        entries = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error

    settings = {key.replace("-", "_"): _from_toml(value) for key, value in entries.items()}
    if len(settings) < len(entries):
        raise UsageError(f"{path} gives a setting twice, once with - and once with _")
    if (stored_format := settings.pop("format", FORMAT)) != FORMAT:
        raise UsageError(f"{path} has format {stored_format!r}; this fastrl reads format {FORMAT}")
    header = {key: settings.pop(key) for key in _HEADER_KEYS if key in settings}
    unsaved = {}
    for table in OPTION_TABLES:
        if not isinstance(names := settings.pop(f"unsaved_{table}s", []), list):
            raise UsageError(f"unsaved_{table}s in {path} must be a list, not {names!r}")
        unsaved[table] = tuple(map(str, names))
    for key, value in header.items():
        if not isinstance(value, str):
            raise UsageError(f"{key} in {path} must be text, not {value!r}")
    if "algo" in header:
        header["algo"] = respelt(header["algo"], ALGORITHMS)
    return ConfigFile(path, settings, **header, unsaved_options=unsaved)


def _to_toml(value: object) -> object:
    """TOML has no null, and no text that is not Unicode, as a Latin-1 folder's name is."""
    if isinstance(value, str) and not _fits_toml(value):
        return {_BYTES: quote_from_bytes(os.fsencode(value))}
    return NONE if value is None else value


def _from_toml(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == [_BYTES] and isinstance(value[_BYTES], str):
        return os.fsdecode(unquote_to_bytes(value[_BYTES]))
    return value


def _fits_toml(value: object) -> bool:
    """A tuple does not: it would come back as a list."""
    try:
        content = tomli_w.dumps({"value": value}).encode()
        return bool(tomllib.loads(content.decode())["value"] == value)
    except (TypeError, UnicodeEncodeError):
        return False
