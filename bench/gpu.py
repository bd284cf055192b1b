"""CUDA kernels and a SAC update beside plain PyTorch on one GPU. Needs only torch and NumPy."""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from measure import Figure, alternate, print_conditions, print_table
from torch import Tensor

from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.sac import SAC
from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from fastrl.config.base import CompileMode
from fastrl.config.continuous import SACConfig
from fastrl.cuda import find_gpu, missing
from fastrl.cuda.placement import OnDevice
from fastrl.engine import Compiler
from fastrl.spec import SOLE_KEY, BoxActions, EnvSpec, FieldSpec
from fastrl.training.batch_samplers import DeviceSampler, blank_batch

GAMMA, LAM, ALPHA, BETA, EPS = 0.99, 0.95, 0.6, 0.4, 1e-6
OBS_SIZE, ACTION_SIZE = 17, 6

Call = Callable[[], object]


def looped_gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor
) -> tuple[Tensor, Tensor]:
    """Only the recurrence is in the loop, at one launch a step."""
    advantage = reward + GAMMA * next_value * ~terminated - value
    decay = GAMMA * LAM * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t].addcmul_(decay[t], advantage[t + 1])
    return advantage, advantage + value


class CumsumReplay:
    """Stratified, prioritized replay in torch's own operations."""

    def __init__(self, columns: Mapping[str, np.ndarray], place: torch.device) -> None:
        self.columns = {name: torch.tensor(data, device=place) for name, data in columns.items()}
        self.mass = torch.ones(len(columns["reward"]), device=place)
        self.largest_mass = torch.ones((), device=place)

    def sample_and_update(self, priorities: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        size, place = len(priorities), priorities.device
        running = self.mass.cumsum(0)
        shares = torch.arange(size, device=place) + torch.rand(size, device=place)
        ids = torch.searchsorted(running, shares * (running[-1] / size))
        ids.clamp_(max=len(running) - 1)
        drawn = self.mass[ids]
        batch = {name: column[ids] for name, column in self.columns.items()}
        weight = (drawn.min() / drawn) ** BETA

        mass = (priorities + EPS) ** ALPHA
        self.mass[ids] = mass
        torch.maximum(self.largest_mass, mass.max(), out=self.largest_mass)
        return batch, weight


def gae_calls(device, horizon: int, envs: int) -> dict[str, Call]:
    from fastrl import returns
    from fastrl.cuda.returns import estimate

    names = "reward", "value", "next_value", "terminated", "truncated"
    numbers = torch.randn(3, horizon, envs, device=device.place)
    flags = torch.rand(2, horizon, envs, device=device.place) < 0.01
    steps = dict(zip(names, [*numbers, *flags], strict=True))
    ours = partial(returns.gae, **steps, gamma=GAMMA, lam=LAM)
    if device.place.type == "cpu":  # Where the public function would take the CPU's kernel.
        ours = partial(estimate, device, "gae", steps, (GAMMA, LAM))
    torch.testing.assert_close(ours(), looped_gae(**steps), rtol=1e-4, atol=1e-4)
    return {"fastrl": ours, "PyTorch": partial(looped_gae, **steps)}


def replay_calls(device, capacity: int, batch_size: int) -> dict[str, Call]:
    rng = np.random.default_rng(0)
    obs = rng.random((capacity + 1, OBS_SIZE), np.float32)
    columns = {
        "obs": obs[:-1],
        "action": rng.random((capacity, ACTION_SIZE), np.float32),
        "reward": rng.random(capacity, np.float32),
        "next_obs": obs[1:],
        "terminated": rng.random(capacity) < 0.001,
    }
    buffer = PrioritizedReplayBuffer(capacity, alpha=ALPHA, eps=EPS, device=device, seed=0)
    buffer.extend(**columns, truncated=np.zeros(capacity, bool), valid=np.ones(capacity, bool))
    batch = buffer.sample(batch_size)
    np.testing.assert_array_equal(batch.next_obs.cpu(), obs[1:][batch.id.cpu()])
    priorities = torch.rand(batch_size, device=device.place)

    def ours() -> None:
        buffer.sample(batch_size, beta=BETA, out=batch)
        buffer.update_priorities(batch.id, priorities)

    plain = CumsumReplay(columns, device.place)
    return {"fastrl": ours, "PyTorch": partial(plain.sample_and_update, priorities)}


def sac_update(device, config: SACConfig, rows: int, mode: CompileMode) -> Call:
    """What a run does for one gradient step: draw a batch and noise, and update."""
    place, rng = OnDevice(device), np.random.default_rng(0)
    bounds = {"low": (-1.0,) * ACTION_SIZE, "high": (1.0,) * ACTION_SIZE}
    spec = EnvSpec(
        fields={SOLE_KEY: FieldSpec(kind="vector", shape=(OBS_SIZE,), dtype="float32")},
        actions=BoxActions(shape=(ACTION_SIZE,), dtype="float32", **bounds),
        is_dict=False,
    )
    obs, never = rng.random((rows + 1, OBS_SIZE), np.float32), np.zeros(rows, bool)
    buffer = ReplayBuffer(rows, device=device, seed=0)
    buffer.extend(
        obs={SOLE_KEY: obs[:-1]},
        action=rng.random((rows, ACTION_SIZE), np.float32),
        reward=rng.random(rows, np.float32),
        next_obs={SOLE_KEY: obs[1:]},
        terminated=never,
        truncated=never,
    )
    sampler = DeviceSampler(config, buffer, blank_batch(spec, config), place)
    compiler = partial(Compiler(mode, place), wrapper=sampler.wrapper)
    setup = Setup(spec=spec, encoder=None, rng=rng, compile=compiler, place=place)
    return partial(sampler.feed, SAC(config, setup, sampler.transitions).update, 1, 0)


def microseconds_per_call(device, call: Call, repeats: int) -> float:
    """From an idle device until it is idle again, so both launching and running count."""
    call()
    device.mark()()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    device.mark()()
    return (time.perf_counter() - start) / repeats * 1e6


def compare(device, calls: Mapping[str, Call], repeats: int, rounds: int) -> list[str]:
    timers = {name: partial(microseconds_per_call, device, c, repeats) for name, c in calls.items()}
    times = alternate(timers, rounds)
    pairs = zip(times["PyTorch"].samples, times["fastrl"].samples, strict=True)
    speed_up = Figure([theirs / ours for theirs, ours in pairs])
    return [f"{times['fastrl']:,.1f}", f"{times['PyTorch']:,.1f}", f"{speed_up:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    tiny = parser.parse_args().tiny
    lacks = missing()
    if lacks and not tiny:
        parser.error(", and ".join(lacks))
    from fastrl.cuda.devices import Emulator

    device = Emulator() if lacks else find_gpu("cuda")
    print_conditions("numpy", "torch")
    where = "The host's emulation, whose times mean nothing"
    print(f"{where if lacks else torch.cuda.get_device_name()}. Microseconds per call.\n")

    horizon, envs, capacity, size = (16, 5, 100, 8) if tiny else (128, 4096, 2**20, 256)
    repeats, rounds = (2, 1) if tiny else (200, 7)
    workloads = {
        f"GAE, {horizon} x {envs}": gae_calls(device, horizon, envs),
        f"Sample and update {size} of {capacity:,}": replay_calls(device, capacity, size),
    }
    rows = []
    for name, calls in workloads.items():
        rows.append([name, *compare(device, calls, repeats, rounds)])
        if not lacks:
            graphs = {contender: device.capture(call) for contender, call in calls.items()}
            rows.append([f"{name}, as CUDA graphs", *compare(device, graphs, repeats, rounds)])
    config = SACConfig(batch_size=size, hidden=(size, size))
    updates = {
        "fastrl": sac_update(device, config, capacity, "off" if lacks else "jit"),
        "PyTorch": sac_update(device, config, capacity, "off"),
    }
    name = f"SAC {size} x {size}, batch {size}: one graph against the same code run eagerly"
    rows.append([name, *compare(device, updates, repeats, rounds)])
    print_table(["Work", "fastrl", "PyTorch", "PyTorch / fastrl"], rows)


if __name__ == "__main__":
    main()
