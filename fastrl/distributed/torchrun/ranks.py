"""A run under torchrun: rank 0 is the usual trainer, and the other ranks follow its loop."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastrl.algorithms.common.learner import Learner
from fastrl.algorithms.ppo import PPO
from fastrl.buffers import RolloutBuffer
from fastrl.checkpoint.state import State, gather, parts_of, restore_slot, slots_of
from fastrl.collect.collector import Activity, RolloutSource
from fastrl.config.on_policy import PPOConfig, RolloutConfig
from fastrl.config.registry import find_algorithm
from fastrl.cuda.placement import HOST, Placement
from fastrl.distributed.reports import ReportingCollector, report_of
from fastrl.distributed.torchrun import collectives
from fastrl.distributed.torchrun.all_reduce import AllReduce
from fastrl.distributed.torchrun.collectives import (
    from_each,
    from_leader,
    objects_from_each,
    ranks_on_this_machine,
)
from fastrl.errors import TrainingError, UsageError
from fastrl.nets.normalizer import Normalizer
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.runs.machine import usable_cores
from fastrl.runs.run import Run
from fastrl.spec import EnvSpec, Observations
from fastrl.torch_state import drawing_from
from fastrl.training.environments import settled
from fastrl.training.loops.base import AnyLoop, prepared
from fastrl.training.loops.online import OnPolicyLoop
from fastrl.training.normalizers import Normalizers
from fastrl.training.seed_streams import seed_of_process
from fastrl.training.signals import Signals
from fastrl.training.site import Site
from fastrl.user_code import pickled, unpickled

logger = logging.getLogger(__name__)


def on_all_ranks(job: Job, train: Callable[[Job], Run]) -> Run:
    """`train(job)`, which only rank 0 calls. Each rank gets the `Run`."""
    job = replace(job, ranks=collectives.launched_ranks())
    with job.with_keeper() as job:
        return _on_all_ranks(settled(job), train)


def _on_all_ranks(job: Job, train: Callable[[Job], Run]) -> Run:
    _require_parallel(job, job.ranks)
    collectives.join()
    try:
        if dist.get_rank():
            return _follow(job)
        run = train(job)
        bare, policy = replace(run, policy=None), run.policy  # type: ignore[arg-type]
        from_leader(("end", (bare, policy.spec, policy.architecture, policy.state_dict())))
    except BaseException:
        collectives.leave()  # The others may be in any call, so this is how they hear of it.
        raise
    return run


def _require_parallel(job: Job, ranks: int) -> None:
    algorithm, config = job.run_spec.algorithm, job.config
    if algorithm != find_algorithm("ppo"):
        raise UsageError(f"only ppo can learn on several ranks; start {algorithm.name} by itself")
    assert isinstance(config, PPOConfig)
    if config.workers:
        raise UsageError("under torchrun each rank steps its own envs; leave out --workers")
    if config.num_envs % ranks:
        raise UsageError(
            f"num_envs is the total over all ranks, and {config.num_envs} cannot be shared "
            f"equally among {ranks}; make num_envs a multiple of that"
        )


def _follow(job: Job) -> Run:
    loop: AnyLoop | None = None
    # A signal is for rank 0 to act on, and it needs the others to finish the update.
    with ExitStack() as closing, Signals(lambda: None) as signals:
        signals.stand_by()
        try:
            while (order := from_leader())[0] != "end":
                if loop and order[0] == "advance":
                    loop.advance()
                elif loop and order[0] == "call":
                    loop.collector.call_envs(*unpickled(order[1]))
                else:
                    closing.close()
                    first_step, stored_spec = order[1]
                    own = replace(
                        job.changed(learner=PPO), first_step=first_step, stored_spec=stored_spec
                    )
                    loop = closing.enter_context(prepared(own, rank_loop))
        except FloatingPointError as error:
            raise TrainingError(str(error)) from error
        finally:
            signals.raise_received()
    run, spec, architecture, weights = order[1]
    with drawing_from(torch.Generator()):  # The first weights must not come from the user's stream.
        policy = Policy(spec, architecture, job.encoder)
    policy.load_state_dict(weights)
    return replace(run, policy=policy)


def rank_loop(job: Job, closing: ExitStack) -> OnPolicyLoop:
    """Collects and learns from this rank's share of the environments."""
    assert isinstance(job.config, PPOConfig)
    _announce("prepare", (job.first_step, job.stored_spec))
    share, hook = _share_of(job), AllReduce(standardizes=job.config.normalize_advantage)
    loop = OnPolicyLoop(share, _RankSite(share, closing, hook))
    loop.job = loop.site.job = job  # What is logged, evaluated and saved is the whole run.
    return loop


