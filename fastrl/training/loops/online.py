"""The loops over environments. Each serves every algorithm of its kind, at any site."""

from typing import Generic

from fastrl.algorithms.common.learner import OffPolicyLearner, OnPolicyLearner
from fastrl.buffers.memory import require_memory
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.collector import Collector, Out, Result, TransitionWriter
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.datasets.loading import read_dataset
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.saved import Saved
from fastrl.spec import Observations
from fastrl.training.agents.site import AgentSite
from fastrl.training.environments import NeedsSyncError
from fastrl.training.evaluator import Evaluate, evaluation_envs
from fastrl.training.loops.base import LearnerT, Loop
from fastrl.training.replay import EnvFacts, make_sampler, standardize_by
from fastrl.training.site import Site

_LEAST_ROW_BYTES = 16
_EPISODES_BETWEEN_RESTARTS, _USUAL_EPISODE_LIMIT = 4, 250


class EnvLoop(Loop[LearnerT], Generic[LearnerT, Out, Result]):
    """Joins a learner and the collector that its site makes."""

    saved: Saved = (*Loop.saved, "collector", "envs")
    collector: Collector[Out, Result]
    _episodes_at_restart = 0

    def __init__(self, job: Job, site: Site) -> None:
        self.site = site = AgentSite(site) if site.envs.spec.agents else site
        super().__init__(job, site.closing, site.spec, site)

    def use(self, collector: Collector[Out, Result]) -> None:
        self.collector, self.envs = collector, collector.envs
        self.site.closing.callback(collector.close)

    def stop_collecting(self) -> None:
        self.collector.close()
        self.site.envs.close()

    def prepare_evaluation(self) -> None:
        envs, config = self.site.envs, self.job.config
        self.evaluation_envs = evaluation_envs(
            self.job, self.learner.policy.spec, envs, self._closing
        )
        if self.evaluation_envs.is_shared and self.site.steps_envs:
            if config.collect == "async" and config.eval_every != 0:
                raise NeedsSyncError(
                    f"evaluation shares {envs.name} with training, which an async run cannot "
                    "pause; give an --eval-env, --eval-every 0, or --collect sync"
                )
            length = envs.episode_limit or _USUAL_EPISODE_LIMIT
            self.steps_between_restarts = _EPISODES_BETWEEN_RESTARTS * length * config.num_envs

    def evaluator(self, policy: Policy) -> Evaluate:
        assert self.evaluation_envs
        return self.site.evaluator(policy, self.evaluation_envs)

    def restart_episodes(self, seed: int) -> None:
        envs = self.site.envs
        if (
            envs.episodes - self._episodes_at_restart < envs.num_envs / 2
            and self.steps < self.job.config.steps
        ):
            envs.cautions.warn(
                "restarts",
                f"Each evaluation resets {envs.name}, and most training episodes have not ended "
                "by then. Raise --eval-every, or give an --eval-env.",
            )
        self._episodes_at_restart = envs.episodes
        self.collector.restart(seed)
        self.normalizers.end_episodes()
        if self.buffer is not None:
            self.buffer.end_episodes()


class OnPolicyLoop(EnvLoop[OnPolicyLearner, RolloutBuffer, Observations]):
    _begun_at: int | None = None  # The step at which the update under way began.

    def __init__(self, job: Job, site: Site) -> None:
        assert isinstance(job.config, RolloutConfig)
        # Before the envs are made, which can take long.
        least = job.config.horizon * job.config.num_envs * _LEAST_ROW_BYTES
        require_memory(least, f"a rollout of {job.config.horizon:,} steps")
        super().__init__(job, site)
        assert isinstance(self.learner_config, RolloutConfig)
        site, config = self.site, self.learner_config
        self._config = config
        is_ready = job.has_shipped_base or getattr(job.learner_type, "reads_final_obs", False)
        if site.envs.resets_at_once and not is_ready:
            raise UsageError(
                f"{site.envs.name} resets at once, so its rollouts have no row for a final "
                f"observation. {job.learner_type.__name__} must bootstrap time limits from "
                'rollout["final_obs"], and say so with reads_final_obs = True'
            )
        self.rollout = site.empty_rollout(config, self.spec, self.place)
        self.make_learner(self.rollout)
        self.use(site.rollouts(config, self.learner, self.normalizers))

    @property
    def env_steps(self) -> int:
        """The last rollout counts only once it is learned from, or a resume would skip it."""
        steps = self.collector.env_steps
        return steps if self._begun_at is None or steps < self._config.steps else self._begun_at

    def advance(self) -> None:
        self._begun_at = self.env_steps
        progress = self._begun_at / self._config.steps
        last_obs = self.collector.collect(out=self.rollout)
        with self.normalizers.observing(self.rollout):
            self.learner.update(last_obs, progress)
        self._begun_at = None
        self.collector.stopwatch.lap("update")


class OffPolicyLoop(EnvLoop[OffPolicyLearner, TransitionWriter, None]):
    def __init__(self, job: Job, site: Site) -> None:
        super().__init__(job, site)
        assert isinstance(self.learner_config, OffPolicyConfig)
        site, config = self.site, self.learner_config
        self._config = config
        prefill = None if config.prefill is None else read_dataset(config.prefill, self.spec)
        facts = EnvFacts(site.envs.name, site.spec, site.envs.goal_reward, site.agents_per_env)
        sampler = make_sampler(config, facts, job.goal_reward, self.place, prefill)
        self._sampler, self.buffer = sampler, sampler.buffer
        self.make_learner(sampler.transitions, sampler)
        if prefill is not None:
            standardize_by(self.normalizers, prefill)
        self.use(site.transitions(config, self.learner, self.normalizers, sampler.buffer))
        self._lap = self.collector.stopwatch.lap
        # Only a run that was resumed without its buffer has fewer when updates are due.
        self._least_stored = min(config.learning_starts, sampler.buffer.capacity // 2)

    def advance(self) -> None:
        self.collector.collect(out=self._sampler.writer)
        steps = self.collector.env_steps
        due = self._config.updates_due(steps) - self.learner.gradient_steps
        buffer = self._sampler.buffer
        if due and buffer.num_drawable and len(buffer) >= self._least_stored:
            if self.place.unrecorded:
                self.collector.rest()  # An async actor's GPU work could spoil the recording.
                self.place.record_graphs()
            self.learner.begin_burst(steps)
            self._sampler.feed(self._update, due, steps)

    def pop_metrics(self) -> dict[str, float]:
        config, steps = self._config, self.collector.env_steps
        metrics = super().pop_metrics()
        if config.epsilon_start or config.epsilon_end:
            metrics["train/epsilon"] = config.epsilon_at(steps)
        if config.replay == "prioritized":
            metrics["train/beta"] = config.beta_at(steps)
        return metrics

    def _update(self) -> None:
        self._lap("buffer")
        self.learner.update()
        self._lap("update")
