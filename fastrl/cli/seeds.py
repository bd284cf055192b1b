"""`fastrl train --seeds`, and `fastrl resume` of a group."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastrl.api.experiments import start_group
from fastrl.cli.display import describe_preset, many_runs_display
from fastrl.cli.policies import describe_estimate
from fastrl.errors import TrainingError
from fastrl.experiments.seeds import Group
from fastrl.runs.job import Job


def train_seeds(
    job: Job, seeds: Iterable[object], out: Path | None, resume: bool, fresh_episodes: bool = False
) -> None:
    with many_runs_display() as show:
        group = start_group(
            job, seeds, out, resume=resume, fresh_episodes=fresh_episodes, show=show
        )
    named = (each["preset"] for each in group.summaries.values() if each.get("preset"))
    preset = next((f", from {describe_preset(name)}," for name in named), "")
    print(f"{job.run_spec.algorithm.name} on {job.run_spec.env}{preset} in {group.path}")
    width = len(str(max(group.summaries)))
    for seed, summary in group.summaries.items():
        outcome = "failed" if seed in group.failures else _outcome(summary)
        print(f"  seed {seed:<{width}}  {outcome}")
    print(_summary(group), end="")
    if group.failures:
        raise TrainingError(f"{len(group.failures)} of {len(group.summaries)} seeds failed")


def _outcome(summary: dict[str, Any]) -> str:
    if summary.get("status") not in ("finished", "stopped"):
        return "had no turn within the time limit"
    line = f"{summary['steps']:,} steps"
    if summary["eval_return"] is not None:
        line = f"return {summary['eval_return']:,.1f} after {line}"
    reason = summary["stopped_by"]
    return f"{line}, stopped at the {reason.replace('_', ' ')}" if reason else line


def _summary(group: Group) -> str:
    count, total, score = len(group.eval_returns), len(group.summaries), group.eval_return
    if score is None or count < 2:
        return ""
    seeds = f"{count} seeds" if count == total else f"{count} of the {total} seeds"
    return f"{describe_estimate(score, seeds)}\n"
