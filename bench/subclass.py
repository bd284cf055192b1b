"""What a subclass costs and gains: PPO beside examples/rnd.py, where only the goal pays."""

import argparse
import logging
import runpy
import tempfile
from pathlib import Path

from measure import FIRST_SEED, Figure, held_out_seeds, print_conditions, print_table

import fastrl

MAZE = "MiniGrid-DoorKey-8x8-v0"
STEPS = 500_000


def rate_and_return(algo: str, seed: int, steps: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        run = fastrl.train(algo, MAZE, out=out, seed=seed, steps=steps, eval_every=0)
    return run.summary["steps_per_second"], run.summary["eval_return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    seeds, steps = (1, 10) if arguments.tiny else (arguments.seeds, STEPS)
    logging.disable(logging.WARNING)
    runpy.run_path(str(Path(__file__).parents[1] / "examples/rnd.py"))
    print_conditions("torch", "envpool")
    results: dict[str, list[tuple[float, float]]] = {"ppo": [], "rnd": []}
    for seed in held_out_seeds(seeds):
        for algo, runs in results.items():
            runs.append(rate_and_return(algo, seed, steps))
    rows = []
    for algo, runs in results.items():
        rates, returns = zip(*runs, strict=True)
        rows.append([algo, f"{Figure(list(rates)):,.0f}", ", ".join(f"{x:.2f}" for x in returns)])
    print_table([MAZE, "Steps/s", "Return, by seed"], rows)


if __name__ == "__main__":
    main()
