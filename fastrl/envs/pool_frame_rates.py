"""How many steps of an EnvPool environment make a second. EnvPool itself does not say."""

from collections.abc import Mapping
from typing import Any

from envpool.registration import registry

from fastrl.envs.pool_setup import family_of

# The seconds that each of a step's `frame_skip` ticks simulates, from MuJoCo's model files.
_MODELS_BY_TICK = {
    0.001: "DmcManipulator DmcStacker",
    0.002: "GymHopper GymWalker2d DmcBallInCup DmcHumanoidCMU DmcSwimmer GymnasiumRoboticsFetch",
    0.0025: "DmcWalker MetaWorld",
    0.003: "GymHumanoid GymHumanoidStandup",
    0.004: "DmcFish",
    0.005: "DmcDog DmcHopper DmcHumanoid DmcQuadruped",
    0.01: "GymAnt GymHalfCheetah GymInvertedDoublePendulum GymPusher GymReacher GymSwimmer "
    "DmcAcrobot DmcCartpole DmcCheetah DmcFinger",
    0.02: "GymInvertedPendulum DmcPendulum DmcPointMass DmcReacher",
    0.03: "DmcLqr",
    1 / 60: "Atari",
    1 / 35: "Vizdoom",
}
_TICKS = {model: tick for tick, models in _MODELS_BY_TICK.items() for model in models.split()}

# By model or by family: Gymnasium's rates, and a pace that the eye can follow for board games.
_RATES = {"CartPole": 50, "Acrobot": 15, "box2d": 50, "minigrid": 10}
_RATES |= dict.fromkeys(("jumanji", "pgx", "toy_text"), 4)


def frame_rate(env_id: str, config: Mapping[str, Any]) -> float | None:
    model = registry.specs[env_id][1].removesuffix("EnvSpec")
    if model in _TICKS:
        return 1 / (_TICKS[model] * config["frame_skip"])
    if "ctrl_dt" in config:
        return 1 / (config["ctrl_dt"] * config.get("action_repeat", 1))
    return config.get("policy_frequency") or _RATES.get(model) or _RATES.get(family_of(env_id))
