"""What the presets learn from recorded data. It continues where it was stopped."""

import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from measure import held_out_seeds, print_conditions, print_table
from seeded import command_line, parsed

import fastrl

CLONED_EPISODES = 20


class Row(NamedTuple):
    algo: str
    env: str
    source: str  # BC plays its last policy. The others get all its training steps.


ROWS = [
    Row("bc", "CartPole-v1", "ppo"),
    Row("cql", "CartPole-v1", "dqn"),
    Row("td3bc", "Pendulum-v1", "td3"),
]


def table_row(row: Row, seeds: int, folder: Path, **settings: Any) -> list[str]:
    def train(algo: str, seed: int, **data: Any) -> fastrl.Run:
        out = folder / f"{algo}-{row.env}-{seed}"
        return fastrl.train(algo, row.env, seed=seed, out=out, resume=True, **data, **settings)

    sources, runs = [], []
    for seed in held_out_seeds(seeds):
        if row.algo == "bc":
            sources.append(source := train(row.source, seed))
            runs.append(train("bc", seed, expert=source, expert_episodes=CLONED_EPISODES))
        else:
            sources.append(source := train(row.source, seed, record_from=0))
            runs.append(train(row.algo, seed, dataset=source))
    theirs, ours = ([run.summary["eval_return"] for run in each] for each in (sources, runs))
    return [
        f"{row.algo} {row.env}",
        f"{runs[0].steps:,}",
        row.source,
        f"{statistics.median(theirs):,.0f}",
        f"{statistics.median(ours):,.0f}",
        f"{min(ours):,.0f}",
    ]


def main() -> None:
    with parsed(command_line(__doc__, out="runs/offline", seeds=5)) as arguments:
        print_conditions("torch", "envpool", "minari")
        settings = {"eval_every": 0, "threads": 1}
        if arguments.tiny:
            settings |= {"steps": 30, "compile": "off", "eval_episodes": 1}
        rows = (
            table_row(row, arguments.seeds, arguments.out, **settings)
            for row in ROWS
            if re.search(arguments.pattern, row.algo)
        )
        header = ["Preset", "Updates", "Data from", "That run's median", "Median", "Worst seed"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
