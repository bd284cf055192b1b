"""Training, evaluating and loading from Python. The command line calls the same functions."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fastrl.collect.evaluation import Evaluation
from fastrl.config.base import RunConfig
from fastrl.config.recipe import NO_FILE, ConfigFile, Recipe, layer_config, read_config_file
from fastrl.config.registry import Algorithm, find_algorithm
from fastrl.config.settings import settings_of
from fastrl.envs import EnvSource, canonical_name, env_family, runs_user_code
from fastrl.errors import UsageError, not_named_again
from fastrl.nets.policy import Policy
from fastrl.nets.trunk import Encoder
from fastrl.runs.checkpoints import read_policy
from fastrl.runs.folder import Checkpoint, RunFolder
from fastrl.training.environments import Evaluator
from fastrl.training.replay import GoalReward
from fastrl.training.run import Callback, Run
from fastrl.training.seeds import Stream
from fastrl.training.trainer import Job, run_job
from fastrl.user_code import name_of

__all__ = ["Callback", "Evaluation", "Policy", "Run", "evaluate", "load_policy", "train"]

PathLike: TypeAlias = str | os.PathLike[str]


def train(
    algo: str,
    env: EnvSource,
    *,
    out: PathLike | None = None,
    config: RunConfig | PathLike | None = None,
    preset: str | None = None,
    encoder: Encoder | None = None,
    goal_reward: GoalReward | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Trains `algo` on `env`, an id or a function that returns a `gymnasium.Env`.

    `settings` have the names of the command line's flags. They override `config`, a TOML file or
    a config object, which overrides the environment's preset unless `preset="none"`.
    The run is stored in `out`, by default a new folder under `runs/`.
    """
    job = make_job(algo, env, config, preset, encoder, goal_reward, settings, callbacks)
    return run_job(job, out)


def make_job(
    algo: str,
    env: EnvSource,
    config: RunConfig | PathLike | None,
    preset: str | None,
    encoder: Encoder | None,
    goal_reward: GoalReward | None,
    settings: dict[str, Any],
    callbacks: Sequence[Callback] = (),
) -> Job:
    """Checks and layers the arguments of `train`."""
    algorithm, name = find_algorithm(algo), canonical_name(env)
    if not isinstance(callbacks, Sequence) or not all(isinstance(c, Callback) for c in callbacks):
        raise UsageError(f"callbacks must be a list of fastrl.Callback objects, not {callbacks!r}")
    file = _as_file(config, algorithm)
    for role, given in ("encoder", encoder), ("goal_reward", goal_reward):
        if (stored := getattr(file, role)) and given is None:
            raise not_named_again(role, stored)
    layered = layer_config(
        algo, name, family=env_family(name), preset=preset, file=file, keywords=settings
    )
    if goal_reward is not None and not getattr(layered, "her", None):
        raise UsageError("goal_reward is only used by hindsight replay, such as --her future")
    code_names = (None if code is None else name_of(code) for code in (encoder, goal_reward))
    recipe = Recipe(algorithm, name, layered, *code_names)
    return Job(
        recipe=recipe, env=env, encoder=encoder, goal_reward=goal_reward, callbacks=callbacks
    )


def load_policy(
    run: PathLike, *, checkpoint: Checkpoint = "last", encoder: Encoder | None = None
) -> Policy:
    """The policy of a run folder. It needs no environment, and loading runs no stored code."""
    return read_policy(RunFolder.existing(run).checkpoint(checkpoint), encoder)


def evaluate(
    run: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    checkpoint: Checkpoint = "last",
    env: EnvSource | None = None,
    env_option: dict[str, Any] | None = None,
    encoder: Encoder | None = None,
) -> Evaluation:
    """Plays a stored policy. By default this repeats the episodes of the run's `eval_return`."""
    file = read_config_file(RunFolder.existing(run).config)
    if file.algo is None or file.env is None:
        raise UsageError(f"{file.path} does not name its algo and env")
    if env is None and runs_user_code(file.env):
        raise not_named_again("env", file.env, f"fastrl eval {shlex.quote(os.fspath(run))} ")
    given = {"eval_episodes": episodes, "seed": seed, "env_option": env_option}
    keywords = {name: value for name, value in given.items() if value is not None}
    config = layer_config(file.algo, file.env, file=file, keywords=keywords)
    policy = load_policy(run, checkpoint=checkpoint, encoder=encoder)
    return Evaluator(policy, file.env if env is None else env, config)(Stream.FINAL_EVALUATION)


def _as_file(config: RunConfig | PathLike | None, algorithm: Algorithm) -> ConfigFile:
    if config is None:
        return NO_FILE
    if isinstance(config, str | os.PathLike):
        return read_config_file(Path(config).expanduser())
    if not isinstance(config, algorithm.config):
        raise UsageError(
            f"config must be the path of a TOML file or a {algorithm.config.__name__}, "
            f"not a {type(config).__name__}"
        )
    return ConfigFile(None, {name: getattr(config, name) for name in settings_of(algorithm.config)})
