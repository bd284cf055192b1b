"""The thread that steps environments while the learner updates, and what paces it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fastrl.collect.actor import Extras
from fastrl.collect.collector import Activity, Collector, Out, Result, Stopwatch
from fastrl.collect.weights import PolicyCopy
from fastrl.envs import Envs, Step
from fastrl.spec import Array
from fastrl.torch_state import torch_threads

WAITS_FOR_ENVS = True  # Tells training/watchdog.py that a call in here may hang with an env.

_STOPPING_SECONDS = 1.0  # A thread that takes longer is stuck in a step, and ends with it.
_LIVENESS_SECONDS = 0.5


class Pacer:
    """Decides which environments may step, so that none runs away from the others or the learner.

    Round k is every environment's steps from `k * round_steps` up to the next round's.
    An environment is never more than a round ahead of the slowest, and never enters round k + 2
    before the learner is done with round k. So a policy lags by at most one round.
    """

    def __init__(self, num_envs: int, batch_size: int, round_steps: int) -> None:
        self._batch_size = batch_size
        self._round_steps = round_steps
        self._steps = np.zeros(num_envs, np.int64)  # That have arrived, reset rows included.
        self._is_idle = np.ones(num_envs, bool)
        self._slowest = 0
        self._in_flight = 0

    @property
    def full_rounds(self) -> int:
        return self._slowest // self._round_steps

    @property
    def can_receive(self) -> bool:
        """False after `release` only if a full round awaits the learner."""
        return self._in_flight >= self._batch_size

    def release(self, learned_rounds: int) -> tuple[Array, Array]:
        """The environments to step now, in order, and the number of each one's step."""
        limit = (learned_rounds + 2) * self._round_steps
        lead = self._slowest + self._round_steps
        goes = self._is_idle & (self._steps < min(lead, limit))
        missing = self._batch_size - self._in_flight - np.count_nonzero(goes)
        if missing > 0 and lead < limit:
            # Only a whole batch can arrive, so some leaders go along with the stragglers. All
            # these arrive together, which leaves the lead as it is.
            goes[(self._is_idle > goes).nonzero()[0][:missing]] = True
        (envs,) = goes.nonzero()
        self._is_idle[envs] = False
        self._in_flight += len(envs)
        return envs, self._steps[envs]

    def arrive(self, envs: Array) -> Array:
        """Gives the number of the step that each of these environments has finished."""
        numbers = self._steps[envs]
        self._steps[envs] = numbers + 1
        self._is_idle[envs] = True
        self._in_flight -= len(envs)
        self._slowest = self._steps.item(self._steps.argmin())  # Several times faster than min.
        return numbers


class Stepper(Protocol):
    """Called in the background. `numbers` counts the earlier steps of each of `envs`."""

    def act(self, envs: Array, numbers: Array) -> tuple[Array, Extras]:
        """As `Actor.act`."""

    def store(self, envs: Array, numbers: Array, step: Step) -> None: ...

    def learnable_steps(self, full_rounds: int) -> int:
        """The transitions that the learner can have so far."""


class CollectorThread:
    """Collects in rounds (see `Pacer`) until the learner can have `total_steps` transitions."""

    def __init__(
        self, stepper: Stepper, envs: Envs, weights: PolicyCopy, round_steps: int, total_steps: int
    ) -> None:
        self.stopwatch = Stopwatch()
        self._envs = envs
        self._weights = weights
        self._round_steps = round_steps
        self._total_steps = total_steps
        self._pacer = Pacer(envs.num_envs, envs.batch_size, round_steps)
        # Only the thread holds the stepper, so that no cycle keeps its buffers after the run.
        self._thread = threading.Thread(
            target=self._run, args=[stepper], name="fastrl-collector", daemon=True
        )

        self._changed = threading.Condition()  # Guards the rest.
        self._rounds: deque[int] = deque()
        self._error: BaseException | None = None
        self._is_resting = self._has_ended = self._should_stop = False
        self._sent = self._sent_late = 0

    def next_round(self) -> int:
        """Hands over the learner's policy, and waits for a round. Gives the transitions so far."""
        with self._changed:
            self._weights.publish()
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()
        self._wait_until(lambda: bool(self._rounds))
        return self._rounds.popleft()

    def wait_until_resting(self) -> None:
        """After this, nothing is collected until the next call of `next_round`."""
        if self._thread.ident is None:
            return
        self._wait_until(lambda: self._has_ended or (self._is_resting and self._weights.is_current))

    def raise_error(self) -> None:
        """Of the collecting thread, if it has had one."""
        if self._error is not None:
            raise self._error

    def pop_metrics(self) -> dict[str, float]:
        with self._changed:
            sent, late = self._sent, self._sent_late
            self._sent = self._sent_late = 0
        return {"async/lag": late / sent} if sent else {}

    def stop(self) -> None:
        with self._changed:
            self._should_stop = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(_STOPPING_SECONDS)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        with self._changed:
            # The timeout lets Python handle a Ctrl-C that was delivered to another thread.
            while not self._changed.wait_for(lambda: self._error is not None or is_done(), 0.2):
                pass
        self.raise_error()

    def _run(self, stepper: Stepper) -> None:
        try:
            with torch_threads(1):
                self._collect(stepper)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _collect(self, stepper: Stepper) -> None:
        pacer, lap = self._pacer, self.stopwatch.lap
        announced = steps = 0
        self.stopwatch.skip()
        while steps < self._total_steps and not self._should_stop:
            self._send(stepper)
            if not pacer.can_receive:
                self._rest()
                continue
            envs, step = self._envs.recv()
            lap("env")
            stepper.store(envs, pacer.arrive(envs), step)
            steps = stepper.learnable_steps(pacer.full_rounds)
            if pacer.full_rounds > announced or steps >= self._total_steps:
                announced += 1
                with self._changed:
                    self._rounds.append(steps)
                    self._changed.notify_all()
            lap("buffer")

    def _send(self, stepper: Stepper) -> None:
        weights = self._weights
        weights.catch_up()
        envs, numbers = self._pacer.release(weights.version)
        if not len(envs):
            return
        action, extras = stepper.act(envs, numbers)
        late = np.count_nonzero(numbers >= (weights.version + 1) * self._round_steps)
        with self._changed:
            self._sent += len(envs)
            self._sent_late += int(late)
        self.stopwatch.lap("actor")
        self._envs.send(weights.policy.mapping.in_env_units(action), envs, extras)
        self.stopwatch.lap("env")

    def _rest(self) -> None:
        with self._changed:
            self._is_resting = True
            self._changed.notify_all()
            while not self._changed.wait_for(self._has_news, _LIVENESS_SECONDS):
                self._envs.require_alive()
            self._is_resting = False
        self.stopwatch.skip()

    def _has_news(self) -> bool:
        return self._should_stop or not self._weights.is_current


class AsyncCollector(Collector[Out, Result]):
    """A collector that is the `Stepper` of a thread of its own."""

    why_inexact = "timing decides what an async run does"
    envs: Envs
    env_steps = 0
    thread: CollectorThread

    def pop_metrics(self) -> dict[str, float]:
        return super().pop_metrics() | self.thread.pop_metrics()

    def time_breakdown(self) -> dict[Activity, float]:
        more = self.thread.stopwatch.seconds
        return {name: seconds + more[name] for name, seconds in self.stopwatch.seconds.items()}

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        self.rest()  # Only one thread at a time may use the envs.
        return super().call_envs(method, arguments)

    def rest(self) -> None:
        self.thread.wait_until_resting()
        self.stopwatch.lap("waiting")

    def close(self) -> None:
        self.thread.stop()
