"""The commands that use a stored policy: `fastrl eval`, `record` and `export`."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import FlagCreatePairsOff, Positional, arg

from fastrl.cli.flags import EnvOptions, TrainedEncoder, env_options, named_function, parse
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.collect.evaluation import Evaluation
    from fastrl.runs.group import GroupFolder
    from fastrl.runs.statistics import Estimate

WholeNumber = Annotated[str | None, arg(metavar="INT")]  # As text, for the config to convert.


@dataclass(frozen=True)
class PlayFlags:
    """Of each command that plays a stored policy."""

    run: Positional[Path]
    """The run folder."""
    episodes: WholeNumber = None
    """Episodes to play; by default the run's eval_episodes."""
    seed: WholeNumber = None
    """The seed of the episodes; by default the run's, which repeats those of its eval_return."""
    checkpoint: Literal["last", "best"] = "last"
    """The policy at the end, or at its best periodic evaluation."""
    env: str | None = None
    """Play in this env instead. A run on your own env needs it named again."""
    env_option: EnvOptions = ()
    encoder: TrainedEncoder = None
    against: Annotated[str | None, arg(metavar="random|RUN")] = None
    """In self-play, the opponent: a random player, which is the default, or a run's policy."""

    def keywords(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "seed": self.seed,
            "checkpoint": self.checkpoint,
            "env": self.env,
            "env_option": env_options(self.env_option),
            "encoder": named_function(self.encoder, "encoder"),
        }


@dataclass(frozen=True)
class _EvalFlags(PlayFlags):
    """Play a stored policy, or each of a group of seeds, and report the returns."""

    reset_options: Annotated[str | None, arg(metavar="JSON")] = None
    """A JSON list with the options of each episode's reset, to play each scenario once."""
    sample: FlagCreatePairsOff[bool] = False
    """Draw actions from the policy, instead of taking its deterministic ones."""
    render: FlagCreatePairsOff[bool] = False
    """Show the episodes in a window, one after another. Closing it ends them."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def evaluate(arguments: list[str]) -> None:
    """Report the returns of a stored policy or a group of seeds, or watch a policy play."""
    flags: _EvalFlags = parse(_EvalFlags, arguments, "fastrl eval")
    from fastrl.api.policies import play_stored
    from fastrl.envs.batched.keeper import Keeper
    from fastrl.runs.group import GroupFolder

    try:
        scenarios = None if flags.reset_options is None else json.loads(flags.reset_options)
    except ValueError as error:
        example = '\'[{"level": 1}, {"level": 2}]\''
        raise UsageError(f"--reset-options must be JSON, such as {example}: {error}") from error
    keywords = flags.keywords()
    keywords.update(reset_options=scenarios, deterministic=not flags.sample, against=flags.against)
    with Keeper() as keeper:
        play: Callable[[Path], Evaluation] = partial(
            play_stored, keeper=keeper, in_window=flags.render, **keywords
        )
        if (group := GroupFolder.at(flags.run)).config.is_file():
            _evaluate_group(group, play, flags)
            return
        result = play(flags.run)
    if flags.json:
        print(json.dumps(_as_json(result)))
    elif result.returns:
        print(describe_returns(result))
        for key, mean in result.info_means.items():
            print(f"  {key} {mean:,.6g}")
    else:
        print("closed before an episode ended")


def _evaluate_group(
    group: "GroupFolder", play: Callable[[Path], "Evaluation"], flags: _EvalFlags
) -> None:
    from fastrl.api.stored import require_env_named
    from fastrl.runs.statistics import estimate

    seeds, shared = group.read()
    require_env_named(shared, group.path, flags.env)
    if flags.render:
        raise UsageError(f"--render shows one run, such as {group.run(seeds[0]).path}")
    stored = [seed for seed in seeds if group.run(seed).checkpoint(flags.checkpoint).is_file()]
    if not stored:
        raise UsageError(f"no seed in {group.path} has a {flags.checkpoint} checkpoint yet")
    results = {seed: play(group.run(seed).path) for seed in stored}
    score = estimate([result.mean_return for result in results.values()])
    if flags.json:
        by_seed = {seed: _as_json(results[seed]) if seed in results else None for seed in seeds}
        print(json.dumps({**score._asdict(), "seeds": by_seed}))
        return
    for seed in seeds:
        result = results.get(seed)
        outcome = describe_returns(result) if result else f"has no {flags.checkpoint} checkpoint"
        print(f"seed {seed:<{len(str(max(seeds)))}}  {outcome}")
    if len(results) > 1:
        some = "" if len(results) == len(seeds) else f" of the {len(seeds)}"
        print(describe_estimate(score, f"{len(results)}{some} seeds"))


def describe_estimate(score: "Estimate", seeds: str) -> str:
    return (
        f"Interquartile mean {score.iqm:,.1f} over {seeds} "
        f"(95% bootstrap interval {score.low:,.1f} to {score.high:,.1f})."
    )


def _as_json(result: "Evaluation") -> dict[str, Any]:
    mean, std = (result.mean_return, result.std_return) if result.returns else (None, None)
    return _plain(
        {"mean_return": mean, "std_return": std, **vars(result), "info_means": result.info_means}
    )


def _plain(value: Any) -> Any:
    """What strict JSON can hold: null for a number that is not finite, and text for an object."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def describe_returns(result: "Evaluation") -> str:
    from fastrl.collect.agents.matches import Match

    episodes = f"{len(result.returns)} episode{'s' if len(result.returns) > 1 else ''}"
    success = "" if result.success_rate is None else f", {result.success_rate:.0%} successful"
    text = f"return {result.mean_return:,.1f} ± {result.std_return:,.1f} over {episodes}{success}"
    if isinstance(result, Match):
        return f"{text}: {result.wins:,} won, {result.draws:,} drawn, {result.losses:,} lost"
    before = result.metrics().get("return_before")
    return text if before is None else f"{text}; {before:,.1f} before adapting to their tasks"


