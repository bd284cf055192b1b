"""Chooses the settings of an EnvPool pool, and opens it or says why it cannot be used."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastrl.envs.envpool.importing import envpool, registry
from fastrl.envs.envpool.trial import try_options
from fastrl.errors import UsageError, unknown_name

# A step of these takes about a microsecond, less than handing it to another thread.
CHEAP_FAMILIES = frozenset({"classic_control", "toy_text", "minigrid", "jumanji", "pgx"})

RESERVED_OPTIONS = {
    "num_envs": "use --num-envs",
    "batch_size": "use --num-envs, and --env-batch with --collect async",
    "num_threads": "use --env-threads",
    "seed": "use --seed",
    "env_seed": "use --seed",
    "max_episode_steps": "use --max-episode-steps",
    "max_num_players": "the id decides that",
    "gym_reset_return_info": "it has no effect here",
}
RENDER_OPTIONS = {
    "from_pixels": False,
    "render_mode": "rgb_array",
    "render_width": 0,
    "render_height": 0,
    "render_camera_id": 0,
}


def family_of(env_id: str) -> str:
    """Such as "atari" or "mujoco.dmc"."""
    return registry.specs[env_id][0].removeprefix("envpool.")


def has_players(env_id: str) -> bool:
    """Whether it has more than one."""
    return registry.specs[env_id][2].get("max_num_players", 1) > 1


def own_episode_limit(env_id: str, config: Mapping[str, Any]) -> int | None:
    limit = config["max_episode_steps"]
    keeps_own_clock = family_of(env_id) in ("gfootball", "highway", "jumanji")
    return None if keeps_own_clock or limit == 2**31 - 1 else limit


def pool_settings(
    env_id: str,
    options: Mapping[str, Any],
    max_episode_steps: int | None,
    history: int,
    evaluation: bool,
) -> dict[str, Any]:
    """The keywords for `envpool.make` that shape each environment."""
    try:
        spec = envpool.make_spec(env_id)
    except ImportError as error:
        raise UsageError(f"{env_id} cannot run on this machine: {error}") from error
    _check_rewards(env_id, spec)
    _check_options(options, spec.config._asdict() | RENDER_OPTIONS)

    settings = dict(options)
    if max_episode_steps is not None:
        settings["max_episode_steps"] = max_episode_steps
    if family_of(env_id) == "atari":
        # Evaluation keeps this too: it is what makes EnvPool press FIRE after a lost life.
        settings.setdefault("episodic_life", True)
        settings["reward_clip"] = not evaluation and settings.get("reward_clip", True)
        if history > 1 and settings.setdefault("stack_num", history) != history:
            raise UsageError(f"stack_num={settings['stack_num']} contradicts history={history}")
    if family_of(env_id) == "vizdoom":
        settings.setdefault("use_combined_action", True)  # Its Box of buttons has no real bounds.
    try_options(env_id, options)
    return settings


def useful_threads(env_id: str, num_envs: int, most: int) -> int:
    return 1 if family_of(env_id) in CHEAP_FAMILIES else min(most, num_envs)


def open_pool(
    env_id: str, settings: Mapping[str, Any], seeds: Sequence[int], batch_size: int, threads: int
) -> Any:
    sizes = {"num_envs": len(seeds), "batch_size": batch_size, "num_threads": threads}
    try:
        return envpool.make_gymnasium(env_id, seed=list(seeds), **sizes, **settings)
    except Exception as error:
        raise UsageError(f"EnvPool cannot make {env_id} with {settings}: {error}") from error


def _check_rewards(env_id: str, spec: Any) -> None:
    """Versions after 1.2.5 have envs that would otherwise be read as giving one reward a step."""
    if objectives := spec.state_array_spec["reward"].shape[1:]:
        raise UsageError(
            f"{env_id} gives {objectives[0]} rewards a step, and fastrl learns from one; "
            "make the env in Gymnasium, with a wrapper that combines them"
        )
    if (players := spec.config.max_num_players) > 1 and not has_players(env_id):
        raise UsageError(
            f"fastrl cannot step EnvPool's {env_id}, which has {players} players; "
            "give it a function that makes the env in PettingZoo"
        )


def _check_options(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key in RESERVED_OPTIONS:
            raise UsageError(f"{key} cannot be an environment option: {RESERVED_OPTIONS[key]}")
        if key not in defaults:
            known = (name for name in defaults if name not in RESERVED_OPTIONS)
            raise unknown_name("environment option", key, known)
        wanted = type(defaults[key])
        accepted = {float: (float, int), list: (list, tuple), tuple: (list, tuple)}
        if not isinstance(value, accepted.get(wanted, wanted)):
            raise UsageError(
                f"environment option {key} takes a value of type {wanted.__name__}, "
                f"such as {defaults[key]!r}; got {value!r}"
            )