def _announce(command: str, argument: object = None) -> None:
    if dist.get_rank() == 0:
        from_leader((command, argument))


class _RankSite(Site):
    def __init__(self, job: Job, closing: ExitStack, hook: AllReduce) -> None:
        super().__init__(job, closing)
        self.gradient_hook = self._hook = hook

    def place_for(self, job: Job, spec: EnvSpec) -> Placement:
        """A CPU's gradient and a GPU's go to different backends, each of which would wait."""
        place = super().place_for(job, spec)
        choices = objects_from_each((place.is_host, job.config.device))
        on_cpu = [rank for rank, (is_host, _) in enumerate(choices) if is_host]
        if not on_cpu:
            return place
        for rank, (is_host, device) in enumerate(choices):
            if not is_host and device != "auto":
                raise UsageError(
                    f"rank {rank} has device {device}, but rank {on_cpu[0]} learns on the CPU; "
                    "give every rank the same --device"
                )
        if not place.is_host:
            logger.warning("Learning on the CPU after all, because rank %s does.", on_cpu[0])
        return HOST

    def rollouts(
        self, config: RolloutConfig, learner: Learner, normalizers: Normalizers
    ) -> RolloutSource:
        for normalizer in parts_of(learner, Normalizer):
            normalizer.exchange = from_each
        own = super().rollouts(config, learner, normalizers)
        return _RankCollector(own, learner, self._hook.sums)


class _RankCollector(ReportingCollector[RolloutBuffer, Observations]):
    """Runs this rank's own collector in step with the others', and counts for all of them."""

    saved = ("_collector",)
    why_inexact = "it ran on several ranks"

    def __init__(self, own: RolloutSource, learner: Learner, meter_sums: Tensor) -> None:
        super().__init__(own.env_steps)
        self._collector, self._learner, self._meter_sums = own, learner, meter_sums
        self._is_in_step = False
        self.stopwatch = own.stopwatch

    def collect(self, out: RolloutBuffer) -> Observations:
        _announce("advance")
        if not self._is_in_step:
            self._take_leaders_state()
        own, before = self._collector, self._collector.env_steps
        last_obs = own.collect(out)
        assert own.envs
        report = report_of(own.envs, own.env_steps - before, dist.get_rank() * own.envs.num_envs)
        reports, sums = zip(*objects_from_each((report, self._meter_sums.cpu())), strict=True)
        for each in reports:
            self.add_report(each)
        # Only rank 0 empties its meter. A KL that is read from it must round alike on all ranks.
        self._meter_sums.copy_(sums[0])
        self.stopwatch.lap("waiting")
        return last_obs

    def time_breakdown(self) -> dict[Activity, float]:
        return self._collector.time_breakdown()

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        _announce("call", pickled((method, arguments), f"the arguments of {method} cannot be sent"))
        try:
            own: list[Any] | Exception = self._collector.call_envs(method, arguments)
        except (UsageError, TrainingError) as error:
            own = error  # For rank 0 to raise, whose callback may catch it.
        each = objects_from_each(own)
        errors = [answer for answer in each if isinstance(answer, Exception)]
        if errors and dist.get_rank() == 0:
            raise errors[0]
        return [] if errors else [result for results in each for result in results]

    def restart(self, seed: int) -> None:
        self._collector.restart(seed)  # Only rank 0 evaluates.

    def rest(self) -> None:
        self._collector.rest()

    def close(self) -> None:
        self._collector.close()

    def _take_leaders_state(self) -> None:
        """By now it has any checkpoint or first weights that the run starts from."""
        tensors, values = gather(self._learner)
        state = from_leader(State({name: each.cpu() for name, each in tensors.items()}, values))
        for slot in list(slots_of(self._learner, with_episodes=False)):
            restore_slot(slot, state)
        self._is_in_step = True


def _share_of(job: Job) -> Job:
    config, ranks = job.config, dist.get_world_size()
    assert isinstance(config, PPOConfig)
    return job.changed(
        normalize_advantage=False,
        seed=seed_of_process(config.seed, dist.get_rank()),
        num_envs=config.num_envs // ranks,
        env_batch=config.env_batch and math.ceil(config.env_batch / ranks),
        minibatch_size=math.ceil(config.minibatch_size / ranks),
        threads=config.threads or max(1, usable_cores() // ranks_on_this_machine()),
    )
