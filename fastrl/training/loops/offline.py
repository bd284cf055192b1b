"""The loops that learn from a dataset. Their `steps` are gradient steps."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from fastrl.algorithms.bc import Examples
from fastrl.algorithms.common.learner import OffPolicyLearner
from fastrl.buffers.memory import require_memory
from fastrl.checkpoint.files import open_checkpoint
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.offline import BCConfig
from fastrl.datasets.dataset import Dataset, joined
from fastrl.datasets.loading import read_dataset
from fastrl.envs import NO_ENV, Envs
from fastrl.errors import UsageError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.runs.folder import RunFolder
from fastrl.runs.job import Job
from fastrl.saved import Saved
from fastrl.spec import Array
from fastrl.training.environments import open_training_envs
from fastrl.training.evaluator import demonstrate
from fastrl.training.loops.base import Loop
from fastrl.training.replay import EnvFacts, make_sampler, standardize_by

logger = logging.getLogger(__name__)


class DatasetLoop(Loop[OffPolicyLearner]):
    """A checkpoint holds no data, only its checksum: resuming reads the dataset again."""

    saved: Saved = (*Loop.saved, "_stored_checksum")

    def __init__(self, job: Job, closing: ExitStack, dataset: Dataset, source: str | None) -> None:
        if job.env == NO_ENV:
            job.run_spec.algorithm.require_fit(dataset.spec, f"the dataset {source}")
            if job.config.target_return is not None:
                raise UsageError("target_return is checked by evaluating, in an environment")
        super().__init__(job, closing, dataset.spec)
        self._checksum = self._stored_checksum = dataset.checksum()

    @property
    def steps(self) -> int:
        return self.learner.gradient_steps

    def after_restore(self) -> None:
        if self._stored_checksum != self._checksum:
            raise UsageError(
                "the dataset has changed since this run began; "
                "for a new run from its weights, use another --out and --init-from"
            )

    def _update(self) -> None:
        self.collector.stopwatch.lap("buffer")
        self.learner.update()
        self.collector.stopwatch.lap("update")


class OfflineLoop(DatasetLoop):
    """An off-policy learner, on a replay buffer that holds the dataset and never changes."""

    saved: Saved = (*DatasetLoop.saved, "sampler")

    def __init__(self, job: Job, closing: ExitStack) -> None:
        config = job.config
        assert isinstance(config, OffPolicyConfig)
        if config.dataset is None:
            raise UsageError(f"{job.run_spec.algorithm.name} needs data, in --dataset or dataset=")
        envs = _one_env(job, closing)
        dataset = read_dataset(config.dataset, envs.spec if envs else None, history=config.history)
        if envs and not config.her:  # Which may ask it for rewards.
            envs.close()
        super().__init__(job, closing, dataset, config.dataset)
        rows = max(len(dataset), config.n_step)
        whole = replace(config, num_envs=1, collect="sync", buffer_size=rows)
        facts = EnvFacts(f"the dataset {config.dataset}", dataset.spec)
        if envs:
            facts = EnvFacts(envs.name, envs.spec, envs.goal_reward)
        self._sampler = sampler = make_sampler(whole, facts, job.goal_reward, self.place, dataset)
        self.make_learner(sampler.transitions, sampler)
        standardize_by(self.normalizers, dataset)

    def advance(self) -> None:
        self.learner.begin_burst(self.steps)
        self._sampler.feed(self._update, 1, self.steps)

    @property
    def sampler(self) -> Array:
        """The buffer's random stream and priorities, in an array that restoring refills."""
        self._state = self._sampler.buffer._save_sampler()
        return self._state

    def after_restore(self) -> None:
        super().after_restore()
        self._sampler.buffer._load_sampler(self._state)


class CloningLoop(DatasetLoop):
    def __init__(self, job: Job, closing: ExitStack) -> None:
        assert isinstance(job.config, BCConfig)
        self._config = config = job.config
        self._dataset = dataset = _examples(job, config, closing)
        super().__init__(job, closing, dataset, config.dataset)
        spec, size = dataset.spec, config.batch_size
        require_memory(2 * size * spec.nbytes, f"a batch of {size:,}")
        self._actions = ActionMapping(spec.actions).from_env(dataset.action)
        self._obs = {key: self.place.feed(blank) for key, blank in spec.zeros(size).items()}
        self._action = self.place.feed(spec.zero_actions(size))
        obs = {key: feed.tensor for key, feed in self._obs.items()}
        self.make_learner(Examples(obs=obs, action=self._action.tensor))
        standardize_by(self.normalizers, dataset)

    def advance(self) -> None:
        steps = self._rng.integers(len(self._dataset), size=self._config.batch_size)
        for key, values in self._dataset.observed(steps).items():
            self._obs[key].array[:] = values
            self._obs[key].send()
        np.take(self._actions, steps, axis=0, out=self._action.array)
        self._action.send()
        self.learner.begin_burst(self.steps)
        self._update()

    def after_restore(self) -> None:
        if self._config.expert and self._stored_checksum != self._checksum:
            logger.warning("The expert played other episodes this time; going on with those.")
            self._stored_checksum = self._checksum
        super().after_restore()


def _examples(job: Job, config: BCConfig, closing: ExitStack) -> Dataset:
    if envs := _one_env(job, closing):
        envs.close()
    if config.dataset is not None:
        return read_dataset(config.dataset, envs.spec if envs else None, history=config.history)
    if envs is None or config.expert is None:
        raise UsageError("bc needs examples: a --dataset, or a run to play in the env as --expert")
    stored = open_checkpoint(RunFolder.existing(config.expert), "last")
    expert = stored.policy(job.encoder if stored.encoder else None)
    played = demonstrate(expert, job.env, config, config.expert_episodes, job.keeper)
    return replace(joined(played), spec=envs.spec)


def _one_env(job: Job, closing: ExitStack) -> Envs | None:
    """To ask for its spaces. It takes no step."""
    if job.env == NO_ENV:
        return None
    config = replace(job.config, collect="sync")
    return closing.enter_context(open_training_envs(job, config, describing=1))
