"""What a subclass costs and gains: PPO beside examples/rnd.py, where only the goal pays."""

import argparse
import logging
import runpy
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from measure import FIRST_SEED, held_out_seeds, print_conditions, print_table, rates_of

import fastrl

MAZE = "MiniGrid-DoorKey-8x8-v0"
STEPS = 500_000
LABELS = {"ppo": "PPO", "rnd": "With random network distillation"}


def summary_of(algo: str, seed: int, steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        return fastrl.train(algo, MAZE, out=out, seed=seed, steps=steps, eval_every=0).summary


def timed(algo: str, steps: int) -> tuple[int, float]:
    summary = summary_of(algo, FIRST_SEED, steps)
    return summary["env_steps"], summary["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    seeds, steps = (1, 10) if arguments.tiny else (arguments.seeds, STEPS)
    logging.disable(logging.WARNING)
    runpy.run_path(str(Path(__file__).parents[1] / "examples/rnd.py"))
    print_conditions("torch", "envpool")
    returns = {  # These runs come first, as the warm-up of the timed ones.
        algo: [summary_of(algo, seed, steps)["eval_return"] for seed in held_out_seeds(seeds)]
        for algo in LABELS
    }
    rates = rates_of({algo: partial(timed, algo, steps) for algo in LABELS}, tiny=arguments.tiny)
    rows = (
        [label, f"{rates[algo]:,.0f}", ", ".join(f"{each:.2f}" for each in returns[algo])]
        for algo, label in LABELS.items()
    )
    print_table([MAZE, "Steps/s", "Return of each seed"], rows)


if __name__ == "__main__":
    main()
