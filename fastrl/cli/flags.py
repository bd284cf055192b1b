"""Reads `ALGO ENV [FLAGS]`. Flags derive from the same dataclasses as the keys of config files."""

import argparse
import dataclasses
import itertools
import shlex
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import tyro

from fastrl.config.base import OPTION_TABLES, RunConfig
from fastrl.config.registry import ALGORITHMS, find_algorithm, refuse_network_setting
from fastrl.config.run_spec import NO_FILE, read_config_file
from fastrl.config.settings import NONE, OTHER_NAMES, Setting, settings_of
from fastrl.config.topics import by_topic
from fastrl.errors import UsageError, env_only_in_file, unknown_name
from fastrl.user_code import import_function

if TYPE_CHECKING:
    from fastrl.runs.job import Job

EnvOptions = Annotated[
    tuple[str, ...],
    tyro.conf.arg(metavar="KEY=VALUE", help="Keyword arguments for making the env."),
]
TrainedEncoder = Annotated[
    str | None, tyro.conf.arg(help="module:name of the encoder that the run was trained with.")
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


def show_help_by_topic(schema: type, prog: str) -> None:
    """Prints the flags, and exits. tyro draws a box for each dataclass that another holds."""
    fields = {field.name: field for field in dataclasses.fields(schema)}
    unprefixed = tyro.conf.arg(prefix_name=False)
    boxes = []
    for number, (topic, names) in enumerate(by_topic(fields).items()):
        flags = [(n, Annotated[fields[n].type, unprefixed], fields[n].default) for n in names]
        box = dataclasses.make_dataclass("Topic", flags, frozen=True, namespace={"__doc__": " "})
        boxes.append((f"topic_{number}", Annotated[box, tyro.conf.arg(name=topic)], box()))
    page = dataclasses.make_dataclass("Flags", boxes)
    tyro.cli(page, args=["--help"], prog=prog, description=schema.__doc__)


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
    for name in given.keys() & {"hidden", "critic_hidden"}:
        if isinstance(given[name], tuple):  # The config also splits at commas.
            given[name] = " ".join(given[name])
    for table in given.keys() & OPTION_TABLES:
        given[table] = env_options(given[table], _flag_of(table))
    return given


def env_options(pairs: tuple[str, ...], flag: str = "--env-option") -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"{flag} takes key=value, not {pair!r}")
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
        return Annotated[tuple[str, ...], flag_help("KEY=VALUE", setting.rule.help)], ()
    metavar = None if hint is bool else _metavar(hint)
    described = tyro.conf.arg(help=setting.rule.help, metavar=metavar)
    if hint is bool:
        return Annotated[bool, described], default
    if origin is tuple or any(get_origin(each) is tuple for each in get_args(hint)):
        return Annotated[tuple[str, ...], described], (NONE,) if default is None else tuple(
            map(str, default)
        )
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


def flag_help(metavar: str | None, help: str) -> Any:
    """Help that shows no default. Unlike a docstring, it follows the flag to its topic."""
    return tyro.conf.arg(metavar=metavar, help=help, help_behavior_hint="")


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    config: Annotated[
        Path | None, flag_help("FILE", "A TOML file of settings, which flags override.")
    ] = None
    preset: Annotated[
        str | None,
        flag_help("NAME", "The tuned settings to start from, or none. By default, the env's."),
    ] = None
    encoder: Annotated[
        str | None, flag_help("MODULE:NAME", "Your function from the env's spec to an nn.Module.")
    ] = None
    goal_reward: Annotated[
        str | None,
        flag_help("MODULE:NAME", "For --her: a function of (achieved, desired) goals to rewards."),
    ] = None


def read_request(
    name: str, own_flags: type[JobFlags], arguments: list[str]
) -> tuple[str, str, Any, dict[str, Any]]:
    """Reads `ALGO ENV [FLAGS]`. Gives those two, all flags, and the settings that were typed."""
    command, usage = f"fastrl {name}", f"fastrl {name} ALGO ENV [FLAGS]"
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    flags = arguments[len(names) :]
    if len(names) > 2:
        raise UsageError(f"unexpected argument {names[2]!r}; usage: {usage}")

    # The algorithm decides which flags exist, and a config file may be what names it.
    finder = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    path = finder.parse_known_args(flags)[0].config
    file = NO_FILE if path is None else read_config_file(path.expanduser())
    algo = names[0] if names else file.algo
    env = names[1] if len(names) == 2 else file.env
    if algo is None:
        raise UsageError(f"name an algorithm ({', '.join(ALGORITHMS)}) first: {usage}")
    config_type = find_algorithm(algo).config
    for flag in _flags_in(flags):
        refuse_network_setting(find_algorithm(algo), _name_of(flag))
    schema, prog = with_settings(own_flags, config_type), f"{command} {algo} ENV"
    if {"-h", "--help"} & set(flags):
        show_help_by_topic(schema, prog)
    parsed = parse(schema, flags, prog)
    settings = given_settings(parsed, config_type, flags)
    if env is None and "dataset" not in settings | file.settings:
        raise UsageError(f"name an environment before the flags: {command} {algo} CartPole-v1")

    from fastrl.envs import NO_ENV, runs_user_code

    env = NO_ENV if env is None else env
    if len(names) < 2 and runs_user_code(env):
        raise env_only_in_file(path, env, f"{command} {algo} {env} --config {path}")
    return algo, env, parsed, settings


def requested_job(algo: str, env: str, flags: JobFlags, settings: dict[str, Any]) -> "Job":
    from fastrl.api.training import make_job

    return make_job(algo, env, flags.config, flags.preset, *named_functions(flags), settings)


def train_command(names: list[str], config: Path, flags: Any, settings: RunConfig) -> str:
    """The line that trains with a config file, which cannot bring the user's code along."""
    command = ["fastrl", "train", *names, "--config", str(config)]
    eval_env, critic_encoder = settings.eval_env, settings.network_setting("critic_encoder")
    code = {"--encoder": flags.encoder, "--critic-encoder": critic_encoder}
    for flag, name in (code | {"--goal-reward": flags.goal_reward}).items():
        command += [flag, name] if name else []
    from fastrl.envs import runs_user_code

    command += ["--eval-env", eval_env] if eval_env and runs_user_code(eval_env) else []
    return shlex.join(command)
