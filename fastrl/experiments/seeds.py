"""Trains one configuration with several seeds, and summarises them."""

import logging
import math
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastrl.errors import UsageError
from fastrl.experiments.run_pool import RunPool, Show, Task
from fastrl.experiments.run_process import Ended, Train
from fastrl.runs.folder import RunFolder
from fastrl.runs.group import GroupFolder
from fastrl.runs.job import Job
from fastrl.runs.statistics import Estimate, estimate

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Group:
    """The runs of several seeds.

    Attributes:
        path: The folder that holds the runs.
        summaries: Each seed's summary.json.
        failures: The error message of each failed seed.
        eval_returns: The `eval_return` of each seed that has one.
        eval_return: The interquartile mean `iqm` of `eval_returns`, with its 95% bootstrap interval
            from `low` to `high`.
    """

    path: Path
    summaries: dict[int, dict[str, Any]]  # Empty for a seed that has none yet.
    failures: dict[int, str]

    @property
    def eval_returns(self) -> dict[int, float]:
        """Of the seeds that have one."""
        returns = ((seed, summary.get("eval_return")) for seed, summary in self.summaries.items())
        return {seed: x for seed, x in returns if x is not None and math.isfinite(x)}

    @property
    def eval_return(self) -> Estimate | None:
        returns = list(self.eval_returns.values())
        return estimate(returns) if returns else None


def train_group(
    train: Train, job: Job, folder: GroupFolder, seeds: list[int], show: Show | None
) -> Group:
    """The caller holds the folder. Seeds that have reached the job's steps are left alone."""
    failures: dict[int, str] = {}

    def on_end(seed: int, ended: Ended) -> None:
        if ended.failure is not None:
            failures[seed] = ended.failure

    is_new = not folder.config.exists()
    folder.write(seeds, job.run_spec)
    waiting = [seed for seed in seeds if not _is_finished(folder.run(seed), job)]
    tasks = (
        Task(
            name=f"seed {seed}",
            job=job.changed(seed=seed),
            out=folder.run(seed).path,
            on_end=partial(on_end, seed),
        )
        for seed in waiting
    )
    trainer = RunPool(train, job, len(seeds), len(seeds) - len(waiting), show)
    try:
        trainer.run(
            tasks, parting=f"Stopped. Go on with: fastrl resume {shlex.quote(str(folder.path))}"
        )
    except UsageError:
        if is_new and not any(folder.run(seed).path.exists() for seed in seeds):
            folder.config.unlink()
        raise
    for seed, failure in failures.items():
        logger.warning("Seed %s failed: %s", seed, failure)
    summaries = {s: {} if s in failures else folder.run(s).read_summary() for s in seeds}
    return Group(path=folder.path, summaries=summaries, failures=failures)


def _is_finished(run: RunFolder, job: Job) -> bool:
    try:
        summary = run.read_summary()
    except UsageError:  # Its own process meets that too, and reports it as this seed's failure.
        return False
    return summary.get("status") == "finished" and summary["steps"] >= job.config.steps
