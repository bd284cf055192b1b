"""Writes a run's checkpoints, and brings a new loop to where one of them was."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Never, Protocol

from fastrl.algorithms.common.learner import Learner
from fastrl.buffers import ReplayBuffer
from fastrl.buffers.incremental import IncrementalSaver
from fastrl.checkpoint.action_log import ActionLog, DivergedError
from fastrl.checkpoint.env_calls import RESTART, EnvCalls
from fastrl.checkpoint.files import Checkpoint, write_policy
from fastrl.checkpoint.initial_weights import atoms_of, critics_own_keys
from fastrl.checkpoint.recording import Recorder
from fastrl.checkpoint.state import gather, has, restore_slot, slots_of
from fastrl.checkpoint.tensor_files import DamagedError
from fastrl.collect.collector import Collector
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.runs.folder import RunFolder
from fastrl.runs.job import Job
from fastrl.spec import EnvSpec

# What these hold depends on where the environments are, and fresh episodes can do without it.
_COLLECTING = ("loop.collector", "loop.envs")
_MOST_FOR_REPLAY = 0.75  # Of what is left of a time limit. The rest is for training.
_NEGLIGIBLE_SECONDS = 0.1


class DamagedReplayError(DamagedError):
    """The checkpoint itself is sound, and could do without its buffer."""


class Resumable(Protocol):
    """What saving and resuming need of a training loop, beside its `saved`."""

    job: Job
    spec: EnvSpec
    collector: Collector[Never, object]
    buffer: ReplayBuffer | None

    @property
    def learner(self) -> Learner: ...

    @property
    def env_steps(self) -> int: ...

    @property
    def steps(self) -> int: ...

    def after_restore(self) -> None: ...


class Saver:
    def __init__(self, folder: RunFolder, loop: Resumable) -> None:
        self.folder = folder
        self._loop = loop
        self._config = config = loop.job.config
        self._actions: ActionLog | None = None
        envs = loop.collector.envs
        if envs is not None and not loop.collector.why_inexact and config.exact_resume_steps:
            most = config.exact_resume_steps
            self._actions = ActionLog(envs, folder, loop.job.first_step, most)
        self._calls, self._calls_repeated = EnvCalls(), 0
        self._replay = None if loop.buffer is None else IncrementalSaver(loop.buffer)
        self.recorder: Recorder | None = None
        if envs is not None and config.record_from is not None:
            self.recorder = Recorder(folder, envs, loop.job.run_spec, config.record_from)
        self.best_return: float | None = None
        with suppress(UsageError):  # The best may be newer than the checkpoint that is resumed.
            self.best_return = Checkpoint(folder.checkpoint("best")).metadata.get("mean_return")

    def note_call(self, method: str, arguments: Sequence[Any]) -> None:
        """One that has just been made on the envs, or a `RESTART` of them."""
        self._calls.add(self._actions.moment if self._actions else 0, method, arguments)

    def save_as_best(self, policy: Policy, mean_return: float) -> None:
        self._write(self.folder.checkpoint("best"), policy, mean_return=mean_return)
        self.best_return = mean_return

    def load_best(self, into: Policy) -> None:
        Checkpoint(self.folder.checkpoint("best")).load_into(into)

    def save(self, policy: Policy, monitor: object, *, cut_short: bool = False) -> None:
        """Each file is complete before one that refers to it, and only then do old ones go."""
        loop, config, path = self._loop, self._config, self.folder.next_resumable()
        actions = self._actions.mark() if self._actions else None
        metadata: dict[str, Any] = {
            "first_step": loop.job.first_step,
            "actions": actions,
            "env_calls": self._calls.mark(),
            "recorded": self.recorder and self.recorder.mark(),
            "optimizer_kinds": [each.kind for each in config.optimizers],
            "critic_keys": critics_own_keys(loop.learner),
            "env_spec": loop.spec.to_json(),  # A critic may read more of it than the policy.
            "atoms": atoms_of(config),
            "has_replay": loop.buffer is not None and config.save_replay,
            "why_inexact": self._why_inexact(cut_short, has_actions=actions is not None),
        }
        if self._replay and config.save_replay:
            self.folder.require_held()
            self._replay.save(path.with_suffix(".replay"), self.folder.new_segment(path))
        self._write(path, policy, state=gather(_Whole(loop, monitor)), **metadata)
        self._write(self.folder.checkpoint("last"), policy)
        log = self._actions.path if self._actions and actions else None
        self.folder.prune(config.keep_checkpoints, log)

    def restore_loop(
        self,
        stored: Checkpoint,
        *,
        exact: bool,
        with_replay: bool,
        report: Callable[[int, int], None],
    ) -> None:
        """Raises DamagedError or DivergedError, after which the loop is of no use."""
        loop = self._loop
        if exact and loop.collector.why_inexact:
            raise DivergedError("its environments are now spread over several processes")
        if self._replay and loop.buffer is not None and with_replay:
            path = stored.path.with_suffix(".replay")
            try:
                self._replay.restore(path)
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise DamagedReplayError(path, error) from error
            if not exact:
                loop.buffer.end_episodes()
        self._calls.restore(stored.metadata.get("env_calls"), exact=exact)
        repeat_calls = partial(self._calls.repeat_until, call=self._repeat_call)
        if exact and self._actions and stored.metadata["actions"]:
            first, last = loop.job.first_step, stored.metadata["env_steps"]
            left = deadline_of(loop.job) - time.perf_counter()
            self._actions.replay(
                stored.metadata["actions"],
                repeat_calls,
                lambda at: report(at - first, last - first),
                seconds=max(_MOST_FOR_REPLAY * left, _NEGLIGIBLE_SECONDS),
            )
        repeat_calls(0)
        if self.recorder:
            self.recorder.go_back(stored.metadata["recorded"], exact=exact)
        restore(loop, "loop", stored, with_episodes=exact)
        loop.after_restore()

    def _repeat_call(self, method: str, arguments: list[Any]) -> None:
        collector, keeper = self._loop.collector, self._loop.job.keeper
        if method == RESTART:
            assert collector.envs
            collector.envs.restart(*arguments)
            return
        self._calls_repeated += 1
        if keeper and keeper.env is not None:  # It may outlast an attempt that has diverged.
            if self._calls_repeated <= keeper.calls_made:
                return
            keeper.calls_made += 1
        (collector.envs.call if collector.envs else collector.call_envs)(method, arguments)

    def _write(self, path: Path, policy: Policy, **more: Any) -> None:
        loop = self._loop
        counts: dict[str, Any] = {"env_steps": loop.env_steps, "steps": loop.steps}
        self.folder.require_held()
        write_policy(path, policy, encoder=loop.job.run_spec.encoder, **counts, **more)

    def _why_inexact(self, cut_short: bool, *, has_actions: bool) -> str | None:
        loop = self._loop
        if loop.collector.why_inexact:
            return loop.collector.why_inexact
        if cut_short:
            return "it was cut off in the middle of an update"
        if loop.buffer is not None and not self._config.save_replay:
            return "its replay buffer was not saved"
        if loop.collector.envs is not None and not has_actions:
            return "its environments had taken more steps than exact_resume_steps lets it log"
        return self._calls.why_inexact


def deadline_of(job: Job) -> float:
    """When its time limit passes, by `time.perf_counter`."""
    limit = job.config.time_limit
    return math.inf if limit is None else job.created + limit


def complete_save(job: Job, folder: RunFolder, stored: Checkpoint) -> None:
    """Does what `Saver.save` had left to do, if it was cut off after it had written `stored`."""
    if folder.resumable()[:1] != [stored.path]:
        return
    metadata, last = stored.metadata, folder.checkpoint("last")
    is_behind = True
    with suppress(UsageError):
        is_behind = Checkpoint(last).metadata.get("steps", 0) < metadata["steps"]
    if is_behind:
        counts = {name: metadata[name] for name in ("env_steps", "steps")}
        write_policy(last, stored.policy(job.encoder), encoder=stored.encoder, **counts)
    log = folder.action_log(metadata["first_step"]) if metadata["actions"] else None
    folder.prune(job.config.keep_checkpoints, log)


class _Whole:
    saved = ("loop", "monitor")

    def __init__(self, loop: Resumable, monitor: object) -> None:
        self.loop, self.monitor = loop, monitor


def restore(part: object, name: str, stored: Checkpoint, *, with_episodes: bool = True) -> None:
    """`name` is the part's in `_Whole`."""
    try:
        for slot in list(slots_of(part, with_episodes=with_episodes, prefix=f"{name}.")):
            if with_episodes or has(stored.state, slot) or not slot.name.startswith(_COLLECTING):
                restore_slot(slot, stored.state)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise UsageError(
            f"{stored.path} does not fit the run's config.toml and env: {error}"
        ) from error
