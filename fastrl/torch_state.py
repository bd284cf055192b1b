"""Shares what torch has only one of in a process, above all its generator, between runs.

Each run has a generator of its own for weights and dropout, which belongs to the thread that
trains. fastrl's layers and kernels are given it. Code that can only draw from torch's global
generator, such as the user's encoder, has it lent: its state is swapped in, under a lock.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Held by whoever changes a process-wide setting of torch's, or needs it to stay as it is.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_OMP_PAUSE_SOFT = 1


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.generators = [torch.default_generator]


@dataclass(eq=False)
class _Override:
    value_before: Any


_thread = _ThisThread()
_overrides: dict[Hashable, list[_Override]] = {}  # Of each setting, oldest first.


@contextmanager
def overridden(
    setting: Hashable, read: Callable[[], Any], write: Callable[[Any], Any], value: Any
) -> Iterator[None]:
    """Sets a process-wide value. The caller's is back when the last of overlapping blocks ends."""
    with LOCK:
        own, active = _Override(read()), _overrides.setdefault(setting, [])
        write(value)
        active.append(own)
    try:
        yield
    finally:
        with LOCK:
            if later := active[active.index(own) + 1 :]:
                later[0].value_before = own.value_before
            else:
                write(own.value_before)
            active.remove(own)


def seeded_globally(seed: int, device: str | torch.device = "cpu") -> AbstractContextManager[None]:
    """Seeds torch's global generator of one device, where `torch.manual_seed` would seed all."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    if torch.device(device).type == "cpu":
        return overridden("cpu generator", torch.get_rng_state, torch.set_rng_state, state)
    return overridden(
        f"{device} generator",
        lambda: torch.cuda.get_rng_state(device),
        lambda value: torch.cuda.set_rng_state(value, device),
        state,
    )


class HeldState:
    """What a run has changed of torch's, which it gives back while the user's loop has a turn."""

    def __init__(self) -> None:
        self._changes: list[Callable[[], AbstractContextManager[None]]] = []
        self._seeded: dict[torch.Generator, torch.Tensor | None] = {}
        self._stack = ExitStack()

    def hold(self, change: Callable[[], AbstractContextManager[None]]) -> None:
        self._stack.enter_context(change())
        self._changes.append(change)

    def seed_globally(self, seed: int, gpu: torch.device | None = None) -> None:
        self.hold(lambda: seeded_globally(seed, gpu or "cpu"))
        own = torch.cuda.default_generators[gpu.index] if gpu else torch.default_generator
        self._seeded[own] = None

    def release(self) -> None:
        with LOCK:
            self._seeded = {generator: generator.get_state() for generator in self._seeded}
        self._stack.close()

    def regain(self) -> None:
        for change in self._changes:
            self._stack.enter_context(change())
        with LOCK:
            for generator, state in self._seeded.items():
                assert state is not None
                generator.set_state(state)


def current_generator() -> torch.Generator:
    """That of this thread's run, or else torch's global one."""
    return _thread.generators[-1]


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    generators = _thread.generators
    generators.append(generator)
    try:
        yield
    finally:  # Blocks of several runs need not end in order.
        del generators[-1 - generators[::-1].index(generator)]


@contextmanager
def lending_generator() -> Iterator[None]:
    """Within this, torch's global generator continues the stream of the current one."""
    own, shared = current_generator(), torch.default_generator
    if own is shared:
        yield
        return
    with LOCK, drawing_from(shared):
        before = shared.get_state()
        shared.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(shared.get_state())
            shared.set_state(before)


@contextmanager
def undoing_draws() -> Iterator[None]:
    """Leaves both the current generator and the global one as they were."""
    with LOCK:
        states = {each: each.get_state() for each in (current_generator(), torch.default_generator)}
        try:
            yield
        finally:
            for generator, state in states.items():
                generator.set_state(state)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """For this thread only.

    Torch also gives the latest count to every new thread, so a spare one puts that default back.
    """
    default: list[int] = []

    def use(own: int) -> None:
        torch.set_num_threads(own)
        in_spare_thread(lambda: torch.set_num_threads(default[0]))

    with LOCK:
        before = torch.get_num_threads()
        in_spare_thread(lambda: default.append(torch.get_num_threads()))
        use(count)
        if count > 1:
            _end_openmp_threads_at_forks()
    try:
        yield
    finally:
        with LOCK:
            use(before)


@cache
def _end_openmp_threads_at_forks() -> None:
    """In a forked child, GNU OpenMP would wait for ever for the threads that a run had started.

    The parent starts them again when it next needs them.
    """
    if pause := openmp_function("omp_pause_resource_all"):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))


def openmp_function(name: str) -> Callable[..., Any] | None:
    """Of the OpenMP that torch uses. None if this is not Linux, or it has no such function."""
    try:
        return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))[name]
    except (OSError, AttributeError):
        return None


def in_spare_thread(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


class PassingGenerator(TorchFunctionMode):
    """Gives the current generator to `nn.init`, which a layer's constructor has no argument for."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs and kwargs["generator"] is None:
            kwargs = kwargs | {"generator": current_generator()}
        return func(*args, **kwargs)
