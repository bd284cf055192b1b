"""Builds the C++ programs of native/ for this very CPU, and runs them."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

SOURCES = Path(__file__).parent / "native"


def build(name: str, *flags: str) -> Callable[..., float]:
    """Gives a function that runs the program with some arguments, for the number that it prints."""
    folder = tempfile.TemporaryDirectory()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O3", "-march=native", "-pthread"]
    source, program = SOURCES / f"{name}.cpp", Path(folder.name, name)
    subprocess.run([*compiler, "-ffp-contract=fast", source, "-o", program, *flags], check=True)

    def run(*arguments: object, folder: object = folder, **variables: str) -> float:
        """The folder lives as long as this function."""
        command = [program, *map(str, arguments)]
        return float(subprocess.check_output(command, env=os.environ | variables))

    return run
