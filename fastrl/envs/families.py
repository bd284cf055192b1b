"""Tells which of the presets' families a Gymnasium environment is of, by its class."""

from typing import Any

import gymnasium

from fastrl.spec import EnvSpec

# A subclass of these packages' envs is one of their kind.
_BY_ANY_BASE = {"ale_py.": "atari", "minigrid.": "minigrid"}
# A subclass of these may be any robot, in any units.
_BY_OWN_MODULE = {
    "gymnasium.envs.box2d.": "box2d",
    "gymnasium.envs.classic_control.": "classic_control",
    "gymnasium.envs.mujoco.": "mujoco.gym",
    "gymnasium_robotics.envs.fetch.": "Fetch*",
    "shimmy.dm_control_compatibility": "mujoco.dmc",
}


def family_of_env(env: Any, spec: EnvSpec) -> str | None:
    """`spec` is what its wrappers show, which may no longer suit the family's presets."""
    return _family(
        spec, *(kind.__module__ for kind in type(getattr(env, "unwrapped", env)).__mro__)
    )


def family_by_description(text: str, spec: EnvSpec) -> str | None:
    """For an env in another process, whose `str` ends with its id, as in <HopperEnv<Hopper-v5>>."""
    entry = gymnasium.registry.get(text.rstrip(">").rpartition("<")[2])
    return _family(spec, str(entry.entry_point)) if entry else None


def _family(spec: EnvSpec, own: str, *bases: str) -> str | None:
    found = [name for start, name in _BY_OWN_MODULE.items() if own.startswith(start)]
    for start, name in _BY_ANY_BASE.items():
        found += [name for module in (own, *bases) if module.startswith(start)]
    suits = {"atari": bool(spec.keys_of("image")), "Fetch*": spec.has_goals}
    return next((name for name in found if suits.get(name, True)), None)
