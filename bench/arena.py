"""Times trainers in turn, each in a fresh process, so that none affects another.

A contender is described in plain data, since the release's process has another fastrl, whose
classes differ from ours. Run as a script, this file is that process.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import release
import trainers
from measure import LEAST_SECONDS, Figure, alternate, steps_per_second
from trainers import Result, Workload

from fastrl.runs.machine import GOMP_SPINCOUNT


@dataclass(frozen=True)
class Contender:
    workload: str
    trainer: str = "fastrl_trainer"  # A function of trainers.py.
    settings: Mapping[str, Any] = field(default_factory=dict)  # They replace the workload's.
    options: Mapping[str, Any] = field(default_factory=dict)  # Keywords for that function.
    encoder: str | None = None  # module:name
    threads: Sequence[int | None] = (None,)  # The fastest of these counts is used.
    is_release: bool = False

    def as_release(self) -> Self:
        return replace(self, is_release=True)


class Outcome(NamedTuple):
    rate: Figure  # Steps per second.
    updates_per_step: float
    peak_mb: float  # The most resident memory of a fresh process that trains once.


def compete(contenders: Mapping[str, Contender], rounds: int, *, tiny: bool) -> dict[str, Outcome]:
    """A first run warms each contender up, and finds its best thread count."""
    least_seconds = 0.0 if tiny else LEAST_SECONDS
    with ExitStack() as stack:
        players = {}
        for name, contender in contenders.items():
            if contender.is_release and contender.settings.get("compile") != "off":
                # Fills its cache, since compiling would count towards its peak memory.
                Player(contender, contender.threads[0]).close()
            trials = []
            for count in contender.threads:
                trials.append(Player(contender, count))
                stack.callback(trials[-1].close)
            trials.sort(key=lambda player: player.first.seconds / player.first.steps)
            players[name], *slower = trials
            for player in slower:
                player.close()
        timings = {name: lambda p=player: p.rate(least_seconds) for name, player in players.items()}
        rates = alternate(timings, rounds)
    return {
        name: Outcome(rates[name], player.first.gradient_steps / player.first.steps, player.peak_mb)
        for name, player in players.items()
    }


def tiny_settings(workload: str) -> dict[str, Any]:
    """Just enough to show that a contender still runs."""
    if Workload.read(workload).algo == "ppo":
        return {"num_envs": 2, "horizon": 16, "minibatch_size": 16, "epochs": 1, "steps": 20}
    return {"steps": 40}


class Player:
    """A contender's process, which has trained once."""

    def __init__(self, contender: Contender, threads: int | None) -> None:
        variables = dict(os.environ)
        if contender.is_release:
            variables["GOMP_SPINCOUNT"] = GOMP_SPINCOUNT  # As its manual advises.
            variables["FASTRL_CACHE_DIR"] = str(release.CACHE)
        python = release.PYTHON if contender.is_release else sys.executable
        self._contender = contender
        self._process = subprocess.Popen(
            [python, __file__, json.dumps([asdict(contender), threads])],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.first, self.peak_mb = self._train()

    def rate(self, least_seconds: float) -> float:
        def train() -> tuple[int, float]:
            result = self._train()[0]
            return result.steps, result.seconds

        return steps_per_second(train, least_seconds)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()

    def _train(self) -> tuple[Result, float]:
        print(file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{self._contender} ended with status {self._process.wait()}")
        *result, peak_mb = json.loads(answer)
        return Result(*result), peak_mb


def _peak_mb() -> float:
    """Unlike `getrusage`, this leaves out the memory of the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _serve(contender: Contender, threads: int | None) -> None:
    """Trains once for each line of input."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not be taken for an answer.
    if contender.trainer != "sbx_trainer":
        # Only SBX installs JAX, and EnvPool would import it at the others' expense.
        sys.modules["jax"] = None
    options = dict(contender.options)
    if contender.encoder:
        module, name = contender.encoder.split(":")
        options["encoder"] = getattr(importlib.import_module(module), name)
    workload = Workload.read(contender.workload).with_settings(**contender.settings)
    train = getattr(trainers, contender.trainer)(workload, threads, **options)
    for _ in sys.stdin:
        print(json.dumps([*train(), _peak_mb()]), file=answers, flush=True)


if __name__ == "__main__":
    described, threads = json.loads(sys.argv[1])
    _serve(Contender(**described), threads)
