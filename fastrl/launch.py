"""Puts a run together: chooses its learner, loop and site, and starts or resumes it."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import cast

from fastrl.algorithms.a2c import A2C
from fastrl.algorithms.bc import BC
from fastrl.algorithms.common.extension import Extensible
from fastrl.algorithms.cql import CQL
from fastrl.algorithms.dqn import DQN
from fastrl.algorithms.ppo import PPO
from fastrl.algorithms.pqn import PQN
from fastrl.algorithms.reps import REPS
from fastrl.algorithms.sac import SAC
from fastrl.algorithms.sac_value import ValueSAC
from fastrl.algorithms.td3 import TD3
from fastrl.algorithms.td3bc import TD3BC
from fastrl.algorithms.tqc import TQC
from fastrl.algorithms.trpo import TRPO
from fastrl.algorithms.vpg import VPG
from fastrl.algorithms.xqc import XQC
from fastrl.checkpoint.resume import ended_run, restore_newest
from fastrl.checkpoint.save import Saver, complete_save
from fastrl.config.base import RunConfig
from fastrl.config.continuous import SACConfig, TD3Config, XQCConfig
from fastrl.config.meta import MAMLConfig
from fastrl.config.off_policy import DQNConfig
from fastrl.config.offline import BCConfig, CQLConfig, TD3BCConfig
from fastrl.config.on_policy import A2CConfig, A3CConfig, PPOConfig, PQNConfig, RolloutConfig
from fastrl.config.policy_search import REPSConfig, TRPOConfig, VPGConfig
from fastrl.config.registry import Algorithm
from fastrl.config.workers import WorkerSettings
from fastrl.distributed.ray.gradients import A3CLoop
from fastrl.distributed.ray.launcher import Launcher
from fastrl.distributed.ray.site import WorkerSite
from fastrl.distributed.torchrun.collectives import launched_ranks
from fastrl.distributed.torchrun.ranks import on_all_ranks, rank_loop
from fastrl.errors import UsageError
from fastrl.meta.loop import MetaLoop
from fastrl.meta.maml import MAML
from fastrl.runs.folder import RunFolder
from fastrl.runs.job import Job
from fastrl.runs.run import Run
from fastrl.training.environments import RefitError
from fastrl.training.loops.base import AnyLoop, prepared
from fastrl.training.loops.offline import CloningLoop, OfflineLoop
from fastrl.training.loops.online import OffPolicyLoop, OnPolicyLoop
from fastrl.training.site import Site
from fastrl.training.trainer import Training, begin, training_of

_LEARNERS: dict[type, type] = {
    **{A2CConfig: A2C, PPOConfig: PPO, VPGConfig: VPG, TRPOConfig: TRPO, REPSConfig: REPS},
    **{DQNConfig: DQN, PQNConfig: PQN, TD3Config: TD3, SACConfig: SAC, XQCConfig: XQC},
    **{BCConfig: BC, CQLConfig: CQL, TD3BCConfig: TD3BC, MAMLConfig: MAML},
}


def learner_type(algorithm: Algorithm, config: RunConfig) -> type:
    if isinstance(algorithm.learner, str):
        algorithm = replace(algorithm, learner=pkgutil.resolve_name(algorithm.learner))
    if isinstance(own := algorithm.learner, type) and issubclass(own, Extensible):
        # Or a setting that chooses another learner, such as quantiles, would be passed over.
        wanted = learner_type(replace(algorithm, learner=None), config)
        if (
            next(base for base in own.__mro__ if base.__module__.startswith("fastrl."))
            is not wanted
        ):
            raise UsageError(
                f"the settings of {algorithm.name} call for {wanted.__name__}, which "
                f"{own.__name__} must then derive from directly. Only the learners in "
                "fastrl.extend take subclasses"
            )
    if own is not None:
        return cast(type, own)
    if isinstance(config, SACConfig) and config.value_network:
        return ValueSAC
    if isinstance(config, SACConfig) and config.has_quantiles:
        return TQC
    for base in type(config).__mro__:
        if base in _LEARNERS:
            return _LEARNERS[base]
    raise UsageError(f"the algorithm {algorithm.name} must be registered with its learner")


@contextmanager
def open_loop(job: Job) -> Iterator[AnyLoop]:
    """A loop that is ready to advance. Its threads and processes end with the block.

    The loop's job may have another config, where the env has called for that.
    """
    job = job.changed(learner=learner_type(job.run_spec.algorithm, job.config))
    with ExitStack() as closing:
        job = closing.enter_context(job.with_keeper())
        try:
            loop = closing.enter_context(prepared(job, _make_evaluated_loop))
        except RefitError as refit:
            closing.enter_context(refit.job.opened_envs or nullcontext())
            loop = closing.enter_context(prepared(refit.job, _make_evaluated_loop))
        yield loop


def _make_evaluated_loop(job: Job, closing: ExitStack) -> AnyLoop:
    loop = _make_loop(job, closing)
    loop.prepare_evaluation()
    return loop


def _make_loop(job: Job, closing: ExitStack) -> AnyLoop:
    config = job.config
    has_workers = isinstance(config, WorkerSettings) and config.workers
    if job.ranks > 1:
        return rank_loop(job, closing)
    if isinstance(config, MAMLConfig):
        return MetaLoop(job, closing, Launcher(job, closing) if has_workers else None)
    if isinstance(config, A3CConfig):
        return A3CLoop(job, WorkerSite(job, closing))
    if config.is_offline:
        return (CloningLoop if isinstance(config, BCConfig) else OfflineLoop)(job, closing)
    site = (WorkerSite if has_workers else Site)(job, closing)
    return (OnPolicyLoop if isinstance(config, RolloutConfig) else OffPolicyLoop)(job, site)


def launch(job: Job, train: Callable[[Job], Run]) -> Run:
    """`train(job)`, in which the other ranks join if torchrun has started this process."""
    return train(job) if launched_ranks() == 1 else on_all_ranks(job, train)


@contextmanager
def new_training(job: Job, out: str | os.PathLike[str] | None) -> Iterator[Training]:
    """The folder is made last, so that a mistake in the set-up leaves nothing behind."""
    if out is not None:
        RunFolder.require_free(out)
    with open_loop(job) as loop:
        begin(loop)
        with (
            RunFolder.created(out, loop.job.run_spec, job.directory) as folder,
            training_of(loop, Saver(folder, loop), resumed=False) as training,
        ):
            yield training


@contextmanager
def resumed_training(
    job: Job, folder: RunFolder, *, fresh_episodes: bool = False
) -> Iterator[Training | Run]:
    """It gives the run itself, if that has ended already."""
    folder = RunFolder(job.anchored(folder.path))
    with folder.locked(), job.with_keeper() as job, ExitStack() as closing:
        if ended := ended_run(job, folder):
            yield ended
        elif folder.resumable():
            stored, loop, saver = restore_newest(job, folder, open_loop, closing, fresh_episodes)
            complete_save(job, folder, stored)
            yield closing.enter_context(training_of(loop, saver, stored))
        elif folder.checkpoint("last").exists():
            raise UsageError(
                f"{folder.path} holds a policy, but no checkpoint to resume from; "
                "--init-from starts a new run from that"
            )
        else:  # It never reached a checkpoint.
            loop = closing.enter_context(open_loop(job))
            begin(loop)
            yield closing.enter_context(training_of(loop, Saver(folder, loop)))
