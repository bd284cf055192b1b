"""Policies with memory: speed beside RecurrentPPO, the time to start, and returns."""

import argparse
import logging
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from arena import Contender, compete, tiny_settings
from measure import FIRST_SEED, Figure, held_out_seeds, print_conditions, print_table
from whole_process import FASTRL, Race, launch

import fastrl
from fastrl.config.layers import Layers
from fastrl.envs import env_family
from fastrl.runs.machine import usable_cores

ROOT = str(Path(__file__).resolve().parents[1])  # The envs without velocities are in examples/.
CART_POLE, PENDULUM = (f"gym:examples.no_velocity:{x}NoVel-v1" for x in ("CartPole", "Pendulum"))
EPISODES = 100


class Row(NamedTuple):
    algo: str
    env: str
    memory: str
    form: str = ".0f"
    by_success: bool = False

    def __str__(self) -> str:
        return f"{self.algo} {self.env.rpartition(':')[2]}, {self.memory}"


ROWS = [
    Row("ppo", CART_POLE, "lstm"),
    Row("ppo", PENDULUM, "gru"),
    Row("ppo", "gym:popgym:popgym-RepeatPreviousEasy-v0", "gru", ".2f"),
    Row("ppo", "gym:popgym:popgym-PositionOnlyCartPoleEasy-v0", "gru", ".2f"),
    Row("ppo", "MiniGrid-MemoryS7-v0", "gru", ".0%", by_success=True),
    Row("dqn", CART_POLE, "gru"),
    Row("sac", PENDULUM, "gru"),
]


def score(row: Row, memory: str, seed: int, tiny: bool) -> tuple[float, int]:
    """With its steps. A run without memory has the preset of the run with it."""
    logging.disable(logging.WARNING)
    layers = Layers(algo=row.algo, keywords={"memory": row.memory})
    settings: dict[str, Any] = {"preset": layers.choose_preset(row.env, env_family(row.env))}
    settings |= {"steps": 10} if tiny else {}
    with tempfile.TemporaryDirectory() as out:
        settings |= {"out": out, "threads": 1, "eval_every": 0, "eval_episodes": 1}
        run = fastrl.train(row.algo, row.env, memory=memory, seed=seed, **settings)
        played = fastrl.evaluate(out, env=row.env, episodes=1 if tiny else EPISODES)
    # MiniGrid pays only for success.
    scores = [each > 0 if row.by_success else each for each in played.returns]
    return statistics.fmean(scores), run.summary["env_steps"]


def print_returns(rows: list[Row], seeds: int, tiny: bool) -> None:
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:

        def cells(row: Row) -> list[str]:
            runs = [
                [pool.submit(score, row, memory, seed, tiny) for seed in held_out_seeds(seeds)]
                for memory in (row.memory, "none")
            ]
            ours, without = ([run.result()[0] for run in side] for side in runs)
            scores = statistics.median(ours), min(ours), statistics.median(without)
            return [
                str(row),
                f"{max(run.result()[1] for run in runs[0]):,}",
                *(f"{each:{row.form}}" for each in scores),
            ]

        header = ["Preset", "Steps", "Median", "Worst seed", "Without memory"]
        print_table(header, map(cells, rows))


def print_speed(rounds: int, tiny: bool) -> None:
    settings = tiny_settings("ppo-lstm") if tiny else {}
    counts = sorted({1, 1 if tiny else usable_cores()})
    theirs = Contender("ppo-lstm", "recurrent_sb3_trainer", settings, threads=counts)
    contenders = {"fastrl": Contender("ppo-lstm", settings=settings), "RecurrentPPO": theirs}
    ours, peer = compete(contenders, rounds, tiny=tiny).values()
    if not 0.999 <= ours.updates_per_step / peer.updates_per_step <= 1.1:
        raise SystemExit(f"gradient steps per step differ: {ours} and {peer}")
    lead = ours.rate.median / peer.rate.median
    row = ["`ppo-lstm`", f"{ours.rate:,.0f}", f"{peer.rate:,.0f}", f"{lead:.1f}"]
    print_table(["Steps/s", *contenders, "Times RecurrentPPO"], [row])


def start_rows(rounds: int, tiny: bool) -> Iterator[list[str]]:
    def seconds(algo: str, env: str, **settings: Any) -> float:
        with tempfile.TemporaryDirectory() as cache:
            race = Race(algo, env, target=1e9, eval_every=10**6)
            return launch(FASTRL, race, FIRST_SEED, Path(cache), **settings)["start"]

    envs = {"ppo": CART_POLE} | ({} if tiny else {"dqn": CART_POLE, "sac": PENDULUM})
    for algo, env in envs.items():
        settings = {"memory": "lstm", "sequence_length": 128}
        settings |= {"horizon": 128} if algo == "ppo" else {"batch_size": 1024}
        settings |= {"steps": 1100}  # Past the first update.
        yield [algo, f"{Figure([seconds(algo, env, **settings) for _ in range(rounds)]):.2f}"]


def main() -> None:
    parts = "speed", "start", "returns"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rows", default="", help="only the returns whose names hold this text")
    parser.add_argument("--seeds", type=int, default=5, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    tiny, chosen = arguments.tiny, [arguments.only] if arguments.only else parts
    rounds, seeds = (1, 1) if tiny else (arguments.rounds, arguments.seeds)
    sys.path.append(ROOT)
    os.environ["PYTHONPATH"] = ROOT
    print_conditions("torch", "gymnasium", "sb3-contrib", "popgym")
    if "speed" in chosen:
        print_speed(rounds, tiny)
    if "start" in chosen:
        print_table(["LSTM over 128 steps", "Seconds to start"], start_rows(rounds, tiny))
    if "returns" in chosen:
        print_returns([row for row in ROWS if arguments.rows in str(row)], seeds, tiny)


if __name__ == "__main__":
    main()
