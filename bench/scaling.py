"""Throughput from 8 to 4,096 environments, and memory over a run ten times the usual length."""

import argparse
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import psutil
from measure import Figure, print_conditions, print_table, rates_of
from trainers import timed_ppo

import fastrl

MODES = "sync", "async"
SHOWN_LENGTHS = 1, 2, 5, 10


def print_speeds(widths: Sequence[int], rollout: int, tiny: bool, settings: dict[str, Any]) -> None:
    """Every width learns from rollouts of one size, so only collecting differs."""
    timed = partial(timed_ppo, "CartPole-v1", **settings)
    runs = {
        f"{width} {mode}": partial(timed, num_envs=width, horizon=rollout // width, collect=mode)
        for width in widths
        for mode in MODES
    }
    rates = rates_of(runs, tiny=tiny)
    unit = rates[f"{widths[1]} sync"].median

    def multiple(width: int, mode: str) -> str:
        return f"{Figure([rate / unit for rate in rates[f'{width} {mode}'].samples]):.2f}"

    print(f"PPO on CartPole-v1, as multiples of {unit:,.0f} steps/s.\n")
    rows = ([f"{width:,}", *(multiple(width, mode) for mode in MODES)] for width in widths)
    print_table(["Envs", *MODES], rows)


class MemoryWatch(fastrl.Callback):
    def __init__(self) -> None:
        self.megabytes: dict[int, float] = {}

    def on_log(self, run: fastrl.Run, metrics: dict[str, float]) -> None:
        self.megabytes[run.env_steps] = psutil.Process().memory_info().rss / 1e6

    def at(self, steps: int) -> float:
        return next(size for when, size in self.megabytes.items() if when >= steps)


def memory_row(algo: str, mode: str, usual: int, settings: dict[str, Any]) -> list[str]:
    """With the logging, evaluation and checkpoints of any run."""
    watch = MemoryWatch()
    settings = settings | {"collect": mode, "steps": 10 * usual, "callbacks": [watch]}
    with tempfile.TemporaryDirectory() as out:
        fastrl.train(algo, "CartPole-v1", out=out, preset="none", **settings)
    sizes = (f"{watch.at(length * usual):,.1f}" for length in SHOWN_LENGTHS)
    return [f"{algo.upper()}, {mode}, {10 * usual:,} steps", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    common = {"compile": "off" if tiny else "auto"}
    widths, rollout = ((2, 8), 32) if tiny else ((8, 64, 512, 4096), 8192)
    ppo = {"minibatch_size": 2048, "epochs": 4, **common}
    runs = {
        "ppo": (32 if tiny else 100_000, {"num_envs": 8 if tiny else 64, **ppo}),
        "dqn": (10 if tiny else 10_000, {"num_envs": 8, "buffer_size": 10_000, **common}),
    }

    print_conditions("torch", "envpool")
    print_speeds(widths, rollout, tiny, {"steps": 15 * rollout, **ppo})
    # A new process for each, since a run could grow unseen into what an earlier one has freed.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = ((algo, mode, *run) for algo, run in runs.items() for mode in MODES)
        print_table(
            ["Resident MB after", *(f"{length}0%" for length in SHOWN_LENGTHS)],
            (pool.submit(memory_row, *job).result() for job in jobs),
        )


if __name__ == "__main__":
    main()
