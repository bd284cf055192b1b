"""One batched interface over EnvPool and Gymnasium environments."""

from fastrl.envs.batch import Envs, Step
from fastrl.envs.episodes import Episode
from fastrl.envs.make import make_envs
from fastrl.envs.names import EnvSource, canonical_name, env_family, list_envs, runs_user_code

__all__ = [
    "EnvSource",
    "Envs",
    "Episode",
    "Step",
    "canonical_name",
    "env_family",
    "list_envs",
    "make_envs",
    "runs_user_code",
]
