"""One adaptation step on held-out tasks, from MAML and from a policy trained on all tasks together.

Both get the same steps, and are scored on the same tasks. Runs are kept, so it can be restarted.
"""

import re
import statistics
from pathlib import Path
from typing import Any

from measure import held_out_seeds, print_conditions, print_table
from seeded import command_line, parsed

import fastrl

FAMILIES = "PointNavigation-v0", "HalfCheetahDirection-v0", "HalfCheetahVelocity-v0"
TRAININGS = {"MAML": 1, "Together": 0}  # Their inner steps.
HELD_OUT_TASKS = 40
TINY = {"steps": 1, "compile": "off", "tasks": 2, "max_episode_steps": 5, "eval_episodes": 1}


def returns_of(
    family: str, training: str, seed: int, folder: Path, settings: dict[str, Any]
) -> tuple[float, float]:
    """Before and after adapting."""
    summary = fastrl.train(
        "maml",
        family,
        seed=seed,
        inner_steps=TRAININGS[training],
        out=folder / f"{family}-{training}-{seed}",
        resume=True,
        eval_every=0,
        threads=1,
        **settings,
    ).summary
    return summary["eval_return_before"], summary["eval_return"]


def table_row(family: str, training: str, seeds: int, folder: Path, **settings: Any) -> list[str]:
    runs = [returns_of(family, training, seed, folder, settings) for seed in held_out_seeds(seeds)]
    before, after = zip(*runs, strict=True)
    figures = statistics.median(before), statistics.median(after), min(after)
    return [f"`{family}`", training, *(f"{each:,.1f}" for each in figures)]


def main() -> None:
    with parsed(command_line(__doc__, out="runs/meta", seeds=3)) as arguments:
        print_conditions("torch", "envpool")
        settings = TINY if arguments.tiny else {"eval_episodes": HELD_OUT_TASKS}
        rows = (
            table_row(family, training, arguments.seeds, arguments.out, **settings)
            for family in FAMILIES
            if re.search(arguments.pattern, family)
            for training in TRAININGS
        )
        header = ["Family", "Training", "Median before", "Median after", "Worst seed after"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