@dataclass(frozen=True)
class _RecordFlags(PlayFlags):
    """Play a stored policy, and keep its episodes as a video or as a dataset."""

    episodes: WholeNumber = None
    """Episodes to play; by default 1 for a video, and the run's eval_episodes for a dataset."""
    video: Path | None = None
    """The .mp4 or .gif file to write. It needs no display."""
    fps: float | None = None
    """Steps in a second of video. By default the environment's own rate."""
    dataset: Path | None = None
    """The new folder to write, in Minari's format."""
    sample: FlagCreatePairsOff[bool] = False
    """Draw a dataset's actions from the policy, and store their log-probabilities."""


def record(arguments: list[str]) -> None:
    """Keep a stored policy's episodes as a video or a dataset."""
    flags: _RecordFlags = parse(_RecordFlags, arguments, "fastrl record")
    if flags.video and not flags.dataset:
        _record_video(flags, flags.video)
    elif flags.dataset and not flags.video:
        _record_dataset(flags, flags.dataset)
    else:
        raise UsageError("give one of --video FILE and --dataset DIR")


def _record_video(flags: _RecordFlags, path: Path) -> None:
    if flags.sample:
        raise UsageError("--sample is for --dataset; a video shows deterministic actions")
    from fastrl.api.policies import record_video

    keywords = flags.keywords()
    keywords["episodes"] = 1 if flags.episodes is None else flags.episodes
    result = record_video(flags.run, path, fps=flags.fps, against=flags.against, **keywords)
    print(f"wrote {path}: {describe_returns(result)}")


def _record_dataset(flags: _RecordFlags, folder: Path) -> None:
    for flag, value in ("--fps", flags.fps), ("--against", flags.against):
        if value is not None:
            raise UsageError(f"{flag} is for --video")
    from fastrl.api.policies import record_dataset

    dataset = record_dataset(flags.run, folder, sample=flags.sample, **flags.keywords())
    returns = dataset.returns
    print(
        f"wrote {folder}: {len(dataset):,} steps in {len(returns):,} "
        f"episode{'s' if len(returns) > 1 else ''}, mean return {returns.mean():,.1f}"
    )


@dataclass(frozen=True)
class _ExportFlags:
    """Write a policy as one ONNX file or C header: raw observations in, the env's actions out."""

    run: Positional[Path]
    """The run folder."""
    out: Path
    """The file to write, such as policy.onnx or policy.h."""
    checkpoint: Literal["last", "best"] = "last"
    """The policy at the end, or at its best periodic evaluation."""
    encoder: TrainedEncoder = None
    float32: FlagCreatePairsOff[bool] = False
    """For an ONNX runtime that has no float64. A C header never uses it."""


def export(arguments: list[str]) -> None:
    """Write a stored policy as ONNX, or as a C header."""
    flags: _ExportFlags = parse(_ExportFlags, arguments, "fastrl export")
    from fastrl.api import policies
    from fastrl.exporting.c_header import is_header

    encoder = named_function(flags.encoder, "encoder")
    policies.export(
        flags.run, flags.out, checkpoint=flags.checkpoint, encoder=encoder, float32=flags.float32
    )
    checked = ", which acts in onnxruntime as the policy does"
    print(f"wrote {flags.out}{'' if is_header(flags.out) else checked}")
