"""`fastrl record`."""

from dataclasses import dataclass
from pathlib import Path

from fastrl.cli.commands import PlayFlags, describe_returns
from fastrl.cli.flags import parse
from fastrl.errors import UsageError


@dataclass(frozen=True)
class _Flags(PlayFlags):
    """Play a stored policy, and keep its episodes as a video."""

    episodes: int | None = None
    """By default 1."""
    video: Path | None = None
    """The .mp4 or .gif file to write. It needs no display."""
    fps: float | None = None
    """Steps in a second of video. By default the environment's own rate."""


def record(arguments: list[str]) -> None:
    """Keep a stored policy's episodes as a video."""
    flags: _Flags = parse(_Flags, arguments, "fastrl record")
    if flags.video is None:
        raise UsageError("say what to record: --video FILE")
    from fastrl.api.shipping import record_video

    episodes = 1 if flags.episodes is None else flags.episodes
    keywords = flags.keywords()
    keywords["episodes"] = episodes
    result = record_video(flags.run, flags.video, fps=flags.fps, **keywords)
    print(f"wrote {flags.video}: {describe_returns(result)}")
