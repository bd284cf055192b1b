"""Replay buffers beside cpprb, rlox, SB3, Tianshou and TorchRL, called from Python on one thread.

python bench/buffers.py [--tiny]
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection

import buffer_peers as peers
import numpy as np
import psutil
import torch
from buffer_peers import Peer, Step
from measure import Figure, alternate, microseconds_per_call, print_conditions, print_table

Factory = Callable[[int, Step], Peer]

PRIORITIZED: dict[str, Factory] = {
    "fastrl": peers.fastrl_prioritized,
    "cpprb": peers.cpprb_prioritized,
    "rlox": peers.rlox_prioritized,
    "Tianshou": peers.tianshou_prioritized,
    "TorchRL": peers.torchrl_prioritized,
}
UNIFORM: dict[str, Factory] = {
    "fastrl": peers.fastrl_uniform,
    "cpprb": peers.cpprb_uniform,
    "SB3": peers.sb3_uniform,
}
# Each with the options by which it shares frames, if it has any.
FRAME_STACKS: dict[str, Factory] = {
    "fastrl": partial(peers.fastrl_prioritized, frame_stack=4),
    "cpprb": peers.cpprb_frames,
    "Tianshou": partial(
        peers.tianshou_prioritized, stack_num=4, save_only_last_obs=True, ignore_obs_next=True
    ),
    "TorchRL": peers.torchrl_prioritized,
    "SB3": peers.sb3_uniform,
}


@dataclass(frozen=True)
class Scale:
    rows: int
    atari_rows: int
    growth: tuple[int, ...]
    seconds: float
    rounds: int
    patience: float  # Seconds to wait for one measurement of memory.


FULL = Scale(2**20, 2**15, (10**4, 10**5, 10**7), seconds=1.0, rounds=5, patience=1800)
TINY = Scale(2**10, 2**8, (10**3, 10**4), seconds=0.002, rounds=1, patience=120)


def episode(observations: np.ndarray, action_size: int) -> list[Step]:
    """The steps that lead through `observations` [T + 1, N, ...], of which the last terminates."""
    rng = np.random.default_rng(0)
    length, num_envs = len(observations) - 1, observations.shape[1]
    return [
        {
            "obs": observations[t],
            "action": rng.random((num_envs, action_size), np.float32),
            "reward": rng.random(num_envs, np.float32),
            "next_obs": observations[t + 1],
            "terminated": np.full(num_envs, t == length - 1),
            "truncated": np.full(num_envs, False),
        }
        for t in range(length)
    ]


def vector_episode() -> list[Step]:
    """200 steps of 64 environments with HalfCheetah's 17 + 6 floats."""
    return episode(np.random.default_rng(1).random((201, 64, 17), np.float32), action_size=6)


def atari_episode() -> list[Step]:
    """200 steps of one environment, which starts from a stack of four equal frames."""
    frames = np.random.default_rng(2).integers(256, size=(201, 84, 84), dtype=np.uint8)
    stacks = np.maximum(np.arange(201)[:, None] + np.arange(-3, 1), 0)
    return episode(frames[stacks][:, None], action_size=1)


