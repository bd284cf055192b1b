"""What an environment's name stands for. Nothing here imports or calls the user's code."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import gymnasium

from fastrl.envs.batched.conventions import is_batched
from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import name_of


class BatchedEnv(Protocol):
    def step(self, actions: Any, /) -> Any: ...


# A function gives a `gymnasium.Env`, a PettingZoo env, a batched env, or `Tasks`.
EnvSource: TypeAlias = str | Callable[..., Any] | BatchedEnv

# Each is a class of that name in meta/families.py.
TASK_FAMILIES = "HalfCheetahDirection-v0", "HalfCheetahVelocity-v0", "PointNavigation-v0"

TEAM, SELF_PLAY = "team", "self_play"  # The families of envs with several agents.
NO_ENV = "none"  # A run that learns from a dataset may have none.

# The packages whose environments EnvPool has rewritten, under the same ids.
_PORTED_PACKAGES = (
    *("ale_py", "gfootball", "gymnasium", "gymnasium_robotics", "highway_env"),
    *("metaworld", "minigrid", "myosuite", "vizdoom"),
)


class EnvName(NamedTuple):
    """A name taken apart: `target` is an id or a factory, and `module` is imported to find it."""

    kind: Literal["envpool", "gym", "vec", "py"]
    module: str | None
    target: str


def list_envs() -> dict[str, list[str]]:
    """The ids that each library knows, and the shipped families of tasks."""
    libraries = {"envpool": sorted(_envpool_ids()), "gymnasium": sorted(gymnasium.registry)}
    return libraries | {"tasks": list(TASK_FAMILIES)}


def canonical_name(source: EnvSource) -> str:
    """The name under which a run records its environment."""
    if isinstance(source, str):
        if source not in TASK_FAMILIES:
            parse_name(source)
        return source
    if not callable(source) and not is_batched(source):
        raise UsageError(
            "the environment must be an id, a function that returns a new gymnasium.Env or "
            f"PettingZoo env, or a batched env; got an instance of {type(source).__name__}"
        )
    return f"py:{name_of(source)}"


def env_family(name: str) -> str | None:
    """The presets' family of an id of EnvPool's, such as "atari"; None for any other env."""
    if name in TASK_FAMILIES or parse_name(name).kind != "envpool":
        return None
    from fastrl.envs.envpool.settings import family_of, has_players

    if has_players(name):
        return SELF_PLAY if family_of(name) == "pgx" else TEAM
    return family_of(name)


def runs_user_code(name: str) -> bool:
    """Whether making this environment imports or calls something that the name chooses."""
    return ":" in bare_id(name)


def bare_id(name: str) -> str:
    return name[4:] if name.startswith(("gym:", "vec:")) else name


def hides_a_registration(env_id: str) -> bool:
    """Whether Gymnasium has another environment than EnvPool's under this id."""
    if env_id not in gymnasium.registry:
        return False
    entry = gymnasium.registry[env_id]
    creator = entry.entry_point or entry.vector_entry_point
    name = creator if isinstance(creator, str) else name_of(creator)
    return name.partition(":")[0].partition(".")[0] not in _PORTED_PACKAGES


def parse_name(name: str) -> EnvName:
    """Takes a name apart, and checks that an id which needs no import exists."""
    if name == NO_ENV:
        raise UsageError("this needs an environment, and the run has none; give --env or env=")
    match name.split(":"):
        case [env_id] if env_id in _envpool_ids():
            return EnvName("envpool", None, env_id)
        case [env_id] | ["gym", env_id] if env_id in gymnasium.registry:
            return EnvName("gym", None, env_id)
        case ["vec", env_id] if env_id in gymnasium.registry:
            return EnvName("vec", None, env_id)
        case ["vec", module, env_id] if module and env_id:
            return EnvName("vec", module, env_id)
        case [env_id] if env_id in TASK_FAMILIES:
            raise UsageError(f"{env_id} is a family of tasks for maml, not one environment")
        case [env_id]:
            known = [*_envpool_ids(), *gymnasium.registry, *TASK_FAMILIES]
            raise unknown_name("environment", env_id, known)
        case ["gym" | "vec", env_id]:
            raise unknown_name("Gymnasium environment", env_id, gymnasium.registry)
        case ["py", module, factory] if module and factory:
            return EnvName("py", module, factory)
        case ["gym", module, env_id] | [module, env_id] if module not in ("", "py") and env_id:
            return EnvName("gym", module, env_id)
    raise UsageError(
        f"cannot read {name!r} as an environment; "
        "write ID, gym:ID, gym:module:ID, vec:ID or py:module:factory"
    )


def _envpool_ids() -> list[str]:
    from fastrl.envs.envpool.importing import envpool  # Runs on Gymnasium need not wait for it.

    return envpool.list_all_envs()
