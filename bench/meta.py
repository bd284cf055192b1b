"""One adaptation step on held-out tasks, from MAML and from a policy trained on all tasks together.

Both get the same steps, and are scored on the same tasks. Runs are kept, so it can be restarted.
"""

import re
from pathlib import Path
from typing import Any

from measure import held_out_seeds, print_conditions, print_table
from seeded import command_line, parsed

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
    with parsed(command_line(__doc__, out="runs/meta", seeds=3)) as arguments:
        print_conditions("torch", "envpool")
        settings = TINY if arguments.tiny else {"eval_episodes": HELD_OUT_TASKS}
        rows = (
            table_row(family, seed, arguments.out, settings)
            for family in FAMILIES
            if re.search(arguments.pattern, family)
            for seed in held_out_seeds(arguments.seeds)
        )
        returns = (f"{name}, {when}" for name in TRAININGS for when in ("before", "after"))
        print_table(["Family", "Seed", "Steps", *returns], rows)


if __name__ == "__main__":
    main()