class FullBuffer:
    """A library's buffer, filled to its capacity, and the two calls to time."""

    def __init__(self, factory: Factory, rows: int, steps: list[Step]) -> None:
        self._peer = factory(rows, steps[0])
        self._adds = cycle([self._peer.prepare(step) for step in steps])
        for add in islice(self._adds, -(-rows // len(steps[0]["reward"]))):
            add()
        errors = np.random.default_rng(3).exponential(size=(64, peers.BATCH_SIZE))
        self._priorities = cycle(list(errors.astype(np.float32)))

    def add(self) -> None:
        next(self._adds)()

    def draw(self) -> None:
        self._peer.draw(next(self._priorities))


def race(calls: Mapping[str, Callable[[], None]], scale: Scale) -> dict[str, Figure]:
    timers = {name: partial(microseconds_per_call, calls[name], scale.seconds) for name in calls}
    return alternate(timers, scale.rounds)


def cells(figures: Mapping[str, Figure]) -> list[str]:
    best_peer = min(figure.median for name, figure in figures.items() if name != "fastrl")
    lead = best_peer / figures["fastrl"].median
    return [*(f"{figure:,.1f}" for figure in figures.values()), f"{lead:.1f}x"]


def speed_rows(factories: Mapping[str, Factory], draw: str, scale: Scale) -> Iterator[list[str]]:
    steps = vector_episode()
    buffers = {name: FullBuffer(make, scale.rows, steps) for name, make in factories.items()}
    yield [draw, *cells(race({name: buffers[name].draw for name in buffers}, scale))]
    yield ["Add 64 rows", *cells(race({name: buffers[name].add for name in buffers}, scale))]


def growth_rows(names: list[str], scale: Scale) -> Iterator[list[str]]:
    steps = vector_episode()
    for rows in scale.growth:
        draws = {name: FullBuffer(PRIORITIZED[name], rows, steps).draw for name in names}
        yield [f"{rows:,} rows", *cells(race(draws, scale))]


def sequence_rows(scale: Scale) -> Iterator[list[str]]:
    """TorchRL can keep its index of episodes for as long as nothing is added."""
    steps, rows = vector_episode(), max(scale.rows, 2**13)
    for count, length in (16, 16), (32, 64):
        cached = partial(peers.torchrl_slices, cache_values=True)
        makers = {"fastrl": peers.fastrl_sequences, "TorchRL": cached}
        buffers = {
            name: FullBuffer(partial(make, count, length), rows, steps)
            for name, make in makers.items()
        }
        draws = {name: buffer.draw for name, buffer in buffers.items()}
        yield [f"Sample {count} of {length} steps", *cells(race(draws, scale))]
        both = {name: lambda b=buffer: (b.add(), b.draw()) for name, buffer in buffers.items()}
        yield ["The same, and add 64 rows", *cells(race(both, scale))]


def report_growth_of_rss(factory: Factory, rows: int, steps: list[Step], pipe: Connection) -> None:
    FullBuffer(factory, 256, steps)  # Whatever loads or compiles on first use does so here.
    before = psutil.Process().memory_info().rss
    buffer = FullBuffer(factory, rows, steps)
    pipe.send(psutil.Process().memory_info().rss - before)
    del buffer


def bytes_per_transition(
    factory: Factory | None, rows: int, steps: list[Step], scale: Scale
) -> str:
    """Measured in a process of its own, where no memory that another buffer freed is reused."""
    if factory is None:
        return ""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=report_growth_of_rss, args=(factory, rows, steps, sender))
    process.start()
    sender.close()
    try:
        # A forked child can inherit a lock that nobody will release.
        if not receiver.poll(scale.patience):
            raise TimeoutError(f"{factory} filled no buffer in {scale.patience} s")
        resident = receiver.recv()
    finally:
        process.kill()
        process.join()
    return f"{resident / rows:,.0f}"


def memory_rows(names: list[str], scale: Scale) -> Iterator[list[str]]:
    if scale is TINY:
        # Spares each child seconds of Numba's compiling, but leaves freed memory for it to reuse.
        FullBuffer(PRIORITIZED["Tianshou"], 256, vector_episode())
    for label, factories, rows, steps in (
        ("17 + 6 floats", UNIFORM | PRIORITIZED, scale.rows, vector_episode()),
        ("Atari, stack of 4", FRAME_STACKS, scale.atari_rows, atari_episode()),
    ):
        sizes = (bytes_per_transition(factories.get(name), rows, steps, scale) for name in names)
        yield [label, *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    scale = TINY if parser.parse_args().tiny else FULL
    torch.set_num_threads(1)
    print_conditions("numpy", "cpprb", "rlox", "stable-baselines3", "tianshou", "torchrl")

    everyone = list(PRIORITIZED | UNIFORM)
    print_table(["Resident bytes per transition", *everyone], memory_rows(everyone, scale))
    for kind, factories, draw in (
        ("Prioritized", PRIORITIZED, "Sample 256 and update"),
        ("Uniform", UNIFORM, "Sample 256"),
    ):
        header = [f"{kind}, {scale.rows:,} rows, µs", *factories, "Lead"]
        print_table(header, speed_rows(factories, draw, scale))
    header = [f"Sequences, {scale.rows:,} rows, µs", "fastrl", "TorchRL", "Lead"]
    print_table(header, sequence_rows(scale))
    native = ["fastrl", "cpprb", "rlox"]
    print_table(["Sample 256 and update, µs", *native, "Lead"], growth_rows(native, scale))


if __name__ == "__main__":
    main()
