"""Drives a loop from its first step to its summary, through signals and faults."""

import logging
import math
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from fastrl.checkpoint.files import Checkpoint
from fastrl.checkpoint.initial_weights import take_weights
from fastrl.checkpoint.save import Saver, deadline_of, restore
from fastrl.collect.evaluation import Evaluation
from fastrl.collect.weights import PolicyCopy
from fastrl.config.agents import AgentSettings
from fastrl.errors import TrainingError
from fastrl.runs.folder import FolderLostError, is_full_disk
from fastrl.runs.loggers import ServiceLogger, services_of
from fastrl.runs.machine import describe_machine
from fastrl.runs.run import Run
from fastrl.training.loops.base import AnyLoop
from fastrl.training.monitor import Monitor
from fastrl.training.seed_streams import SeedStream
from fastrl.training.signals import Interrupted, Signals
from fastrl.training.watchdog import Hung, Watchdog

logger = logging.getLogger(__name__)


def begin(loop: AnyLoop) -> None:
    """What a run does before its first step, and a resumed one does not do again."""
    config = loop.job.config
    services_of(config)
    about_agents = AgentSettings.of(config).agent_cautions(
        has_agents=bool(loop.envs and loop.envs.spec.agents)
    )
    for caution in *config.cautions(), *about_agents, *_image_cautions(loop), *_key_cautions(loop):
        logger.warning(caution)
    if config.init_from is not None:
        source = str(loop.job.anchored(config.init_from))
        scaler = getattr(loop, "reward_scaler", None)
        take_weights(loop.learner, replace(config, init_from=source), scaler)


@contextmanager
def training_of(
    loop: AnyLoop, saver: Saver, stored: Checkpoint | None = None, *, resumed: bool = True
) -> Iterator["Training"]:
    """`stored` is the checkpoint that the loop was restored from, if the run had reached one."""
    job, policy, folder = loop.job, PolicyCopy(loop.learner.policy), saver.folder
    run = job.run_in(folder.path, policy.policy)
    # Loggers come last, so that they see what the user's callbacks add to a row.
    callbacks = [*job.callbacks, *map(ServiceLogger, services_of(job.config))]
    with _advice_on_a_full_disk(run), ExitStack() as ending:
        for callback in callbacks:
            ending.callback(callback.close)
        monitor = Monitor(run, loop, policy, saver, callbacks)
        if stored:
            restore(monitor, "monitor", stored)
        folder.require_held()
        folder.summary.unlink(missing_ok=True)
        if resumed:  # Only now, or a cut could leave more steps beside a summary of "finished".
            folder.write_config(job.run_spec)
        yield Training(run, loop, monitor, saver)


