"""Tells which of the presets' families a Gymnasium environment is of, by its class."""

from typing import Any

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
    own, *bases = (kind.__module__ for kind in type(getattr(env, "unwrapped", env)).__mro__)
    found = [name for start, name in _BY_OWN_MODULE.items() if own.startswith(start)]
    for start, name in _BY_ANY_BASE.items():
        found += [name for module in (own, *bases) if module.startswith(start)]
    suits = {"atari": bool(spec.keys_of("image")), "Fetch*": spec.has_goals}
    return next((name for name in found if suits.get(name, True)), None)
