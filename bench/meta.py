"""One adaptation step on held-out tasks, from MAML and from a policy trained on all tasks together.

Both get the same steps, and are scored on the same tasks. Runs are kept, so it can be restarted.
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

from measure import print_conditions, print_table

import fastrl

FAMILIES = "PointNavigation-v0", "HalfCheetahDirection-v0", "HalfCheetahVelocity-v0"
TRAININGS = {"MAML": 1, "together": 0}  # Their inner steps.
HELD_OUT_TASKS = 40
TINY = {"steps": 1, "compile": "off", "tasks": 2, "max_episode_steps": 5, "eval_episodes": 1}


def table_row(family: str, seed: int, folder: Path, settings: dict[str, Any]) -> list[str]:
    summaries = [
        fastrl.train(
            "maml",
            family,
            seed=seed,
            inner_steps=inner_steps,
            out=folder / f"{family}-{name}-{seed}",
            resume=True,
            eval_every=0,
            threads=1,
            **settings,
        ).summary
        for name, inner_steps in TRAININGS.items()
    ]
    returns = (each[key] for each in summaries for key in ("eval_return_before", "eval_return"))
    return [family, str(seed), f"{summaries[0]['env_steps']:,}", *(f"{x:,.1f}" for x in returns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only families that match this")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/meta"))
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()

    print_conditions("torch", "envpool")
    with tempfile.TemporaryDirectory() as scratch:
        folder, seeds, settings = arguments.out, arguments.seeds, {"eval_episodes": HELD_OUT_TASKS}
        if arguments.tiny:
            folder, seeds, settings = Path(scratch), 1, TINY
        families = [family for family in FAMILIES if re.search(arguments.pattern, family)]
        returns = (f"{name}, {when}" for name in TRAININGS for when in ("before", "after"))
        print_table(
            ["Family", "Seed", "Steps", *returns],
            (table_row(each, seed, folder, settings) for each in families for seed in range(seeds)),
        )


if __name__ == "__main__":
    main()
