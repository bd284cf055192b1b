"""Returns on envs in raw units, with the default preset and with none."""

import argparse
import logging
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from measure import print_conditions, print_table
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--tuned", action="store_true", help="the envs that it was tuned on")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    print_conditions("torch")
    envs = TUNED_ON if arguments.tuned else CHECKED_ON
    seeds = arguments.seeds[:1] if arguments.tiny else arguments.seeds

    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:

        def cell(algo: str, env: type) -> str:
            runs = [
                [pool.submit(score, algo, env, preset, seed, arguments.tiny) for seed in seeds]
                for preset in ("none", "auto")
            ]
            without, default = ([run.result() for run in side] for side in runs)
            medians = (f"{statistics.median(side):,.4g}" for side in (without, default))
            return f"{' → '.join(medians)} ({min(default):,.4g})"

        rows = ([env.__name__, *(cell(algo, env) for algo in SETTINGS)] for env in envs)
        print_table(["No preset → default (its worst seed)", *SETTINGS], rows)


if __name__ == "__main__":
    main()
