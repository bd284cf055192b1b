"""Returns on envs in raw units, with the default preset and with none."""

import argparse
import logging
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from measure import FIRST_SEED, held_out_seeds, print_conditions, print_table
from own_envs import CHECKED_ON, TUNED_ON

import fastrl
from fastrl.runs.machine import usable_cores

SMALL = {"steps": 10_000, "hidden": (64, 64)}
SETTINGS = {"ppo": {"steps": 60_000}, "dqn": {"steps": 30_000}, "td3": SMALL, "sac": SMALL}


def score(algo: str, env: type, preset: str, seed: int, tiny: bool) -> float:
    logging.disable(logging.WARNING)  # The hints.
    settings = SETTINGS[algo] | ({"steps": 10, "eval_episodes": 1} if tiny else {})
    with tempfile.TemporaryDirectory() as out:
        run = fastrl.train(
            algo,
            env,
            env_option={"discrete": algo == "dqn"},
            preset=preset,
            seed=seed,
            out=out,
            threads=1,
            eval_every=0,
            **settings,
        )
    return run.summary["eval_return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--tuned", action="store_true", help="the envs that it was tuned on")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    print_conditions("torch")
    envs = TUNED_ON if arguments.tuned else CHECKED_ON
    seeds = held_out_seeds(1 if arguments.tiny else arguments.seeds)

    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:

        def cells(algo: str, env: type) -> list[str]:
            runs = [
                [pool.submit(score, algo, env, preset, seed, arguments.tiny) for seed in seeds]
                for preset in ("none", "auto")
            ]
            without, default = ([run.result() for run in side] for side in runs)
            scores = statistics.median(without), statistics.median(default), min(default)
            return [env.__name__, algo.upper(), *(f"{each:,.4g}" for each in scores)]

        header = ["Problem", "Algorithm", "Median with no preset", "Median with `default`"]
        header += ["Worst seed with `default`"]
        print_table(header, (cells(algo, env) for env in envs for algo in SETTINGS))


if __name__ == "__main__":
    main()
