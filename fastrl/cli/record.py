"""`fastrl record`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff

from fastrl.cli.evaluate import PlayFlags, WholeNumber, describe_returns
from fastrl.cli.flags import parse
from fastrl.errors import UsageError


@dataclass(frozen=True)
class _Flags(PlayFlags):
    """Play a stored policy, and keep its episodes as a video or as a dataset."""

    episodes: WholeNumber = None
    """By default 1 for a video, and the run's eval_episodes for a dataset."""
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
    flags: _Flags = parse(_Flags, arguments, "fastrl record")
    if flags.video and not flags.dataset:
        _record_video(flags, flags.video)
    elif flags.dataset and not flags.video:
        _record_dataset(flags, flags.dataset)
    else:
        raise UsageError("give one of --video FILE and --dataset DIR")


def _record_video(flags: _Flags, path: Path) -> None:
    if flags.sample:
        raise UsageError("--sample is for --dataset; a video shows the likeliest actions")
    from fastrl.api.shipping import record_video

    keywords = flags.keywords()
    keywords["episodes"] = 1 if flags.episodes is None else flags.episodes
    result = record_video(flags.run, path, fps=flags.fps, **keywords)
    print(f"wrote {path}: {describe_returns(result)}")


def _record_dataset(flags: _Flags, folder: Path) -> None:
    if flags.fps is not None:
        raise UsageError("--fps is for --video")
    from fastrl.api.datasets import record_dataset

    dataset = record_dataset(flags.run, folder, sample=flags.sample, **flags.keywords())
    returns = dataset.returns
    print(
        f"wrote {folder}: {len(dataset):,} steps in {len(returns):,} "
        f"episode{'s' if len(returns) > 1 else ''}, mean return {returns.mean():,.1f}"
    )
