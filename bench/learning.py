"""The returns that the shipped presets reach. Runs are kept, and an interrupted one is resumed."""

import re
import statistics
from pathlib import Path
from typing import Any

from goals import FAMILIES, PRESETS, VARIANTS, Row
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from measure import print_conditions, print_table
from seeded import command_line, parsed

import fastrl
from fastrl.runs.curves import read_runs

TABLES = [
    (PRESETS, ["Preset", "Steps", "Median", "Each seed", "Goal", "Published"]),
    (FAMILIES, ["Preset", "Steps", "At first", "Median"]),
    (VARIANTS, ["Preset", "Steps", "Median", "Each seed", "Goal"]),
]
TINY = {"steps": 100, "compile": "off", "eval_episodes": 1, "max_episode_steps": 50}


def runs_of(row: Row, seeds: int | None, folder: Path, **settings: Any) -> list[fastrl.Run]:
    settings = {"resume": True, "eval_every": 0, **dict(row.settings), **settings}
    name = re.sub(r"\W+", "-", row.label)
    return [
        fastrl.train(row.algo, row.env, seed=seed, out=folder / f"{name}-{seed}", **settings)
        for seed in range(seeds or row.seeds)
    ]


def cells_of(row: Row, runs: list[fastrl.Run]) -> dict[str, str]:
    metric, form = ("success_rate", ".0%") if row.by_success else ("return", row.form)
    scores = [run.summary[f"eval_{metric}"] for run in runs]
    _, in_training = read_runs([runs[0].path])[0].curve("steps", f"episode/{metric}")
    median = statistics.median(scores)
    falls_short = row.goal is not None and median < row.goal
    return {
        "Preset": row.label,
        "Steps": f"{max(run.summary['env_steps'] for run in runs):,}",
        "At first": f"{in_training[0]:{form}}" if len(in_training) else "",
        "Median": f"{median:{form}}" + ", **short**" * falls_short,
        "Each seed": ", ".join(f"{score:{form}}" for score in scores),
        "Goal": "" if row.goal is None else f"{row.goal:{form}}",
        "Published": row.published,
    }


def draw(results: dict[Row, list[fastrl.Run]], path: Path) -> None:
    """A panel for each env, a colour for each algorithm, and a line for each seed."""
    envs = list(dict.fromkeys(row.env for row in results))
    algos = list(dict.fromkeys(row.algo for row in results))
    lines = -(-len(envs) // 3)
    figure = Figure((12, 3 * lines), layout="constrained")
    panels = {env: figure.add_subplot(lines, 3, n, title=env) for n, env in enumerate(envs, 1)}
    for row, runs in results.items():
        axes, color = panels[row.env], f"C{algos.index(row.algo)}"
        for stored in read_runs(run.path for run in runs):
            (line,) = axes.plot(*stored.curve("steps", "episode/return"), color, lw=0.8, alpha=0.7)
        line.set_label(row.algo)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(loc="lower right")
        axes.grid(alpha=0.3)
    figure.supxlabel("Environment steps")
    figure.supylabel("Return of training episodes")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = command_line(__doc__, out="runs/learning", seeds=None)
    parser.add_argument("--chart", type=Path, help="draw the first table's curves in this file")
    with parsed(parser) as arguments:
        print_conditions("torch", "envpool")
        settings = TINY if arguments.tiny else {}
        results: dict[Row, list[fastrl.Run]] = {}

        def trained(row: Row, columns: list[str]) -> list[str]:
            results[row] = runs_of(row, arguments.seeds, arguments.out, **settings)
            cells = cells_of(row, results[row])
            return [cells[column] for column in columns]

        for rows, columns in TABLES:
            if chosen := [row for row in rows if re.search(arguments.pattern, row.label)]:
                print_table(columns, (trained(row, columns) for row in chosen))
        if arguments.chart:
            draw({row: results[row] for row in PRESETS if row in results}, arguments.chart)


if __name__ == "__main__":
    main()
