"""Finds the fastest way to spread a run over this machine, by trying some."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fastrl.config.base import MAX_STEPS, RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.run_spec import RunSpec
from fastrl.envs import env_family
from fastrl.errors import TrainingError, UsageError
from fastrl.launch import open_loop
from fastrl.runs.job import Job
from fastrl.runs.machine import usable_cores
from fastrl.training.environments import NeedsSyncError, settled


class Trial(NamedTuple):
    settings: dict[str, Any]  # All that is tuned, as it took effect.
    steps_per_second: float


def autotune(
    job: Job, *, seconds: float, fixed: Collection[str], report: Callable[[Trial], None]
) -> tuple[RunSpec, Trial]:
    """In each mode, starts from the job's settings and varies one at a time, except `fixed`."""
    with job.with_keeper() as job:
        return _autotune(settled(job), seconds, fixed, report)


def _autotune(
    job: Job, seconds: float, fixed: Collection[str], report: Callable[[Trial], None]
) -> tuple[RunSpec, Trial]:
    run_spec, config = job.run_spec, job.config
    trials: list[Trial] = []

    def attempt(settings: dict[str, Any]) -> None:
        if all(trial.settings != settings for trial in trials):
            trials.append(run_trial(job, settings, seconds))
            report(trials[-1])

    def fastest(*modes: str) -> Trial:
        entrants = (trial for trial in trials if trial.settings["collect"] in modes)
        return max(entrants, key=lambda trial: trial.steps_per_second)

    modes = [config.collect] if "collect" in fixed else ["sync", "async"]
    for mode in modes:
        try:
            attempt({"collect": mode})
        except NeedsSyncError:
            if not trials:
                raise
            break
        for name, values in _choices(run_spec).items():
            best = fastest(mode).settings
            for value in values if name in best and name not in fixed else ():
                attempt(best | {name: value})
    winner = fastest(*modes)
    return job.changed(**winner.settings).run_spec, winner


def run_trial(job: Job, settings: dict[str, Any], seconds: float) -> Trial:
    """Times whole updates, from the end of the first one on."""
    config = _endless(replace(job.config, **settings))
    with open_loop(job.changed(**vars(config))) as loop:
        if (envs := loop.envs) is None:
            raise UsageError("autotune is for runs that step their own environments")
        try:
            while not loop.learner.gradient_steps:
                loop.advance()
            start, first_steps = time.perf_counter(), loop.env_steps
            while (elapsed := time.perf_counter() - start) < seconds:
                loop.advance()
        except FloatingPointError as error:
            raise TrainingError(f"in a trial of {settings}: {error}") from error
        taken = {"collect": config.collect, "threads": torch.get_num_threads()}
        if env_family(job.run_spec.env):
            taken["env_threads"] = envs.cores
        elif not envs.batching:
            has_workers = config.collect == "async" and config.env_workers is None
            taken["env_workers"] = envs.cores if has_workers or config.env_workers else 0
        if config.collect == "async" and not envs.batching:
            taken["env_batch"] = envs.batch_size
        return Trial(taken, (loop.env_steps - first_steps) / elapsed)


def _endless(config: RunConfig) -> RunConfig:
    """The same work for each step, with no warm-up and no end."""
    if isinstance(config, OffPolicyConfig):
        size = min(config.buffer_size, config.steps + config.num_envs * config.n_step)
        config = replace(config, learning_starts=0, random_steps=0, buffer_size=size)
    return replace(config, steps=MAX_STEPS)


def _choices(run_spec: RunSpec) -> dict[str, list[int]]:
    cores, num_envs = usable_cores(), run_spec.config.num_envs
    shares = {1, math.ceil(cores / 2), math.ceil(cores * 3 / 4), cores}
    if env_family(run_spec.env):
        from fastrl.envs.envpool.settings import useful_threads  # Imports EnvPool.

        choices = {"env_threads": {useful_threads(run_spec.env, num_envs, n) for n in shares}}
    else:  # More workers than cores pay where environments sleep, as on a socket.
        counts = (0, math.ceil(cores / 2), cores, 2 * cores)
        choices = {"env_workers": {min(count, num_envs) for count in counts}}
    choices["env_batch"] = {math.ceil(num_envs * quarters / 4) for quarters in (1, 2, 3, 4)}
    choices["threads"] = {1, math.ceil(cores / 2), cores}
    return {name: sorted(values) for name, values in choices.items()}
