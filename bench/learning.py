"""The returns that the shipped presets reach. Finished runs are kept, so it can be restarted."""

import json
import re
import shutil
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from measure import print_conditions, print_table
from seeded import parsed

import fastrl


class Row(NamedTuple):
    algo: str
    env: str
    goal: float | None  # A return, or on goal environments a success rate.
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        return " ".join([self.algo, self.env, *(f"{key}={value}" for key, value in self.settings)])


ASYNC = (("collect", "async"),)
BF16 = (("precision", "bf16"),)
ROWS = [
    *(Row(algo, "CartPole-v1", 475) for algo in ("ppo", "a2c", "dqn", "vpg", "trpo")),
    Row("reps", "CartPole-v1", 195),
    *(Row(algo, "Acrobot-v1", -90) for algo in ("ppo", "dqn")),
    *(Row(algo, "Pendulum-v1", -200) for algo in ("ppo", "ddpg", "td3", "sac")),
    Row("ppo", "LunarLander-v3", 240),
    Row("dqn", "LunarLander-v3", 200),
    *(Row(algo, "FetchReach-v4", 0.95) for algo in ("ddpg", "sac")),
    Row("ddpg", "FetchReach-v4", None, (("her", None),)),
    *(Row(algo, "Pendulum-v1", -200, ASYNC) for algo in ("ppo", "sac")),
    Row("ppo", "LunarLander-v3", 240, ASYNC),
    Row("dqn", "LunarLander-v3", 200, ASYNC),
    *(Row(algo, "Pendulum-v1", -200, BF16) for algo in ("ppo", "sac")),
    Row("ppo", "LunarLander-v3", 240, BF16),
]


def summary_of(row: Row, seed: int, folder: Path, **settings: Any) -> dict[str, Any]:
    out = folder / re.sub(r"\W+", "-", f"{row.label} {seed}")
    stored = out / "summary.json"
    if stored.exists() and (summary := json.loads(stored.read_text()))["status"] == "finished":
        return summary
    shutil.rmtree(out, ignore_errors=True)
    settings |= dict(row.settings)
    return fastrl.train(row.algo, row.env, seed=seed, out=out, eval_every=0, **settings).summary


def table_row(row: Row, summaries: list[dict[str, Any]]) -> list[str]:
    by_success = summaries[0]["eval_success_rate"] is not None
    key, form = ("eval_success_rate", ".0%") if by_success else ("eval_return", ",.0f")
    scores = [summary[key] for summary in summaries]
    return [
        row.label,
        f"{max(summary['env_steps'] for summary in summaries):,}",
        "" if row.goal is None else f"{row.goal:{form}}",
        f"{statistics.median(scores):{form}}",
        ", ".join(f"{score:{form}}" for score in scores),
    ]


def main() -> None:
    with parsed(__doc__, out="runs/learning", seeds=5) as arguments:
        print_conditions("torch", "envpool")
        folder, seeds = arguments.out, range(arguments.seeds)
        settings = {"steps": 100, "compile": "off", "eval_episodes": 1} if arguments.tiny else {}
        rows = (
            table_row(row, [summary_of(row, seed, folder, **settings) for seed in seeds])
            for row in ROWS
            if re.search(arguments.pattern, row.label)
        )
        print_table(["Preset", "Steps", "Goal", "Median", "Each seed"], rows)


if __name__ == "__main__":
    main()
