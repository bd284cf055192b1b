"""Reads what a run folder says about its run."""

import logging
import os
import reprlib
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from fastrl.config.base import RunConfig
from fastrl.config.layers import layer_config
from fastrl.config.meta import MAMLConfig
from fastrl.config.run_spec import ConfigFile, read_config_file
from fastrl.envs import NO_ENV, EnvSource, canonical_name, runs_user_code
from fastrl.envs.gym.factories import takes_option
from fastrl.envs.gym.resets import ResetOptions
from fastrl.errors import UsageError, not_named_again
from fastrl.runs.folder import RunFolder

PathLike: TypeAlias = str | os.PathLike[str]


def named_in(
    run: PathLike, command: str, env: EnvSource | None
) -> tuple[ConfigFile, str, EnvSource]:
    """The run's config file, its algorithm, and its env unless `env` takes the place of that."""
    file = read_config_file(RunFolder.existing(run).config)
    return file, *algo_and_env(file, run, command, env)


def algo_and_env(
    file: ConfigFile, run: PathLike, command: str, env: EnvSource | None
) -> tuple[str, EnvSource]:
    if file.algo is None or file.env is None:
        raise UsageError(f"{file.path} does not name its algo and env")
    if env is None and runs_user_code(file.env):
        raise not_named_again("env", file.env, f"fastrl {command} {shlex.quote(os.fspath(run))} ")
    return file.algo, file.env if env is None else env


logger = logging.getLogger(__name__)


def env_and_config(
    run: PathLike, command: str, env: EnvSource | None, **settings: Any
) -> tuple[EnvSource, RunConfig]:
    """The env to use, and the run's config with those of `settings` that are not None."""
    file = _for_playing(read_config_file(RunFolder.existing(run).config), env)
    algo, env = algo_and_env(file, run, command, env)
    keywords = {name: value for name, value in settings.items() if value is not None}
    stored = file.settings.get("env_option", {})
    if isinstance(stored, dict):  # Anything else is refused below.
        lost = file.unsaved_options.get("env_option", ())
        names = [*stored, *lost]
        foreign = [name for name in names if not _is_for(env, name, file)]
        if left_out := [name for name in foreign if name not in keywords.get("env_option", ())]:
            logger.warning(
                f"The run's env option {', '.join(left_out)} was for {file.env}, and this env "
                "does not get it. If it should, give it again with --env-option or env_option=."
            )
        kept = {name: value for name, value in stored.items() if name not in foreign}
        unsaved = tuple(name for name in lost if name not in foreign)
        settings = file.settings | {"env_option": kept}
        file = replace(file, settings=settings, unsaved_options={"env_option": unsaved})
    return env, layer_config(algo, file.env or "", file=file, keywords=keywords)


def require_env_named(file: ConfigFile, group: PathLike, env: EnvSource | None) -> None:
    """Before a group's runs are played, so that the remedy is for all of them."""
    algo_and_env(replace(file, env=file.eval_env or file.env), group, "eval", env)


def _for_playing(file: ConfigFile, env: EnvSource | None) -> ConfigFile:
    """With the env and options that the run evaluated on, unless `env` is another than that."""
    settings, unsaved = dict(file.settings), dict(file.unsaved_options)
    own, own_unsaved = settings.pop("eval_env_option", {}), unsaved.pop("eval_env_option", ())
    name = file.eval_env or file.env or ""
    if env is not None and not _names_one_env(name, canonical_name(env)):
        return replace(file, settings=settings, unsaved_options=unsaved)
    usual = settings.get("env_option", {})
    if file.eval_env:
        if file.eval_env == file.env and usual != own:  # As two lambdas or partials have.
            logger.warning(
                f"The run's env and its eval_env are both called {name}, so this one gets the "
                f"eval_env_option, {own}. For others, give --env-option or env_option=."
            )
        usual, unsaved = {}, {}
    if not isinstance(usual, dict) or not isinstance(own, dict):
        return file  # Which is refused, with the reason.
    lost = {"env_option": (*unsaved.get("env_option", ()), *own_unsaved)}
    return replace(
        file, env=name, settings=settings | {"env_option": usual | own}, unsaved_options=lost
    )


def checked_scenarios(reset_options: Any, config: RunConfig, episodes: object) -> ResetOptions:
    """The user's `reset_options` as a list, which is empty if they are None."""
    if reset_options is None:
        return []
    if isinstance(config, MAMLConfig):
        raise UsageError("maml is evaluated on tasks, not with reset_options; see fastrl.adapt")
    is_list = isinstance(reset_options, Iterable) and not isinstance(reset_options, Mapping)
    scenarios = list(reset_options) if is_list else []
    if not scenarios or not all(isinstance(each, Mapping | None) for each in scenarios):
        raise UsageError(
            "reset_options must be a list with a dict for each episode, such as "
            f'[{{"level": 1}}, {{"level": 2}}], not {reprlib.repr(reset_options)}'
        )
    if episodes is not None and config.eval_episodes != len(scenarios):
        raise UsageError(
            f"reset_options has {len(scenarios):,} entries, one for each episode, and episodes is "
            f"{config.eval_episodes:,}; leave episodes out"
        )
    return scenarios


def _is_for(env: EnvSource, option: str, file: ConfigFile) -> bool:
    """Whether one of the run's options goes to `env`, which it does only if that is the run's."""
    if isinstance(env, partial) and option in env.keywords:
        return False
    if callable(env) and "<lambda>" in canonical_name(env) and not takes_option(env, option):
        return False  # All lambdas have one name.
    return file.env == NO_ENV or _names_one_env(file.env or "", canonical_name(env))


def _names_one_env(stored: str, given: str) -> bool:
    """An id may be written with or without its module, and a script's function be imported."""
    (*place, target), (*other_place, other_target) = stored.split(":"), given.split(":")
    if target != other_target:
        return False
    is_function = "py" in place[:1] + other_place[:1]
    return not is_function or place == other_place or "__main__" in place + other_place
