"""How many threads torch gets."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastrl.config.base import RunConfig
from fastrl.runs.machine import usable_cores
from fastrl.spec import EnvSpec

# In one forward pass over a batch. With less to do, waking a thread costs more than it saves.
_MULTIPLICATIONS_PER_THREAD = 2_000_000


def learner_threads(config: RunConfig, spec: EnvSpec) -> int:
    if config.threads is not None:
        return config.threads
    if spec.keys_of("image"):
        return usable_cores()
    widths = [sum(spec.size_of(key) for key in spec.fields), *config.hidden]
    work = config.rows_per_update * sum(a * b for a, b in itertools.pairwise(widths))
    return max(1, min(work // _MULTIPLICATIONS_PER_THREAD, usable_cores()))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
