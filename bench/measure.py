"""What every benchmark shares: fair repetition, and a table that carries its conditions."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

FIRST_SEED = 100  # Presets are tuned on lower seeds, and figures come from these alone.
LEAST_SECONDS = 5.0  # Of one timing. What ends sooner is run again.


def held_out_seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one quantity."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __format__(self, number_format: str) -> str:
        half_range = (max(self.samples) - min(self.samples)) / 2
        return f"{self.median:{number_format}} ±{half_range / abs(self.median):.0%}"


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Figure]:
    """Measures each contender once per round, so that a drifting machine treats all alike."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: Figure([result[name] for result in results]) for name in contenders}


def steps_per_second(train: Callable[[], tuple[int, float]], least_seconds: float) -> float:
    """Calls `train`, which gives its steps and its seconds, until those add up to enough."""
    steps, seconds = train()
    while seconds < least_seconds:
        more = train()
        steps, seconds = steps + more[0], seconds + more[1]
    return steps / seconds


def rates_of(
    runs: Mapping[str, Callable[[], tuple[int, float]]], *, tiny: bool
) -> dict[str, Figure]:
    """Steps a second of trainings in this process, over three alternating rounds."""
    rounds, seconds = (1, 0) if tiny else (3, LEAST_SECONDS)
    timings = {name: partial(steps_per_second, train, seconds) for name, train in runs.items()}
    return alternate(timings, rounds)


def microseconds_per_call(call: Callable[[], object], seconds: float) -> float:
    """The mean over about `seconds` of calls, after one call to warm up."""
    call()
    calls, stride, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        for _ in range(stride):
            call()
        calls += stride
        stride = 1 + calls // 8
    return elapsed / calls * 1e6


def print_conditions(*packages: str) -> None:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    cpu = models[0] if models else platform.machine()
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{cpu}, {len(os.sched_getaffinity(0))} cores; {versions}\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, a row at a time."""
    print("| " + " | ".join(header) + " |")
    print("| --- |" + " --: |" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()
