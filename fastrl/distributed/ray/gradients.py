"""A3C's traffic: gradients and statistics from each worker, and fresh weights back to it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastrl.algorithms.a2c import A2C
from fastrl.algorithms.a3c import Gradient, GradientReceiver, GradientSender
from fastrl.checkpoint.state import parts_of
from fastrl.collect.actor import Actor, empty_rollout
from fastrl.collect.memory import memory_extras
from fastrl.collect.weights import Weights, tensors_of
from fastrl.distributed.ray.launcher import WorkerContext
from fastrl.distributed.ray.pool import WorkerPool
from fastrl.distributed.ray.site import FromWorkers, WorkerSite
from fastrl.distributed.reports import Report, report_of
from fastrl.nets.normalizer import Normalizer
from fastrl.runs.job import Job
from fastrl.spec import Array
from fastrl.training.loops.online import EnvLoop, OnPolicyLoop
from fastrl.training.site import Site


class GradientPart(NamedTuple):
    gradient: Gradient
    moments: list[tuple[int, Array]]  # What each normaliser, by its index, has newly seen.
    buffers: Array
    report: Report


def _shared_tensors(learner: A2C) -> Sequence[Tensor]:
    own = set(learner.network.modules())
    apart = [each for each in parts_of(learner, Normalizer) if each not in own]
    return [tensor for module in (learner.network, *apart) for tensor in tensors_of(module)]


def _buffers_of(learner: A2C) -> Weights:
    """Such as batch norm's, which move where gradients are worked out. The latest hold."""
    modules = (each for each in learner.network.modules() if not isinstance(each, Normalizer))
    return Weights([tensor for module in modules for tensor in module.buffers(recurse=False)])


class GradientSampler:
    """The on-policy loop of one process, with a learner that stops short of changing weights."""

    def __init__(self, context: WorkerContext, closing: ExitStack) -> None:
        job = context.job.changed(learner=A2C)
        site = Site(job, closing)
        site.gradient_hook = self._sender = GradientSender()
        self._loop = OnPolicyLoop(job, site)
        self.envs = site.envs
        learner = cast(A2C, self._loop.learner)
        self._first_env = context.share.start
        self._weights = Weights(_shared_tensors(learner))
        self._buffers = _buffers_of(learner)
        self._unsent: list[tuple[int, Array]] = []
        for index, normalizer in enumerate(parts_of(learner, Normalizer)):
            normalizer.exchange = partial(self._note, index)

    def __call__(self, weights: Array) -> GradientPart:
        loop, steps = self._loop, self._loop.env_steps
        self._weights.load(weights)
        loop.advance()
        moments, self._unsent = self._unsent, []
        report = report_of(loop.site.envs, loop.env_steps - steps, self._first_env)
        return GradientPart(self._sender.pop(), moments, self._buffers.pack(), report)

    def _note(self, index: int, moments: Tensor) -> list[Tensor]:
        self._unsent.append((index, moments.numpy()))
        return [moments]


class _Gradients(FromWorkers[None, Gradient]):
    def __init__(self, pool: WorkerPool, learner: A2C, first_step: int) -> None:
        super().__init__(pool, learner, first_step, _shared_tensors(learner))
        self._normalizers = parts_of(learner, Normalizer)
        self._buffers = _buffers_of(learner)

    def collect(self, out: None = None) -> Gradient:
        """First gives the weights to every idle worker, such as the one that was heard last."""
        request = (self.pool.shared(self._weights),)
        arrival = self.pool.stream(lambda _: request, 1, self._learner.gradient_steps)
        self.stopwatch.lap("waiting")
        part: GradientPart = self._count(arrival)
        for index, moments in part.moments:
            self._normalizers[index].merge(torch.tensor(moments))
        self._buffers.load(part.buffers)
        return part.gradient


class A3CLoop(EnvLoop[A2C, None, Gradient]):
    def __init__(self, job: Job, site: WorkerSite) -> None:
        site.gradient_hook = self._receiver = GradientReceiver()
        super().__init__(job, site)
        extras = Actor.extras | memory_extras(job.config.sequencing)
        self.make_learner(empty_rollout(self.spec, 1, job.config.num_envs, extras))  # Never filled.
        pool = site.start_workers(GradientSampler, self.learner.policy)
        self.use(_Gradients(pool, self.learner, job.first_step))

    def advance(self) -> None:
        progress = self.env_steps / self.job.config.steps
        self._receiver.apply(self.learner, self.collector.collect(None), progress)
        self.collector.stopwatch.lap("update")
