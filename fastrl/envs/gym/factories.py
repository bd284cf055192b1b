"""Finds the function that makes one Gymnasium environment, importing the user's module."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from fastrl.envs.agents.joint import AgentView, refusal
from fastrl.envs.agents.pettingzoo import joint_env_type
from fastrl.envs.batched.conventions import is_batched
from fastrl.envs.names import EnvName
from fastrl.envs.simulator import BatchedEnvError
from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import import_module, pickled, unpickled, user_traceback

GymEnv: TypeAlias = gymnasium.Env[Any, Any]
Factory: TypeAlias = Callable[[], GymEnv]


def find_factory(
    source: EnvName | Callable[..., GymEnv],
    options: Mapping[str, Any],
    max_episode_steps: int | None,
    *,
    renders: bool = False,
    agents: AgentView = "none",
) -> Factory:
    """A function of no arguments, which can be sent to a worker process."""
    if isinstance(source, EnvName):
        if source.module:
            import_module(source.module)
        return _registered_factory(source.target, options, max_episode_steps, renders)
    check_options(source, options)
    if renders:
        options = _with_render_mode(source, options)
    return functools.partial(call_factory, source, dict(options), max_episode_steps, agents)


def with_registrations(factory: Factory) -> Factory:
    """For a worker, where the factory may ask Gymnasium for an id that the script registered."""
    entries = {}
    for env_id, entry in gymnasium.registry.items():
        if not str(entry.entry_point).startswith("gymnasium.envs."):
            with suppress(Exception):  # Few factories need any, so none may be in the way.
                entries[env_id] = pickled(portable_entry(entry), env_id)
    return functools.partial(_make_with_registrations, factory, entries)


def _make_with_registrations(factory: Factory, entries: Mapping[str, bytes]) -> GymEnv:
    """Only when one is missed: a module that registers its ids would warn of finding them there."""
    try:
        return factory()
    except gymnasium.error.UnregisteredEnv:
        for env_id in entries.keys() - gymnasium.registry.keys():
            with suppress(Exception):
                gymnasium.registry[env_id] = unpickled(entries[env_id])
    return factory()


def portable_entry(entry: EnvSpec) -> EnvSpec:
    """A worker has another `__main__`, so an entry point there has to travel by value."""
    if isinstance(entry.entry_point, str) and entry.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(entry.entry_point)
        return dataclasses.replace(entry, entry_point=creator)
    return entry


def cannot_start(what: str, error: Exception) -> UsageError:
    """Says why, with a traceback only if the fault may lie in the user's own code."""
    if isinstance(error, UsageError):
        return error
    if isinstance(error, ImportError | gymnasium.error.Error):
        return UsageError(f"{what}: {error}")
    return UsageError(f"{what}:\n{user_traceback(error)}")


def _registered_factory(
    env_id: str, options: Mapping[str, Any], max_episode_steps: int | None, renders: bool
) -> Factory:
    if env_id not in gymnasium.registry:
        raise unknown_name("Gymnasium environment", env_id, gymnasium.registry)
    if "max_episode_steps" in options:
        raise UsageError(
            "max_episode_steps cannot be an environment option: use --max-episode-steps"
        )
    # The registry's entry stands in for the id, which a worker's registry may not have.
    entry = gymnasium.registry[env_id]
    try:
        creator: Any = entry.entry_point
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
    except Exception as error:
        raise cannot_start(f"cannot load {env_id}", error) from error
    check_options(creator, options)
    if renders:
        options = _with_render_mode(creator, options)
    keywords = {"max_episode_steps": max_episode_steps, "disable_env_checker": True, **options}
    return functools.partial(
        call_factory, functools.partial(gymnasium.make, portable_entry(entry)), keywords, None
    )


def call_factory(
    factory: Callable[..., GymEnv],
    options: Mapping[str, Any],
    max_episode_steps: int | None,
    agents: AgentView = "none",
) -> GymEnv:
    env = factory(**options)
    if joint_type := joint_env_type(env):
        if agents == "none":
            raise refusal("a PettingZoo env")
        env = joint_type(env, max_episode_steps, with_state=agents == "global")
    elif is_batched(env):
        error = BatchedEnvError(
            f"{type(env).__name__} is a batched env, which cannot be one of several copies, as "
            "--env-workers and maml need"
        )
        error.env = env
        raise error
    if not isinstance(env, gymnasium.Env):
        is_old = any(base.__module__ == "gym.core" for base in type(env).__mro__)
        raise UsageError(
            "the factory must return a gymnasium.Env, a PettingZoo env or a batched env, "
            f"not {type(env).__name__}"
            + ("; it is of the old gym package, which Shimmy can wrap" if is_old else "")
        )
    return TimeLimit(env, max_episode_steps) if max_episode_steps else env


def _with_render_mode(creator: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A creator that does not take one may still choose it by itself."""
    if not takes_option(creator, "render_mode"):
        return options
    return {**options, "render_mode": "rgb_array"}


def takes_option(creator: Any, option: str) -> bool:
    try:
        check_options(creator, {option: None})
    except UsageError:
        return False
    return True


def names_option(creator: Any, option: str) -> bool:
    """Whether it has a keyword of this very name, for which no `partial` has chosen a value."""
    if isinstance(creator, functools.partial) and option in creator.keywords:
        return False
    try:
        return option in inspect.signature(creator).parameters
    except (TypeError, ValueError):
        return False


def check_options(creator: Any, options: Mapping[str, Any]) -> None:
    try:
        parameters = inspect.signature(creator).parameters.values()
    except (TypeError, ValueError):  # Native code need not have a signature.
        return
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters]
        for key in options:
            if key not in known:
                raise unknown_name("environment option", key, known)
