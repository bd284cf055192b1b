"""The command line of the benchmarks that train on several seeds and keep their runs."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import FIRST_SEED


def command_line(description: str, *, out: str, seeds: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", help="only rows that match this regex")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--out", type=Path, default=Path(out))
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
