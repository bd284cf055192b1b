"""`fastrl train`."""

import argparse
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import FlagCreatePairsOff, arg

from fastrl.cli.flags import given_settings, named_function, parse, with_settings
from fastrl.config.recipe import NO_FILE, read_config_file
from fastrl.config.registry import ALGORITHMS, find_algorithm
from fastrl.errors import UsageError, env_only_in_file


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    config: Path | None = None
    """A TOML file of settings, which flags override."""
    preset: Literal["auto", "none"] | None = None
    """Whether to start from the environment's tuned settings; by default, yes."""
    encoder: str | None = None
    """module:name of a function from the env's spec to an nn.Module."""
    goal_reward: str | None = None
    """For --her: module:name of a function from (achieved, desired) goals to rewards."""


@dataclass(frozen=True, kw_only=True)
class _RunFlags(JobFlags):
    out: Path | None = None
    """The run folder; by default a new one under runs/."""
    resume: FlagCreatePairsOff[bool] = False
    """Continue the run in --out if there is one, so that one line serves a requeued job."""
    seeds: Annotated[tuple[str, ...], arg(metavar="INT [INT ...]")] = ()
    """Train these side by side, each in a folder of its own in --out, and summarise them."""


def train(arguments: list[str]) -> None:
    """Train an algorithm on an environment."""
    if {"-h", "--help"} & set(arguments) and arguments[0].startswith("-"):
        print(_overview())
        return
    algo, env, parsed, settings = read_request("train", _RunFlags, arguments)
    if any(word.partition("=")[0] == "--seeds" for word in arguments):
        _train_seeds(algo, env, parsed, settings)
        return
    from fastrl.api import training
    from fastrl.cli.display import progress_display

    with progress_display() as display:
        training.train(
            algo,
            env,
            out=parsed.out,
            resume=parsed.resume,
            config=parsed.config,
            preset=parsed.preset,
            encoder=named_function(parsed.encoder, "encoder"),
            goal_reward=named_function(parsed.goal_reward, "goal reward"),
            callbacks=[display],
            **settings,
        )


def _train_seeds(algo: str, env: str, flags: _RunFlags, settings: dict[str, Any]) -> None:
    from fastrl.api.training import make_job
    from fastrl.cli.seeds import train_seeds

    if "seed" in settings:
        raise UsageError("give either --seed or --seeds, not both")
    encoder = named_function(flags.encoder, "encoder")
    goal_reward = named_function(flags.goal_reward, "goal reward")
    job = make_job(algo, env, flags.config, flags.preset, encoder, goal_reward, settings)
    seeds = " ".join(flags.seeds).replace(",", " ").split()
    train_seeds(job, seeds, flags.out, resume=flags.resume)


def read_request(
    name: str, own_flags: type[JobFlags], arguments: list[str]
) -> tuple[str, str, Any, dict[str, Any]]:
    """Reads `ALGO ENV [FLAGS]`. Gives those two, all flags, and the settings that were typed."""
    command, usage = f"fastrl {name}", f"fastrl {name} ALGO ENV [FLAGS]"
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    flags = arguments[len(names) :]
    if len(names) > 2:
        raise UsageError(f"unexpected argument {names[2]!r}; usage: {usage}")

    # The algorithm decides which flags exist, and a config file may be what names it.
    finder = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    path = finder.parse_known_args(flags)[0].config
    file = NO_FILE if path is None else read_config_file(path.expanduser())
    algo = names[0] if names else file.algo
    env = names[1] if len(names) == 2 else file.env
    if algo is None:
        raise UsageError(f"name an algorithm ({', '.join(ALGORITHMS)}) first: {usage}")
    config_type = find_algorithm(algo).config
    parsed = parse(with_settings(own_flags, config_type), flags, f"{command} {algo} ENV")
    settings = given_settings(parsed, config_type, flags)
    if env is None and "dataset" not in settings | file.settings:
        raise UsageError(f"name an environment before the flags: {command} {algo} CartPole-v1")

    from fastrl.envs import NO_ENV, runs_user_code

    env = NO_ENV if env is None else env
    if len(names) < 2 and runs_user_code(env):
        raise env_only_in_file(path, env, f"{command} {algo} {env} --config {path}")
    return algo, env, parsed, settings


def _overview() -> str:
    listed = "\n".join(f"  {name:<6}{each.config.__doc__}" for name, each in ALGORITHMS.items())
    return (
        "usage: fastrl train ALGO ENV [FLAGS]\n       fastrl train --config FILE.toml [FLAGS]\n\n"
        f"ALGO is one of:\n{listed}\n\n"
        "ENV is an EnvPool id, else a Gymnasium id; or gym:ID, gym:module:ID, py:module:factory.\n"
        "With --dataset it is only for evaluation, and may be left out.\n"
        "\nThe most used flags are --steps, --seed, --seeds, --out, --config and --preset.\n"
        "`fastrl train ALGO --help` lists them all."
    )
