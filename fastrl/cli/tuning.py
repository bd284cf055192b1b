"""The commands that search for settings: `fastrl sweep` for returns, `autotune` for speed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from fastrl.cli.flags import (
    JobFlags,
    given_settings,
    named_functions,
    parse,
    read_request,
    requested_job,
    train_command,
    with_settings,
)
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.config.settings import Rule, Setting
from fastrl.errors import TrainingError, UsageError
from fastrl.files import require_folder_for, written_whole

if TYPE_CHECKING:
    from fastrl.experiments.sweep import Trial

_SETTINGS = ("time_limit", "threads", "device", "compile", "ray_address")
_TRIALS = Setting("--trials", int, 20, Rule(low=1, high=10_000))
_MAX_SECONDS = 3600
_OVERVIEW = """\
usage: fastrl autotune ALGO ENV [--seconds 3] [--out autotune.toml] [FLAGS]

Times sync and async collection with several thread counts and batch widths, and writes the
fastest as a config for `fastrl train --config`. Settings given as flags stay as they are.
`fastrl autotune ALGO --help` lists them all."""


@dataclass(frozen=True)
class _SweepFlags:
    """Search the [space] table of a config file for the settings with the best return.
    The same command continues a sweep that was stopped."""

    file: Positional[Path]
    """A config file that names its algo and env, and has a [space] table."""
    out: Path | None = None
    """The sweep's folder; by default runs/sweep-NAME, after the file."""
    trials: Annotated[str, arg(metavar="INT")] = str(_TRIALS.default)
    """How many in all; more extend a sweep that has finished."""
    prune: bool = True
    """Stop a trial whose evaluations fall below the median of those before it."""
    env: str | None = None
    """Your own env must be named here, since a file never imports code."""
    encoder: str | None = None
    """module:name of a function from the env's spec to an nn.Module."""
    goal_reward: str | None = None
    """For her: module:name of a function from (achieved, desired) goals to rewards."""


def sweep(arguments: list[str]) -> None:
    """Search for the best settings."""
    schema = with_settings(
        _SweepFlags, OnPolicyConfig, only=(*_SETTINGS, "eval_env", "critic_encoder")
    )
    flags = parse(schema, arguments, "fastrl sweep")
    trials = _TRIALS.convert(flags.trials)
    from fastrl.api.experiments import read_sweep
    from fastrl.api.training import start_or_resume
    from fastrl.cli.display import describe_preset, many_runs_display
    from fastrl.envs import runs_user_code
    from fastrl.experiments.sweep import Sweep, best_of

    out = (flags.out or Path("runs", f"sweep-{flags.file.stem}")).expanduser()
    job, space = read_sweep(
        flags.file.expanduser(),
        out,
        flags.env,
        *named_functions(flags),
        given_settings(flags, OnPolicyConfig, arguments),
    )
    print(f"Trials begin from {describe_preset(job.run_spec.preset)}.")
    search = Sweep(job=job, space=space, path=out, trials=trials, prune=flags.prune)
    with many_runs_display() as show:
        ended = search.run(
            start_or_resume, show, lambda trial: print(_trial_line(trial), flush=True)
        )

    failed = sum(trial.failure is not None for trial in ended)
    pruned = sum(trial.score is None for trial in ended) - failed
    print(f"\n{len(ended):,} trials have ended in {out}: {pruned:,} pruned, {failed:,} failed.")
    if len(ended) < trials:
        print("The time limit has passed. The same command continues the sweep.")
    if best := best_of(ended):
        run_spec = job.run_spec
        names = [run_spec.algorithm.name, run_spec.env] if runs_user_code(run_spec.env) else []
        command = train_command(names, search.best_config, flags, run_spec.config)
        print(f"Best is {_trial_line(best)}\nTrain with: {command}")
    elif len(ended) >= trials:
        raise TrainingError("no trial ended with a return")


def _trial_line(trial: "Trial") -> str:
    values = (
        f"{n}={x:.4g}" if isinstance(x, float) else f"{n}={x}" for n, x in trial.settings.items()
    )
    outcome = "pruned" if trial.score is None else f"return {trial.score:,.1f}"
    line = f"trial {trial.number} ({' '.join(values)})"
    return f"{line}: failed: {trial.failure}" if trial.failure else f"{line}: {outcome}"


@dataclass(frozen=True, kw_only=True)
class _AutotuneFlags(JobFlags):
    out: Annotated[Path, arg(help="The config file to write.")] = Path("autotune.toml")
    seconds: Annotated[float, arg(help="How long each trial is timed for.")] = 3.0


def autotune(arguments: list[str]) -> None:
    """Find the fastest threads and collection mode for a run."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(_OVERVIEW)
        return
    algo, env, flags, settings = read_request("autotune", _AutotuneFlags, arguments)
    out = flags.out.expanduser()
    if not 0 < flags.seconds <= _MAX_SECONDS:
        raise UsageError(f"--seconds must be above 0 and at most {_MAX_SECONDS:,}")
    if out.exists():
        raise UsageError(f"{out} already exists; remove it, or choose another --out")
    require_folder_for(out)

    from fastrl.experiments import autotune as tuning

    run_spec, fastest = tuning.autotune(
        requested_job(algo, env, flags, settings),
        seconds=flags.seconds,
        fixed=settings,
        report=lambda trial: print(_timing_line(*trial), flush=True),
    )
    with written_whole(out) as file:
        file.write(run_spec.to_toml().encode())
    command = train_command([algo, env], out, flags, run_spec.config)
    print(f"\nFastest:\n{_timing_line(*fastest)}\nTrain with: {command}")


def _timing_line(settings: dict[str, Any], steps_per_second: float) -> str:
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    return f"{steps_per_second:>10,.0f} steps/s  {flags}"
