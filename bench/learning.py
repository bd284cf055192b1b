"""The returns that the shipped presets reach. Runs are kept, and an interrupted one is resumed."""

import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from operator import itemgetter
from pathlib import Path
from typing import Any

from learning_rows import FAMILIES, PRESETS, UNCHARTED, VARIANTS, Row
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from measure import held_out_seeds, print_conditions, print_table
from seeded import command_line, parsed

import fastrl
from fastrl.runs.curves import read_runs
from fastrl.runs.folder import RunFolder
from fastrl.runs.machine import usable_cores

COLUMNS = ["Preset", "Steps", "Seeds", "Median", "Worst seed"]
FIRST_LOGGED = "First logged training return"
TABLES = [
    (PRESETS, [*COLUMNS, "Published"]),
    (VARIANTS, COLUMNS),
    (FAMILIES, [*COLUMNS, FIRST_LOGGED]),
]
TINY = {"steps": 100, "compile": "off", "eval_episodes": 1, "max_episode_steps": 50}


def train(row: Row, seed: int, folder: Path, settings: dict[str, Any]) -> Path:
    out = folder / re.sub(r"\W+", "-", f"{row.label} {seed}")
    settings = {"resume": True, "eval_every": 0, "threads": 1, **dict(row.settings), **settings}
    return fastrl.train(row.algo, row.env, seed=seed, out=out, **settings).path


def cells_of(row: Row, runs: list[Path]) -> dict[str, str]:
    metric, form = ("success_rate", ".0%") if row.by_success else ("return", row.form)
    summaries = [RunFolder(run).read_summary() for run in runs]
    scores = [summary[f"eval_{metric}"] for summary in summaries]
    curves = (stored.curve("steps", f"episode/{metric}")[1] for stored in read_runs(runs))
    first_logged = [curve[0] for curve in curves if len(curve)]
    return {
        "Preset": row.label,
        "Steps": f"{round(max(summary['env_steps'] for summary in summaries), -3):,}",
        "Seeds": str(len(runs)),
        "Median": f"{statistics.median(scores):{form}}",
        "Worst seed": f"{min(scores):{form}}",
        FIRST_LOGGED: f"{statistics.median(first_logged):{form}}" if first_logged else "",
        "Published": row.published,
    }


def draw(results: dict[Row, list[Path]], path: Path) -> None:
    """A panel for each env, a colour for each algorithm, and a line for each seed."""
    envs = list(dict.fromkeys(row.env for row in results))
    algos = list(dict.fromkeys(row.algo for row in results))
    lines = -(-len(envs) // 3)
    figure = Figure((12, 3 * lines), layout="constrained")
    panels = {env: figure.add_subplot(lines, 3, n, title=env) for n, env in enumerate(envs, 1)}
    for row, runs in results.items():
        axes, color = panels[row.env], f"C{algos.index(row.algo)}"
        for stored in read_runs(runs):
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
    with parsed(parser) as arguments, ExitStack() as ending:
        pool = ProcessPoolExecutor(usable_cores(), get_context("spawn"))
        ending.callback(pool.shutdown, cancel_futures=True)  # Or an error would wait for hours.
        print_conditions("torch", "envpool")
        settings = TINY if arguments.tiny else {}
        started = {
            row: [
                pool.submit(train, row, seed, arguments.out, settings)
                for seed in held_out_seeds(arguments.seeds or row.seeds)
            ]
            for rows, _ in TABLES
            for row in rows
            if re.search(arguments.pattern, row.label)
        }

        def runs_of(row: Row) -> list[Path]:
            return [run.result() for run in started[row]]

        for rows, columns in TABLES:
            if chosen := [row for row in rows if row in started]:
                cells = (cells_of(row, runs_of(row)) for row in chosen)
                print_table(columns, (itemgetter(*columns)(each) for each in cells))
        if arguments.chart:
            plain = (row for row in PRESETS if row in started and not row.settings)
            draw({row: runs_of(row) for row in plain if row not in UNCHARTED}, arguments.chart)


if __name__ == "__main__":
    main()
