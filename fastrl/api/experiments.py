"""Starting and continuing work that takes many runs: a group of seeds, or a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastrl.api.stored import PathLike, algo_and_env
from fastrl.api.training import as_it_began, make_job, require_same_job, start_or_resume
from fastrl.config.base import RunConfig
from fastrl.config.layers import IN_REWARD_UNITS
from fastrl.config.registry import find_algorithm
from fastrl.config.run_spec import read_config_file
from fastrl.config.settings import settings_of
from fastrl.distributed.torchrun.collectives import launched_ranks
from fastrl.envs import EnvSource, runs_user_code
from fastrl.envs.simulator import GoalReward
from fastrl.errors import UsageError, env_only_in_file
from fastrl.experiments.run_pool import Show, with_fixed_threads
from fastrl.experiments.seeds import Group, train_group
from fastrl.experiments.space import Space, read_space
from fastrl.nets.encoders import Encoder
from fastrl.runs.folder import RunFolder
from fastrl.runs.group import GroupFolder, checked_seeds, held
from fastrl.runs.job import Job
from fastrl.runs.run import Callback
from fastrl.training.environments import settled


def train_seeds(
    algo: str,
    env: EnvSource,
    *,
    seeds: Iterable[int],
    out: PathLike | None = None,
    resume: bool = False,
    config: RunConfig | PathLike | None = None,
    preset: str | None = None,
    encoder: Encoder | None = None,
    goal_reward: GoalReward | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Group:
    """As `train`, for several seeds in parallel processes.

    Each seed gets its own copy of the env function, encoder and callbacks.

    Args:
        algo, env, config, preset, encoder, goal_reward, callbacks, **settings: As for `train`.
        seeds: The integer seeds to train.
        out: The group's folder, which gets one run per seed.
        resume: Whether to continue a group that is already in `out`. `seeds` are added to its
            seeds.

    Returns:
        A `Group`. A failed seed is listed in its `failures`, and does not stop the others.

    Raises:
        UsageError: As `train`, and if `seed` is given too.
    """
    if "seed" in settings:
        raise UsageError("give either seed or seeds, not both")
    job = make_job(algo, env, config, preset, encoder, goal_reward, settings, callbacks)
    return start_group(job, seeds, out, resume=resume)


def start_group(
    job: Job,
    seeds: Iterable[object],
    out: PathLike | None,
    *,
    resume: bool,
    fresh_episodes: bool = False,
    show: Show | None = None,
) -> Group:
    """With `resume`, the seeds join those that the group has."""
    if launched_ranks() > 1:
        raise UsageError("seeds train in processes of their own; start them without torchrun")
    checked = checked_seeds(seeds)
    if resume and out is None:
        raise UsageError("resume needs the folder of the group, in --out or out=")
    folder = GroupFolder.new(job.run_spec) if out is None else GroupFolder.at(out)
    with held(folder.path, folder.config, is_new=out is None):
        threads = None
        if folder.config.exists():
            if not resume:
                RunFolder.require_free(folder.path)
            stored, file = folder.read()
            job = as_it_began(job, file).changed(seed=0)
            threads = require_same_job(job, RunFolder(folder.path), file).threads
            checked = checked_seeds(dict.fromkeys([*stored, *checked]))
        else:
            job = settled(job).changed(seed=0)
        train = partial(start_or_resume, fresh_episodes=fresh_episodes)
        return train_group(train, with_fixed_threads(job, threads), folder, checked, show)


def stored_group(
    folder: GroupFolder,
    env: EnvSource | None,
    encoder: Encoder | None,
    goal_reward: GoalReward | None,
    settings: dict[str, Any],
) -> tuple[Job, list[int]]:
    seeds, file = folder.read()
    algo, env = algo_and_env(file, folder.path, "resume", env)
    return make_job(algo, env, file, None, encoder, goal_reward, settings), seeds


def read_sweep(
    path: Path,
    out: Path,
    env: EnvSource | None,
    encoder: Encoder | None,
    goal_reward: GoalReward | None,
    settings: dict[str, Any],
) -> tuple[Job, Space]:
    """A config file with a `[space]` table. Gives what the trials share, and what they vary."""
    if launched_ranks() > 1:
        raise UsageError("trials train in processes of their own; start them without torchrun")
    file = read_config_file(path)
    fixed = dict(file.settings)
    table = fixed.pop("space", None)
    if file.algo is None or not (named := env or file.env):
        raise UsageError(f'{path} must begin with its algo and env, such as algo = "ppo"')
    if env is None and runs_user_code(str(named)):
        raise env_only_in_file(path, str(named), f"--env {named}")
    searched = set(table) if isinstance(table, dict) else set()
    may_rescale = (
        "normalize_reward" in settings_of(find_algorithm(file.algo).config).keys() - searched
    )
    if may_rescale and searched & IN_REWARD_UNITS:  # As when one of those is given.
        fixed.setdefault("normalize_reward", False)
    shared = replace(file, settings=fixed)
    job = make_job(file.algo, named, shared, None, encoder, goal_reward, settings)
    if (first_trial := RunFolder(out / "trial-0").config).is_file():
        began = read_config_file(first_trial)
        unsearched = {name: value for name, value in began.settings.items() if name not in searched}
        job = as_it_began(job, replace(began, settings=unsearched))
    else:
        job = settled(job)
    try:
        return with_fixed_threads(job), read_space(table, job.run_spec.algorithm.config, fixed)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
