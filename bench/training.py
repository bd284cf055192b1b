"""Training throughput beside Stable-Baselines3, SBX and rl_games, on the same workloads."""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import trainers
from measure import Figure, alternate, print_conditions, print_table
from trainers import Result, Trainer, Workload

from fastrl.nets.precision import has_bf16
from fastrl.runs.machine import GOMP_SPINCOUNT, usable_cores

NAMES = "ppo-small ppo-wide a2c ppo-mujoco ppo-atari dqn sac td3 sac-small".split()  # noqa: SIM905
PEERS = "SB3", "SBX", "rl_games"
ALONE = "EnvPool alone"
AS_THE_COMMAND_LINE = {"GOMP_SPINCOUNT": GOMP_SPINCOUNT}  # What `fastrl train` sets for itself.

Maker = Callable[..., Trainer]


def contenders(workload: Workload) -> dict[str, Maker]:
    """Each makes a trainer from a thread count."""

    def variant(**settings: object) -> Maker:
        return partial(trainers.fastrl_trainer, workload.with_settings(**settings))

    makers = {"fastrl": variant(), "SB3": partial(trainers.sb3_trainer, workload)}
    if not workload.is_atari:  # Gymnasium's games need wrappers, which an id cannot name.
        makers["on Gymnasium"] = partial(trainers.fastrl_trainer, workload, prefix="gym:")
    if workload.algo != "a2c" and not workload.is_atari:
        makers["SBX"] = partial(trainers.sbx_trainer, workload)
    if workload.name == "ppo-mujoco":
        makers["rl_games"] = partial(trainers.rl_games_trainer, workload)
        makers[ALONE] = partial(trainers.envpool_alone, workload)
    if workload.name == "sac-small":
        makers["prioritized"] = variant(replay="prioritized")
    if workload.name in ("sac", "td3", "ppo-atari") and has_bf16():
        makers["bf16"] = variant(precision="bf16")
    return makers


_trainers: dict[str, Trainer] = {}  # In a contender's process, that of the current workload.


def _train_here(key: str, make: Maker, threads: int | None) -> Result:
    if key not in _trainers:
        _trainers.clear()
        _trainers[key] = make(threads)
    return _trainers[key]()


class Arena(ExitStack):
    """Keeps a process for each contender and thread count, so that none affects another."""

    def __init__(self) -> None:
        super().__init__()
        self._processes: dict[tuple[str, int | None], ProcessPoolExecutor] = {}

    def train(self, workload: str, name: str, make: Maker, threads: int | None) -> Result:
        slot = name if name in (*PEERS, ALONE) else "fastrl", threads
        if slot not in self._processes:
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._processes[slot] = self.enter_context(process)
        with patch.dict(os.environ, AS_THE_COMMAND_LINE if slot[0] == "fastrl" else {}):
            # The first of these starts the process.
            running = self._processes[slot].submit(_train_here, f"{workload} {name}", make, threads)
        return running.result()


def measure(arena: Arena, workload: Workload, rounds: int, tiny: bool) -> dict[str, Figure]:
    """Steps per second. A first run warms each contender up, and finds a peer's best threads."""
    runs, updates_per_step = {}, {}
    for name, make in contenders(workload).items():
        counts = sorted({1, 1 if tiny else usable_cores()}) if name in (*PEERS, ALONE) else [None]
        trials = {count: arena.train(workload.name, name, make, count) for count in counts}
        best = min(trials, key=lambda count: trials[count].seconds / trials[count].steps)
        runs[name] = partial(arena.train, workload.name, name, make, best)
        updates_per_step[name] = trials[best].gradient_steps / trials[best].steps
    require_same_work(workload.name, updates_per_step)
    return alternate({name: partial(trainers.rate_of, run) for name, run in runs.items()}, rounds)


def require_same_work(workload: str, updates_per_step: dict[str, float]) -> None:
    """fastrl may do a little more: rows that only reset an env fill a rollout but are no steps."""
    for peer in updates_per_step.keys() & PEERS:
        if not 0.999 <= updates_per_step["fastrl"] / updates_per_step[peer] <= 1.1:
            raise SystemExit(f"{workload}: gradient steps per step differ: {updates_per_step}")


def shrunk(workload: Workload) -> Workload:
    """Just enough to show that every contender still runs."""
    if workload.algo == "ppo":
        small = {"num_envs": 2, "horizon": 16, "minibatch_size": 16, "epochs": 1, "steps": 20}
    else:
        small = {"steps": 40}
    return workload.with_settings(compile="off", **small)


def throughput_row(name: str, rates: dict[str, Figure]) -> list[str]:
    ours = rates["fastrl"].median
    best = max(rates[peer].median for peer in PEERS if peer in rates)
    columns = "fastrl", "on Gymnasium", *PEERS
    cells = [f"{rates[column]:,.0f}" if column in rates else "" for column in columns]
    return [f"`{name}`", *cells, f"{ours / rates['SB3'].median:.1f}", f"{ours / best:.1f}"]


def variant_rows(results: dict[str, dict[str, Figure]]) -> list[list[str]]:
    return [
        [f"`{name}`, {variant}", f"{rate:,.0f}", f"{rate.median / rates['fastrl'].median:.2f}"]
        for name, rates in results.items()
        for variant, rate in rates.items()
        if variant not in ("fastrl", "on Gymnasium", *PEERS)
    ]


def draw_chart(results: dict[str, dict[str, Figure]], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(7, 4.6), layout="constrained")
    axes = canvas.subplots()
    colours = {"fastrl": "#d9480f", "on Gymnasium": "#ffc078", "SBX": "#748ffc", "SB3": "#adb5bd"}
    for place, (name, colour) in enumerate(colours.items()):
        bars = {
            row + (place - 1.5) / 4.6: rates[name].median / rates["SB3"].median
            for row, rates in enumerate(results.values())
            if name in rates
        }
        label = name.replace("on ", "fastrl on ")
        drawn = axes.barh(list(bars), list(bars.values()), 1 / 4.6, color=colour, label=label)
        if name == "fastrl":
            axes.bar_label(drawn, fmt="{:.1f}x", padding=3)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("Steps per second, as a multiple of Stable-Baselines3's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    canvas.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="also draw the ratios to this image")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {NAMES}")

    print_conditions("torch", "envpool", "gymnasium", "stable-baselines3", "sbx-rl", "rl-games")
    results: dict[str, dict[str, Figure]] = {}

    def row(arena: Arena, name: str) -> list[str]:
        workload = shrunk(Workload.read(name)) if arguments.tiny else Workload.read(name)
        rounds = 1 if arguments.tiny else arguments.rounds
        results[name] = measure(arena, workload, rounds, arguments.tiny)
        return throughput_row(name, results[name])

    header = ["Steps/s", "fastrl", "fastrl on Gymnasium", *PEERS, "Times SB3", "Times the best"]
    with Arena() as arena:
        print_table(header, (row(arena, name) for name in arguments.workloads))
    if variants := variant_rows(results):
        print_table(["Variant", "Steps/s", "Times fastrl above"], variants)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
