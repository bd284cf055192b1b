"""Flags, derived from the same dataclasses as the keys of config files."""

import dataclasses
import itertools
import tomllib
from collections.abc import Collection
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import tyro

from fastrl.config.settings import NONE, OTHER_NAMES, Setting, settings_of
from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import import_function

EnvOptions = Annotated[
    tuple[str, ...],
    tyro.conf.arg(metavar="KEY=VALUE", help="Passed to the environment when it is made."),
]


def parse(schema: type, arguments: list[str], prog: str) -> Any:
    """Fills a dataclass. A flag that takes several values may also be repeated."""
    fields = {field.name: field for field in dataclasses.fields(schema)}
    flags = [_flag_of(name) for name, field in fields.items() if not _is_positional(field.type)]
    switches = [flag for flag in flags if isinstance(fields[_name_of(flag)].default, bool)]
    negations = [f"--no-{flag[2:]}" for flag in switches]
    for flag, word in itertools.pairwise(part for each in arguments for part in each.split("=")):
        if flag.replace("_", "-") in switches and word.casefold() in ("true", "false"):
            raise UsageError(f"{flag} takes no value: write {flag} or --no-{flag[2:]}")
    for flag in _flags_in(arguments):
        if flag not in (*flags, *negations, "--help"):
            raise unknown_name("flag", flag, flags, _flag_of(OTHER_NAMES.get(_name_of(flag), "")))
    lists = {f for f in flags if isinstance(fields[_name_of(f)].default, tuple)}
    return tyro.cli(schema, args=_merge_repeats(arguments, lists), prog=prog)


def with_settings(base: type, config_type: type, only: Collection[str] = ()) -> type:
    """`base` with a flag for each setting. Values stay text, for the config to convert.

    `only` names some that change a stored run, and so have no default to show.
    """
    settings = settings_of(config_type)
    names = [name for name in settings if name in only or not only]
    fields = [(name, *_as_flag(settings[name], bool(only))) for name in names]
    schema = dataclasses.make_dataclass("Flags", fields, bases=(base,), frozen=True, kw_only=True)
    presets = f"{config_type.__doc__} An environment's preset may replace these defaults."
    schema.__doc__ = base.__doc__ if only else presets
    return schema


def given_settings(parsed: Any, config_type: type, arguments: list[str]) -> dict[str, Any]:
    """Only what was typed: a flag beats the preset even where it repeats the default."""
    typed = {_name_of(flag) for flag in _flags_in(arguments)}
    given = {
        name: getattr(parsed, name)
        for name in settings_of(config_type)
        if {name, f"no_{name}"} & typed
    }
    if "hidden" in given:
        given["hidden"] = " ".join(given["hidden"])  # The config also splits at commas.
    if "env_option" in given:
        given["env_option"] = env_options(given["env_option"])
    return given


def env_options(pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"--env-option takes key=value, not {pair!r}")
        options[key] = _literal(text)
    return options


def named_function(name: str | None, role: str) -> Any:
    return None if name is None else import_function(name, role)


def named_functions(flags: Any) -> tuple[Any, Any]:
    """What --encoder and --goal-reward name."""
    encoder = named_function(flags.encoder, "encoder")
    return encoder, named_function(flags.goal_reward, "goal reward")


def _literal(text: str) -> Any:
    """A TOML value, or Python's spelling of a constant; any other text stays text."""
    constants = {"True": True, "False": False, "None": None}
    if text in constants:
        return constants[text]
    try:
        return float(text) if text.lstrip("-")[:1] == "." else tomllib.loads(f"v = {text}")["v"]
    except ValueError:
        return text


def _as_flag(setting: Setting, is_stored: bool) -> tuple[Any, Any]:
    hint, default = setting.type, "as stored" if is_stored else setting.default
    origin = get_origin(hint)
    if origin is dict:
        return EnvOptions, ()
    described = tyro.conf.arg(
        help=setting.rule.help.replace("%", "%%"), metavar=None if hint is bool else _metavar(hint)
    )
    if hint is bool:
        return Annotated[bool, described], default
    if origin is tuple:
        return Annotated[tuple[str, ...], described], tuple(map(str, default))
    return Annotated[str, described], NONE if default is None else str(default)


def _metavar(hint: Any) -> str:
    arguments = get_args(hint)
    if NoneType in arguments:
        return f"{_metavar(arguments[0])}|{NONE}"
    if get_origin(hint) is Literal:
        return "|".join(arguments)
    if get_origin(hint) is tuple:
        return f"[{_metavar(arguments[0])} ...]"
    return hint.__name__.upper()


def _is_positional(hint: Any) -> bool:
    return get_args(tyro.conf.Positional[str])[1] in get_args(hint)


def _flags_in(arguments: list[str]) -> list[str]:
    return [word.partition("=")[0].replace("_", "-") for word in arguments if word[:2] == "--"]


def _flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _merge_repeats(arguments: list[str], lists: set[str]) -> list[str]:
    """`--a 1 --b 2 --a 3` -> `--b 2 --a 1 3`, where `--a` takes a list."""
    merged: dict[str, list[str]] = {}
    rest: list[str] = []
    current = rest
    for word in arguments:
        flag = next(iter(_flags_in([word])), None)
        if flag in lists:
            current = merged.setdefault(flag, [flag])
            current += word.split("=", 1)[1:]
            continue
        if flag:
            current = rest
        current.append(word)
    return [*rest, *itertools.chain(*merged.values())]