@contextmanager
def _advice_on_a_full_disk(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            logger.warning("A disk is full. Make room, and go on with: %s", _resume_command(run))
        raise


def _resume_command(run: Run) -> str:
    return f"fastrl resume {shlex.quote(str(run.path))}"


def _image_cautions(loop: AnyLoop) -> Iterator[str]:
    for key in loop.spec.keys_of("vector"):
        shape = loop.spec.fields[key].shape
        if loop.job.encoder is None and len(shape) in (3, 4) and sorted(shape)[-2] >= 24:
            yield (
                f"{key} {shape} goes through dense layers as it is. "
                "The CNN is for uint8 images of at least 36 by 36."
            )


def _key_cautions(loop: AnyLoop) -> Iterator[str]:
    config, keys = loop.job.config, loop.spec.unprivileged_keys()
    if not keys or not loop.job.has_shipped_base:
        return
    if config.actor_keys is None:
        yield (
            "The policy reads the privileged observations too, so it will need them wherever it "
            f"acts. To keep them from it, give --actor-keys {' '.join(keys)}."
        )
    elif getattr(config, "shared_trunk", False) and set(loop.learner.policy.spec.fields) <= {*keys}:
        yield "With shared_trunk, the critic does not get the privileged observations either."


class Training:
    """A run that is ready for its first step. Until it ends, `advance` may be called again."""

    def __init__(self, run: Run, loop: AnyLoop, monitor: Monitor, saver: Saver) -> None:
        self.run, self.torch_state, self.latest_metrics = run, loop.torch_state, monitor.latest
        self.is_paused = False
        self._loop, self._monitor = loop, monitor
        self._startup_seconds = time.perf_counter() - loop.job.created
        self._saver, self._deadline = saver, deadline_of(loop.job)
        self._has_started = False
        self._while_training = ExitStack()

    def advance(self, until: float = math.inf) -> None:
        """Ends the run, unless it reaches this step first. With a step, Ctrl-C only pauses too."""
        run, loop, monitor = self.run, self._loop, self._monitor
        signals = Signals(lambda: run.stop("signal"))
        watchdog = Watchdog(
            signals,
            is_out_of_time=self._is_out_of_time,
            steps=lambda: loop.envs.steps if loop.envs else loop.steps,
            rescue=self._rescue,
        )
        self.is_paused, status = False, "failed"
        final: Evaluation | None = None
        try:
            with watchdog:
                with _closing_envs_that_may_hang(loop, signals), self._while_training as stack:
                    if not self._has_started:
                        if self._saver.recorder:
                            stack.enter_context(self._saver.recorder.recording())
                        stack.callback(setattr, run, "_call_envs", None)
                    self._train(signals, watchdog, until)
                    if self.is_paused:
                        self._while_training = stack.pop_all()
                if self.is_paused:
                    signals.raise_received()
                    return
                loop.stop_collecting()
                watchdog.is_evaluating = True
                final = monitor.evaluate(SeedStream.FINAL_EVALUATION) if monitor.evaluate else None
            if run.stopped_by == "time_limit":  # It may have passed while the run ended anyway.
                run.stopped_by = _reason_at_time_limit(run, monitor)
            status = "stopped" if run.stopped else "finished"
        except FloatingPointError as error:
            raise TrainingError(f"{run.algo} at step {loop.steps}: {error}") from error
        except Hung as error:
            run.stop("time_limit")
            raise TrainingError(
                f"{run.env} hangs at step {loop.steps:,}, and the time limit has passed"
            ) from error
        except (KeyboardInterrupt, SystemExit):
            status = "interrupted"
            raise
        finally:
            if not self.is_paused:
                self._summarize(status, final)
        monitor.tell_of_end()

    def save(self) -> None:
        """Brings a paused run's last checkpoint up to date."""
        self._monitor.save_while_paused()

    def abandon(self, status: str) -> None:
        """Saves a paused run, and ends it without an evaluation."""
        self.is_paused = False
        self._monitor.unpause()
        with self._while_training:
            _save_after_fault(self.run, self._monitor)
        self._summarize(status, None)

    def _is_out_of_time(self) -> bool:
        is_late = time.perf_counter() >= deadline_of(self._loop.job)
        return is_late or self.run.stopped_by == "time_limit"

    def _rescue(self, number: int | None) -> None:
        self.run.stop("signal" if number else "time_limit")
        with suppress(OSError):  # The terminal may be gone.
            logger.warning("%s does not answer, and its call cannot be interrupted.", self.run.env)
        _save_after_fault(self.run, self._monitor)
        self._summarize("interrupted" if number else "failed", None)

    def _summarize(self, status: str, final: Evaluation | None) -> None:
        parts = self.run, self._loop, self._monitor, self._saver
        _summarize(*parts, self._startup_seconds, status, final)

    def _train(self, signals: Signals, watchdog: Watchdog, until: float) -> None:
        run, monitor = self.run, self._monitor
        with signals:
            try:
                try:
                    self._update_until(until, signals)
                finally:
                    signals.stand_by()
                    watchdog.wait_for_rescue()
                if (
                    signals.received == signal.SIGINT
                    and until < math.inf
                    and run.stopped_by == "signal"
                ):
                    run.stopped_by = None
                if run.steps < run.config.steps and not run.stopped:
                    monitor.pause()
                    self.is_paused = True
                    return
            except Interrupted:
                signals.stand_by()
            except (KeyboardInterrupt, SystemExit):  # From the program's handler, or a callback.
                _finish(run, monitor)
                raise
            except (Exception, Hung) as error:
                # A scheduler signals the workers too.
                if not (signals.received and isinstance(error, TrainingError | Hung)):
                    _save_after_fault(run, monitor, error)
                    raise
            _finish(run, monitor)
        if signals.received:
            _say_saved(run)
            signals.raise_received()

    def _update_until(self, until: float, signals: Signals) -> None:
        run, loop, monitor = self.run, self._loop, self._monitor
        if self._has_started:
            monitor.unpause()
        else:
            self._has_started = True
            monitor.start()
            # A group's limit may have passed during start-up. Its jobs then get one update each.
            if run.stopped_by == "time_limit" and not (monitor.is_at_target or signals.received):
                run.stopped_by, self._deadline = None, -math.inf
        last, deadline = min(until, run.config.steps), self._deadline
        while run.steps < last and not run.stopped:
            monitor.is_advancing = True
            _advance(loop)
            monitor.is_advancing = False
            if loop.collector.why_ended:
                run.stop(loop.collector.why_ended)
            monitor.after_update()
            if signals.lap() >= deadline:
                run.stop("time_limit")


@contextmanager
def _closing_envs_that_may_hang(loop: AnyLoop, signals: Signals) -> Iterator[None]:
    """One that hangs in a step often hangs in `close` too, so that must be watched as well."""
    try:
        yield
    except BaseException as error:
        if loop.envs is not None and (isinstance(error, Hung) or signals.received):
            with suppress(Exception, Hung):
                loop.stop_collecting()
        raise


def _summarize(
    run: Run,
    loop: AnyLoop,
    monitor: Monitor,
    saver: Saver,
    startup_seconds: float,
    status: str,
    final: Evaluation | None,
) -> None:
    seconds = monitor.seconds
    run.summary = {
        "algo": run.algo,
        "env": run.env,
        "preset": run.preset,
        "status": status,
        "stopped_by": run.stopped_by,
        **_evaluation_summary(final),
        "best_eval_return": saver.best_return,
        "steps": loop.steps,
        "env_steps": loop.env_steps,
        "gradient_steps": loop.learner.gradient_steps,
        "steps_per_second": loop.steps / seconds["train"] if seconds["train"] else 0.0,
        "startup_seconds": startup_seconds,
        "train_seconds": seconds.pop("train"),
        "wall_seconds": seconds.pop("wall"),
        "time_breakdown": seconds,
        "device": str(loop.place.device),
        "compile": loop.compiler.mode,
        "torch_threads": torch.get_num_threads(),
        "env_cores": loop.env_cores,
        "machine": describe_machine(),
    }
    saver.folder.write_summary(run.summary)


def _reason_at_time_limit(run: Run, monitor: Monitor) -> str | None:
    if monitor.is_at_target:
        return "target_return"
    return "time_limit" if run.steps < run.config.steps else None


def _evaluation_summary(final: Evaluation | None) -> dict[str, Any]:
    metrics = {"return_std": final.std_return, **final.metrics()} if final else {}
    blank = dict.fromkeys(("return", "return_std", "success_rate"))
    means = {"info": final.info_means if final else {}}
    return {f"eval_{name}": value for name, value in {**blank, **metrics, **means}.items()}


def _finish(run: Run, monitor: Monitor) -> None:
    try:
        monitor.finish()
    except Exception as error:  # As from a callback that prints to a terminal that has closed.
        _save_after_fault(run, monitor, error)
        raise


def _save_after_fault(run: Run, monitor: Monitor, fault: BaseException | None = None) -> None:
    """The fault stays the error that is raised, whatever happens here."""
    if isinstance(fault, FloatingPointError | FolderLostError) or is_full_disk(fault):
        return  # The weights are spoilt, or there is nowhere to put them.
    try:
        is_saved = monitor.save_after_fault()
    except FloatingPointError:  # They were the cause, and the last checkpoint stays as it was.
        return
    except Exception as error:
        logger.warning("The run could not be saved as it stands: %s", error)
        return
    if is_saved:
        _say_saved(run)


def _say_saved(run: Run) -> None:
    with suppress(OSError):  # After SIGHUP, the terminal may be gone.
        logger.warning("Saved at step %s. Go on with: %s", f"{run.steps:,}", _resume_command(run))


def _advance(loop: AnyLoop) -> None:
    try:
        loop.advance()
    except (ValueError, TrainingError):
        # On a GPU, a bad action or priority can show before the update that caused it.
        loop.place.check()
        raise
