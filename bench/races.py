"""Seconds to a return, algorithm against algorithm, each with its preset and on new seeds.

Each run is a process of its own, and goes on to its preset's end. The release's caches are warm.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import learning_rows
import release
from measure import FIRST_SEED, held_out_seeds, print_conditions, print_table
from whole_process import EPISODES

TINY = {"steps": 16, "compile": "off", "eval_episodes": 1, "max_episode_steps": 5}


class Contender(NamedTuple):
    name: str
    algo: str
    settings: tuple[tuple[str, Any], ...] = ()
    is_release: bool = False


class Race(NamedTuple):
    env: str
    target: float
    eval_every: int
    seeds: int
    contenders: list[Contender]


PPO, DQN, PQN, SAC, XQC = (Contender(name, name) for name in ("ppo", "dqn", "pqn", "sac", "xqc"))
RAINBOW = Contender("Rainbow", "dqn", learning_rows.RAINBOW)
TQC = Contender("TQC", "sac", learning_rows.TQC)
OLD_DQN, OLD_SAC = (Contender(f"{algo} of 0.1.0", algo, is_release=True) for algo in ("dqn", "sac"))
RACES = [
    Race("CartPole-v1", 475, 5_000, 5, [OLD_DQN, DQN, RAINBOW, PQN, PPO]),
    Race("Acrobot-v1", -90, 10_000, 5, [OLD_DQN, DQN, RAINBOW, PQN, PPO]),
    Race("Pendulum-v1", -200, 1_000, 5, [SAC, TQC, XQC]),
    Race("HalfCheetah-v5", 10_000, 50_000, 3, [OLD_SAC, SAC]),
    Race("Ant-v5", 6_000, 100_000, 1, [XQC]),
    Race("Humanoid-v5", 6_000, 100_000, 1, [XQC]),
    Race("Pong-v5", 18, 300_000, 1, [PQN]),
    Race("Breakout-v5", 100, 500_000, 1, [PQN]),
]


def run_here(algo: str, env: str, target: float, settings: dict[str, Any]) -> dict[str, Any]:
    """Its times are those of the clock, which processes share."""
    import fastrl

    report: dict[str, Any] = {}

    class Watch(fastrl.Callback):
        def on_start(self, run: fastrl.Run) -> None:
            report["started"] = time.time()

        def on_evaluation(self, run: fastrl.Run, evaluation: Any) -> None:
            if statistics.mean(evaluation.returns) >= target:
                report.setdefault("reached", time.time())

    with tempfile.TemporaryDirectory() as out:
        summary = fastrl.train(algo, env, out=out, callbacks=[Watch()], **settings).summary
    if summary["eval_return"] >= target:
        report.setdefault("reached", time.time())
    return report | {"ended": time.time(), "return": summary["eval_return"]}


def launch(race: Race, contender: Contender, seed: int, **more: Any) -> dict[str, Any]:
    settings = {"seed": seed, "eval_every": race.eval_every, "eval_episodes": EPISODES}
    job = json.dumps(
        [contender.algo, race.env, race.target, settings | dict(contender.settings) | more]
    )
    python, variables = sys.executable, dict(os.environ)
    if contender.is_release:
        python, variables["FASTRL_CACHE_DIR"] = str(release.PYTHON), str(release.CACHE)
    launched = time.time()
    output = subprocess.check_output([python, __file__, "--job", job], env=variables)
    return json.loads(output.splitlines()[-1]) | {"launched": launched}


def row_of(race: Race, contender: Contender, seeds: int, **more: Any) -> list[str]:
    if contender.is_release:  # Compiles its update.
        launch(race, contender, 0, **more | {"time_limit": 1})
    reports = [launch(race, contender, seed, **more) for seed in held_out_seeds(seeds)]

    def seconds(since: str, until: str) -> str:
        """The median and the worst. A seed that never gets there takes for ever."""
        spans = sorted(each.get(until, float("inf")) - each[since] for each in reports)
        median, worst = (
            f"{x:,.2f}" if x < 10 else f"{x:,.0f}" for x in (statistics.median(spans), spans[-1])
        )
        cell = median if seeds == 1 else f"{median} ({worst})"
        return cell.replace("inf", "Not reached")

    returns = [each["return"] for each in reports]
    worst = f" ({min(returns):,.0f})" if seeds > 1 else ""
    return [
        f"{race.env} to {race.target:,}",
        contender.name,
        seconds("started", "reached"),
        seconds("launched", "reached"),
        seconds("started", "ended"),
        f"{statistics.median(returns):,.0f}{worst}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'env contender'")
    parser.add_argument("--seeds", type=int, help=f"how many, from {FIRST_SEED} on")
    release.add_flag(parser)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        sys.modules["jax"] = None  # It is only here for a peer, and 0.1.0 would import it.
        print(json.dumps(run_here(*json.loads(arguments.job))))
        return

    chosen = [
        (race, each)
        for race in RACES
        for each in race.contenders
        if re.search(arguments.pattern, f"{race.env} {each.name}")
        and (arguments.release or not each.is_release)
    ]
    seeds, more = arguments.seeds, {}
    if arguments.tiny:  # Each contender once, in its first race.
        chosen, seeds, more = list({x[1]: x for x in reversed(chosen)}.values()), 1, TINY
    print_conditions("torch", "envpool")
    header = ["Race", "Algorithm", "Seconds to the target", "The same from launch"]
    header += ["Seconds for the whole preset", "Final return"]
    print_table(header, (row_of(race, each, seeds or race.seeds, **more) for race, each in chosen))


if __name__ == "__main__":
    main()
