"""How the processes of one run report their steps, episodes and info to the one that logs."""

from typing import Any, NamedTuple

from fastrl.collect.collector import Collector, Out, Result
from fastrl.envs import Envs, Episode
from fastrl.envs.episodes import Totals, add_total, means_of
from fastrl.envs.gym.reader import portable_info
from fastrl.envs.simulator import Info


class Report(NamedTuple):
    """What some of a run's environments have done since their last one."""

    steps: int
    episodes: list[tuple[Any, ...]]  # With the run's numbers for envs. Plain tuples pickle faster.
    info: Totals
    final_infos: list[Info]  # Of each episode.


def report_of(envs: Envs, steps: int, first_env: int) -> Report:
    ended = envs.pop_episodes()
    episodes = [(first_env + env, *rest) for env, *rest in ended]
    return Report(steps, episodes, envs.pop_info_totals(), [portable_info(e.info) for e in ended])


class ReportingCollector(Collector[Out, Result]):
    """Its environments are in several processes, so it adds up their reports."""

    def __init__(self, first_step: int) -> None:
        super().__init__()
        self.reported_steps = first_step
        self._episodes: list[Episode] = []
        self._info: Totals = {}

    @property
    def env_steps(self) -> int:
        return self.reported_steps

    def add_report(self, report: Report) -> None:
        self.reported_steps += report.steps
        ended = zip(report.episodes, report.final_infos, strict=True)
        self._episodes += (Episode(*fields).with_info(info) for fields, info in ended)
        for key, (total, count) in report.info.items():
            add_total(self._info, key, total, count)

    def pop_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def pop_metrics(self) -> dict[str, float]:
        info, self._info = self._info, {}
        return {f"info/{key}": mean for key, mean in means_of(info).items()}
