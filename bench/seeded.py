"""The command line of the benchmarks that train on several seeds and keep their runs."""

import argparse
import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import FIRST_SEED

ROOT = Path(__file__).parents[1]
SOURCES = "fastrl/**/*.py", "fastrl/**/*.toml", "csrc/**/*.*"


def source_digest() -> str:
    """Names this state of the code and the presets."""
    files = sorted(file for pattern in SOURCES for file in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def command_line(description: str, *, out: str, seeds: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", help="only rows that match this regex")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"how many, from {FIRST_SEED} on")
    # A finished run is not trained again, so one folder for all versions would give old figures.
    folder = Path(out, source_digest())
    parser.add_argument("--out", type=Path, default=folder, help="where runs are kept and resumed")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    return parser


@contextmanager
def parsed(parser: argparse.ArgumentParser) -> Iterator[argparse.Namespace]:
    """With `--tiny` there is one seed, and the runs last only as long as the block."""
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.tiny:
            arguments.out, arguments.seeds = Path(scratch), 1
        yield arguments
