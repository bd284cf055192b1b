"""One run from start to end: set-up, the loop, and the summary."""

import logging
import os
import pkgutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from fastrl.algorithms.learner import Setup
from fastrl.collect.evaluation import Evaluation
from fastrl.collect.host_copy import HostCopy
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import OnPolicyConfig
from fastrl.config.recipe import Recipe
from fastrl.cuda.placement import Placement
from fastrl.engine import Around, Compiler
from fastrl.envs import Envs, EnvSource
from fastrl.errors import TrainingError, UsageError
from fastrl.nets.precision import with_precision
from fastrl.nets.trunk import Encoder
from fastrl.runs.folder import RunFolder
from fastrl.runs.machine import describe_machine
from fastrl.spec import EnvSpec
from fastrl.training.environments import Evaluator, open_training_envs
from fastrl.training.loops import Loop, OffPolicyLoop, OnPolicyLoop
from fastrl.training.monitor import Monitor
from fastrl.training.placing import choose_placement
from fastrl.training.replay import GoalReward, make_feeder
from fastrl.training.run import Callback, Run
from fastrl.training.seeds import Stream
from fastrl.training.threads import learner_threads, torch_threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A recipe, and the user's code that it can only name."""

    recipe: Recipe
    env: EnvSource
    encoder: Encoder | None = None
    goal_reward: GoalReward | None = None
    callbacks: Sequence[Callback] = ()
    created: float = field(default_factory=time.perf_counter)


def run_job(job: Job, out: str | os.PathLike[str] | None) -> Run:
    """The folder is made last, so that a mistake in the set-up leaves nothing behind."""
    recipe = job.recipe
    if out is not None:
        RunFolder.require_free(out)
    with prepared(job) as (envs, loop, compiler):
        for caution in *recipe.config.cautions(), *_image_cautions(job, envs.spec):
            logger.warning(caution)
        policy = HostCopy(loop.learner.policy)
        run = Run(
            path=RunFolder.create(out, recipe).path,
            algo=recipe.algorithm.name,
            env=recipe.env,
            config=recipe.config,
            policy=policy.policy,
        )
        _train_and_summarize(job, run, loop, envs, compiler, policy)
    for callback in job.callbacks:
        callback.on_end(run)
    return run


@contextmanager
def prepared(job: Job) -> Iterator[tuple[Envs, Loop, Compiler]]:
    """A loop that is ready to advance. Its threads and processes end with the block."""
    recipe, config = job.recipe, job.recipe.config
    with open_training_envs(job.env, config) as envs:
        recipe.algorithm.require_fit(envs.spec, recipe.env)
        threads = learner_threads(config, envs.spec, envs.cores)
        place = choose_placement(config, envs.spec)
        gpus = [place.device] if place.device.type == "cuda" else []
        with torch_threads(threads), torch.random.fork_rng(devices=gpus):
            torch.manual_seed(Stream.NETWORKS.seed(config.seed))
            compiler = Compiler(config.compile, place)
            loop = _make_loop(job, envs, compiler, place)
            try:
                yield envs, loop, compiler
            finally:
                if background := loop.collector.background:
                    background.stop()


def _image_cautions(job: Job, spec: EnvSpec) -> Iterator[str]:
    for key in spec.keys_of("vector"):
        shape = spec.fields[key].shape
        if job.encoder is None and len(shape) == 3 and sorted(shape)[1] >= 24:
            yield (
                f"{key} {shape} goes through dense layers as it is. "
                "The CNN is for uint8 images of at least 36 by 36."
            )


def _make_loop(job: Job, envs: Envs, compiler: Compiler, place: Placement) -> Loop:
    config, learner = job.recipe.config, job.recipe.algorithm.learner
    learner_type = pkgutil.resolve_name(learner) if isinstance(learner, str) else learner

    def setup(around: Around | None = None) -> Setup:
        precision = config.precision, place.device.type
        return Setup(
            spec=envs.spec,
            encoder=job.encoder,
            rng=Stream.LEARNER.rng(config.seed),
            compile=lambda update: compiler(with_precision(update, *precision), around),
            place=place,
        )

    try:
        if isinstance(config, OffPolicyConfig):
            replay = make_feeder(config, envs, job.goal_reward, place)
            return OffPolicyLoop(learner_type, config, setup(replay.around), envs, replay)
        assert isinstance(config, OnPolicyConfig)
        return OnPolicyLoop(learner_type, config, setup(), envs)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UsageError(str(error)) from error


def _train_and_summarize(
    job: Job, run: Run, loop: Loop, envs: Envs, compiler: Compiler, policy: HostCopy
) -> None:
    evaluate = Evaluator(run.policy, job.env, run.config, like=envs)
    for callback in job.callbacks:
        callback.on_start(run)
    monitor = Monitor(
        run,
        envs,
        loop,
        policy,
        evaluate=evaluate,
        callbacks=job.callbacks,
        encoder=job.recipe.encoder,
    )
    startup_seconds = time.perf_counter() - job.created
    status = "failed"
    final: Evaluation | None = None
    try:
        _train(run, loop, monitor)
        if background := loop.collector.background:
            background.stop()
        envs.close()  # Some simulators allow only so many instances.
        final = evaluate(Stream.FINAL_EVALUATION)
        status = "stopped" if run.stopped else "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        run.summary = {
            "algo": run.algo,
            "env": run.env,
            "status": status,
            "eval_return": final and final.mean_return,
            "eval_return_std": final and final.std_return,
            "eval_success_rate": final and final.success_rate,
            "best_eval_return": monitor.best_return,
            "env_steps": loop.collector.env_steps,
            "gradient_steps": loop.learner.gradient_steps,
            "steps_per_second": loop.collector.env_steps / monitor.train_seconds,
            "startup_seconds": startup_seconds,
            "train_seconds": monitor.train_seconds,
            "wall_seconds": time.perf_counter() - job.created,
            "time_breakdown": monitor.time_breakdown(),
            "device": str(loop.learner.policy.place.device),
            "compile": compiler.mode,
            "torch_threads": torch.get_num_threads(),
            "env_cores": envs.cores,
            "machine": describe_machine(),
        }
        RunFolder(run.path).write_summary(run.summary)


def _train(run: Run, loop: Loop, monitor: Monitor) -> None:
    """After a failure the last checkpoint stays as it was, since the weights may be NaN."""
    with closing(monitor):
        try:
            while run.env_steps < run.config.steps and not run.stopped:
                try:
                    loop.advance()
                except (ValueError, TrainingError):
                    # On a GPU, a bad action or priority can show before the update that caused it.
                    loop.learner.policy.place.check()
                    raise
                monitor.after_update()
            monitor.finish()
        except KeyboardInterrupt:
            monitor.finish()
            raise
        except FloatingPointError as error:
            steps = loop.collector.env_steps
            raise TrainingError(f"{run.algo} at step {steps}: {error}") from error
