"""`fastrl train` and `fastrl resume`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import FlagCreatePairsOff, Positional

from fastrl.cli.flags import (
    EnvOptions,
    JobFlags,
    TrainedEncoder,
    flag_help,
    given_settings,
    named_functions,
    parse,
    read_request,
    requested_job,
    with_settings,
)
from fastrl.cli.garbage import long_imports
from fastrl.config.base import CHANGEABLE
from fastrl.config.on_policy import PPOConfig
from fastrl.config.registry import ALGORITHMS
from fastrl.config.settings import settings_of
from fastrl.errors import UsageError

_SCHEDULES = [name for name, each in settings_of(PPOConfig).items() if each.rule.takes_function]
# The user's own code, and options that TOML cannot hold, have to be given again.
_GIVEN_AGAIN = (*CHANGEABLE, "eval_env", "eval_env_option", "critic_encoder", *_SCHEDULES)


@dataclass(frozen=True, kw_only=True)
class _RunFlags(JobFlags):
    out: Annotated[
        Path | None, flag_help("DIR", "The run folder; by default a new one under runs/.")
    ] = None
    resume: Annotated[
        FlagCreatePairsOff[bool],
        flag_help(None, "Continue the run in --out if there is one, as a requeued job needs."),
    ] = False
    seeds: Annotated[
        tuple[str, ...],
        flag_help("INT [INT ...]", "Train these seeds side by side in --out, and summarise them."),
    ] = ()


def train(arguments: list[str]) -> None:
    """Train an algorithm on an environment."""
    if {"-h", "--help"} & set(arguments) and arguments[0].startswith("-"):
        print(_overview())
        return
    algo, env, parsed, settings = read_request("train", _RunFlags, arguments)
    if any(word.partition("=")[0] == "--seeds" for word in arguments):
        _train_seeds(algo, env, parsed, settings)
        return
    with long_imports():
        from fastrl.api import training
        from fastrl.cli.display import progress_display

    encoder, goal_reward = named_functions(parsed)
    with progress_display() as display:
        training.train(
            algo,
            env,
            out=parsed.out,
            resume=parsed.resume,
            config=parsed.config,
            preset=parsed.preset,
            encoder=encoder,
            goal_reward=goal_reward,
            callbacks=[display],
            **settings,
        )


def _train_seeds(algo: str, env: str, flags: _RunFlags, settings: dict[str, Any]) -> None:
    from fastrl.cli.seeds import train_seeds

    if "seed" in settings:
        raise UsageError("give either --seed or --seeds, not both")
    job = requested_job(algo, env, flags, settings)
    seeds = " ".join(flags.seeds).replace(",", " ").split()
    train_seeds(job, seeds, flags.out, resume=flags.resume)


def _overview() -> str:
    listed = "\n".join(f"  {name:<6}{each.config.__doc__}" for name, each in ALGORITHMS.items())
    return (
        "usage: fastrl train ALGO ENV [FLAGS]\n       fastrl train --config FILE.toml [FLAGS]\n\n"
        f"ALGO is one of:\n{listed}\n\n"
        "ENV is an EnvPool id, else a Gymnasium id; or gym:ID, gym:module:ID, py:module:factory,\n"
        "or vec:ID for an id's own batched env.\n"
        "With --dataset it is only for evaluation, and may be left out.\n"
        "\n`fastrl train ALGO --help` lists the flags by topic, the most used first."
    )


@dataclass(frozen=True)
class _ResumeFlags:
    """Continue a run from its last checkpoint. Settings that are left out stay as they were."""

    run: Positional[Path]
    """The folder of a run, or of a group of seeds."""
    fresh_episodes: FlagCreatePairsOff[bool] = False
    """Start new episodes at once, instead of replaying the old ones to go on exactly."""
    env: str | None = None
    """A run on your own env needs it named again."""
    env_option: EnvOptions = ()
    encoder: TrainedEncoder = None
    goal_reward: str | None = None
    """module:name of the goal reward that the run was trained with."""


def resume(arguments: list[str]) -> None:
    """Continue a run, or extend it."""
    _refuse_fixed_settings(arguments)
    schema = with_settings(_ResumeFlags, PPOConfig, only=_GIVEN_AGAIN)
    flags = parse(schema, arguments, "fastrl resume")
    with long_imports():
        from fastrl.api import experiments, training
        from fastrl.cli.display import progress_display
        from fastrl.cli.seeds import train_seeds
        from fastrl.runs.group import GroupFolder

    encoder, goal_reward = named_functions(flags)
    settings = given_settings(flags, PPOConfig, arguments)
    if (group := GroupFolder.at(flags.run)).config.is_file():
        job, stored = experiments.stored_group(group, flags.env, encoder, goal_reward, settings)
        train_seeds(job, stored, group.path, resume=True, fresh_episodes=flags.fresh_episodes)
        return
    with progress_display() as display:
        training.resume(
            flags.run,
            env=flags.env,
            encoder=encoder,
            goal_reward=goal_reward,
            callbacks=[display],
            fresh_episodes=flags.fresh_episodes,
            **settings,
        )


def _refuse_fixed_settings(arguments: list[str]) -> None:
    settings = {field.name for each in ALGORITHMS.values() for field in fields(each.config)}
    fixed = settings - {*_GIVEN_AGAIN, "env_option"}
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
        if flag[2:].replace("-", "_").removeprefix("no_") in fixed:
            raise UsageError(
                f"{flag} defines a run, so resuming cannot change it; "
                "`fastrl train --init-from RUN` starts a new one from its weights"
            )
