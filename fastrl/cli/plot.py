"""`fastrl plot`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from fastrl.cli.flags import parse
from fastrl.errors import UsageError


@dataclass(frozen=True)
class _Flags:
    """Draw learning curves. Runs that differ only in seed become one: their interquartile mean,
    with a 95% bootstrap interval."""

    runs: Positional[Annotated[tuple[Path, ...], arg(metavar="RUN")]]
    """Folders of runs, of groups of seeds, or of sweeps."""
    out: Path = Path("plot.png")
    """A .png, .svg or .pdf file."""
    x: Literal["steps", "seconds"] = "steps"
    """Seconds leave out start-up and evaluation."""
    metric: tuple[str, ...] = ()
    """Columns of metrics.csv; by default episode/return, or eval/return if more runs have that."""


def plot(arguments: list[str]) -> None:
    """Draw learning curves."""
    flags: _Flags = parse(_Flags, arguments, "fastrl plot")
    if not flags.runs:
        raise UsageError("name the runs before the flags: fastrl plot RUN... [--out FILE]")
    from fastrl.runs import plots

    plots.plot(flags.runs, flags.out.expanduser(), flags.x, flags.metric)
    print(f"wrote {flags.out}")
