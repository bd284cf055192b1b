"""One run from start to end: set-up, the loop, and the summary."""

import os
import pkgutil
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from fastrl.algorithms.learner import Setup
from fastrl.config.recipe import Recipe
from fastrl.engine import Compiler
from fastrl.envs import Envs, EnvSource
from fastrl.errors import TrainingError, UsageError
from fastrl.nets.trunk import Encoder
from fastrl.runs.folder import RunFolder
from fastrl.runs.machine import describe_machine
from fastrl.training.environments import evaluate_policy, open_training_envs
from fastrl.training.loops import Loop, make_loop
from fastrl.training.monitor import Monitor
from fastrl.training.run import Callback, Run
from fastrl.training.seeds import Stream
from fastrl.training.threads import learner_threads, torch_threads


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        source: EnvSource,
        encoder: Encoder | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._recipe = recipe
        self._config = recipe.config
        self._source = source
        self._encoder = encoder
        self._callbacks = callbacks
        self._compiler = Compiler(recipe.config.compile)
        self._created = time.perf_counter()

    def train(self, out: str | os.PathLike[str] | None) -> Run:
        """The folder is made last, so that a mistake in the set-up leaves nothing behind."""
        recipe, config = self._recipe, self._config
        if out is not None:
            RunFolder.require_free(out)
        with open_training_envs(self._source, config) as envs:
            recipe.algorithm.require_fit(envs.spec, recipe.env)
            with torch_threads(learner_threads(config, envs.spec)), torch.random.fork_rng([]):
                torch.manual_seed(Stream.NETWORKS.seed(config.seed))
                loop = self._make_loop(envs)
                run = Run(
                    path=RunFolder.create(out, recipe).path,
                    algo=recipe.algorithm.name,
                    env=recipe.env,
                    config=config,
                    policy=loop.learner.policy,
                )
                self._drive(run, loop, envs)
        for callback in self._callbacks:
            callback.on_end(run)
        return run

    def _make_loop(self, envs: Envs) -> Loop:
        learner = self._recipe.algorithm.learner
        learner_type = pkgutil.resolve_name(learner) if isinstance(learner, str) else learner
        rng = Stream.LEARNER.rng(self._config.seed)
        setup = Setup(spec=envs.spec, encoder=self._encoder, rng=rng, compile=self._compiler)
        try:
            return make_loop(learner_type, self._config, setup, envs)
        except MemoryError as error:
            raise UsageError(str(error)) from error

    def _drive(self, run: Run, loop: Loop, envs: Envs) -> None:
        config = self._config

        evaluate = partial(evaluate_policy, run.policy, self._source, config)
        for callback in self._callbacks:
            callback.on_start(run)
        monitor = Monitor(
            run,
            envs,
            loop.learner,
            evaluate=evaluate,
            callbacks=self._callbacks,
            encoder=self._recipe.encoder,
        )
        startup_seconds = time.perf_counter() - self._created
        outcome: dict[str, Any] = {"status": "failed", "eval_return": None}
        train_seconds = None
        try:
            with closing(monitor):
                try:
                    while envs.steps < config.steps and not run.stopped:
                        loop.advance()
                        monitor.after_update()
                except KeyboardInterrupt:
                    monitor.finish()
                    raise
                finally:
                    train_seconds = monitor.train_seconds
                monitor.finish()
            evaluation = evaluate(Stream.FINAL_EVALUATION)
            outcome = {
                "status": "stopped" if run.stopped else "finished",
                "eval_return": evaluation.mean_return,
                "eval_return_std": evaluation.std_return,
                "eval_success_rate": evaluation.success_rate,
            }
        except KeyboardInterrupt:
            outcome["status"] = "interrupted"
            raise
        except FloatingPointError as error:
            raise TrainingError(f"{run.algo} at step {envs.steps}: {error}") from error
        finally:
            assert train_seconds is not None
            run.summary = {
                "algo": run.algo,
                "env": run.env,
                **outcome,
                "best_eval_return": monitor.best_return,
                "env_steps": envs.steps,
                "gradient_steps": loop.learner.gradient_steps,
                "steps_per_second": envs.steps / train_seconds,
                "startup_seconds": startup_seconds,
                "train_seconds": train_seconds,
                "wall_seconds": time.perf_counter() - self._created,
                "compile": self._compiler.mode,
                "torch_threads": torch.get_num_threads(),
                "machine": describe_machine(),
            }
            RunFolder(run.path).write_summary(run.summary)
