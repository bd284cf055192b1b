"""What a user waits for: start-up, and the seconds from launching Python to a target return."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any, NamedTuple

from measure import alternate, print_conditions, print_table


class Race(NamedTuple):
    algo: str
    env: str
    target: float
    eval_every: int


RACES = {
    "cartpole": Race("ppo", "CartPole-v1", 475, 5_000),
    "pendulum": Race("sac", "Pendulum-v1", -200, 1_000),
    "lander": Race("ppo", "LunarLander-v3", 240, 50_000),
    "cheetah": Race("ppo", "HalfCheetah-v5", 5000, 50_000),
}
EPISODES = 20


def run_fastrl(race: Race, seed: int, **settings: Any) -> dict[str, Any]:
    import envpool  # noqa: F401
    import torch  # noqa: F401

    imported = time.perf_counter()
    import fastrl

    report = {}

    class NoteStart(fastrl.Callback):
        def on_start(self, run: fastrl.Run) -> None:
            report["start"] = time.perf_counter() - imported

    with tempfile.TemporaryDirectory() as out:
        summary = fastrl.train(
            race.algo,
            race.env,
            seed=seed,
            out=out,
            target_return=race.target,
            eval_every=race.eval_every,
            eval_episodes=EPISODES,
            callbacks=[NoteStart()],
            **settings,
        ).summary
    return report | {"reached": summary["stopped_by"] == "target_return", "steps": summary["steps"]}


def run_sb3(race: Race, seed: int, **settings: Any) -> dict[str, Any]:
    from zoo import train_to

    return train_to(*race[:3], eval_every=race.eval_every, episodes=EPISODES, seed=seed, **settings)


def launch(library: str, race: Race, seed: int, cache: str, **settings: Any) -> dict[str, Any]:
    """An empty `cache` folder makes the start cold for torch's own cache too."""
    job = json.dumps([library, race, seed, settings])
    variables = os.environ | {
        "FASTRL_CACHE_DIR": cache,
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TMPDIR": cache,
    }
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, "--job", job], env=variables)
    return json.loads(output.splitlines()[-1]) | {"seconds": time.perf_counter() - start}


def race_row(race: Race, seeds: int, *, tiny: bool) -> list[str]:
    """A seed that never reaches the target counts with all the time that it took."""
    ours, theirs = ({"steps": 16, "compile": "off"}, {"steps": 16}) if tiny else ({}, {})
    if tiny and race.algo == "ppo":
        theirs["n_steps"] = 64
    reports: dict[str, list[dict[str, Any]]] = {"fastrl": [], "SB3": []}
    with tempfile.TemporaryDirectory() as cache:
        cold = launch("fastrl", race, 0, cache, **ours)

        def next_seed(library: str, **settings: Any) -> float:
            reports[library].append(launch(library, race, len(reports[library]), cache, **settings))
            return reports[library][-1]["seconds"]

        runs = {
            "fastrl": partial(next_seed, "fastrl", **ours),
            "SB3": partial(next_seed, "SB3", **theirs),
        }
        seconds = alternate(runs, seeds)
    steps = [statistics.median(report["steps"] for report in each) for each in reports.values()]
    misses = [sum(not report["reached"] for report in each) for each in reports.values()]
    return [
        f"{race.algo} {race.env} to {race.target:,}",
        f"{seconds['fastrl']:.1f}",
        f"{cold['seconds']:.1f}",
        f"{seconds['SB3']:.1f}",
        f"{seconds['SB3'].median / seconds['fastrl'].median:.1f}",
        f"{statistics.median(r['start'] for r in reports['fastrl']):.1f} and {cold['start']:.1f}",
        "{:,.0f} and {:,.0f}".format(*steps),
        "{} and {} of {}".format(*misses, seeds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RACES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        # Neither library installs JAX. It is here for SBX, and EnvPool imports it if it can.
        sys.modules["jax"] = None
        library, race, seed, settings = json.loads(arguments.job)
        run = run_fastrl if library == "fastrl" else run_sb3
        print(json.dumps(run(Race(*race), seed, **settings)))
        return

    races = [race for name, race in RACES.items() if arguments.only in (None, name)]
    seeds = arguments.seeds
    if arguments.tiny:
        races, seeds = [race._replace(eval_every=16) for race in races], 1
    print_conditions("torch", "envpool", "stable-baselines3")
    header = ["Seconds", "fastrl, warm", "fastrl, cold", "SB3", "Times sooner, warm"]
    header += ["Start, warm and cold", "Steps, fastrl and SB3", "Seeds that missed"]
    print_table(header, (race_row(race, seeds, tiny=arguments.tiny) for race in races))


if __name__ == "__main__":
    main()
