"""One batched interface over EnvPool and Gymnasium environments."""

from fastrl.envs.batch import Envs, Step
from fastrl.envs.episodes import Episode
from fastrl.envs.make import make_envs
from fastrl.envs.names import (
    NO_ENV,
    EnvSource,
    canonical_name,
    env_family,
    list_envs,
    runs_user_code,
)

__all__ = [
    "NO_ENV",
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
