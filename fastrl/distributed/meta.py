"""MAML's tasks, shared out among workers. The run is the same as in one process."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from fastrl.algorithms.learner import empty_rollout
from fastrl.collect.tasks import Play, Round, TaskPlayer
from fastrl.distributed.briefing import Assignment, Launcher
from fastrl.distributed.samplers import ROLLOUT_FIELDS
from fastrl.spec import Array
from fastrl.training.adapting import open_family
from fastrl.training.job import Job
from fastrl.training.meta import MetaLoop


def _task_sampler(given: Assignment, closing: ExitStack) -> Play:
    config = given.config
    family = open_family(given.run.env, config)
    return TaskPlayer(family, given.policy, episodes=config.episodes, copies=config.num_envs)


class MetaOnWorkers(MetaLoop):
    def __init__(self, job: Job, closing: ExitStack) -> None:
        self._launcher = Launcher(job, closing)
        super().__init__(job, closing)

    def make_player(self, closing: ExitStack) -> Play:
        self._fleet = self._launcher.samplers(_task_sampler, self.learner.policy)
        self._fleet.wait_for_start()
        return self._play_on_workers

    def pop_metrics(self) -> dict[str, float]:
        return super().pop_metrics() | self._fleet.metrics()

    def stop_collecting(self) -> None:
        self._fleet.close()

    def _play_on_workers(self, tasks: Sequence[Any], weights: Array, seeds: Sequence[int]) -> Round:
        each = self.config.episodes
        shares = np.array_split(np.arange(len(tasks)), self.config.workers)
        spans = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        parts = self._fleet.gather([(tasks[span], weights[span], seeds[span]) for span in spans])
        self.stopwatch.lap("waiting")

        whole = Round(empty_rollout(self.spec, self.family.episode_limit, len(tasks) * each), [])
        for span, (rollout, episodes) in zip(spans, parts, strict=True):
            columns = slice(span.start * each, span.stop * each)
            for key, storage in whole.rollout["obs"].items():
                storage[:, columns] = rollout["obs"][key]
            for name in ROLLOUT_FIELDS:
                whole.rollout[name][:, columns] = rollout[name]
            whole.episodes.extend(one._replace(env=columns.start + one.env) for one in episodes)
        whole.rollout.mark_full()
        self.stopwatch.lap("buffer")
        return whole
