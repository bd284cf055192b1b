"""GAE from Python on one thread: fastrl beside Tianshou, Stable-Baselines3 and TorchRL.

fastrl is timed through its public function, checks and allocation included. Each peer is given the
same float32 rollout, already in its own layout, and only its innermost routine is timed.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from measure import Figure, alternate, microseconds_per_call, print_conditions, print_table
from stable_baselines3.common.buffers import RolloutBuffer
from tianshou.algorithm.algorithm_base import _gae as tianshou_gae
from torchrl.objectives.value import functional as torchrl_value

from fastrl import _core
from fastrl.returns import gae
from fastrl.spec import Array

GAMMA, LAM = 0.99, 0.95
SHAPES = [(128, 1024), (128, 64), (2048, 1)]


@dataclass(frozen=True)
class Rollout:
    """[T, N] arrays. There are no time limits, which SB3 handles outside its GAE."""

    reward: Array
    value: Array
    next_value: Array
    terminated: Array


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    to_advantage: Callable[[Any], Array]  # From the call's result to [T, N]; not timed.


def random_rollout(horizon: int, envs: int) -> Rollout:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((horizon + 1, envs), np.float32)
    reward = rng.standard_normal((horizon, envs), np.float32)
    return Rollout(reward, values[:-1].copy(), values[1:].copy(), rng.random(reward.shape) < 0.01)


def with_fastrl(steps: Rollout) -> Contender:
    truncated = np.full_like(steps.terminated, False)
    arrays = (steps.reward, steps.value, steps.next_value, steps.terminated, truncated)
    return Contender(partial(gae, *arrays, gamma=GAMMA, lam=LAM), lambda result: result[0])


def with_tianshou(steps: Rollout) -> Contender:
    """Its kernel takes one environment after another, with terminal values zeroed."""
    ends = steps.terminated.copy()
    ends[-1] = True
    arrays = (steps.value, steps.next_value * ~steps.terminated, steps.reward, ends)
    return Contender(
        partial(tianshou_gae, *(array.T.flatten() for array in arrays), GAMMA, LAM),
        lambda result: result.reshape(-1, len(ends)).T,
    )


def with_sb3(steps: Rollout) -> Contender:
    horizon, envs = steps.reward.shape
    space = gymnasium.spaces.Discrete(1)
    buffer = RolloutBuffer(horizon, space, space, "cpu", gae_lambda=LAM, gamma=GAMMA, n_envs=envs)
    buffer.rewards[:], buffer.values[:] = steps.reward, steps.value
    buffer.episode_starts[1:] = steps.terminated[:-1]
    last_value = torch.from_numpy(steps.next_value[-1])
    return Contender(
        partial(buffer.compute_returns_and_advantage, last_value, steps.terminated[-1]),
        lambda _: buffer.advantages,
    )


def with_torchrl(steps: Rollout, estimate: Callable[..., Any]) -> Contender:
    arrays = (steps.value, steps.next_value, steps.reward, steps.terminated, steps.terminated)
    tensors = (torch.from_numpy(array.T.copy())[..., None] for array in arrays)
    return Contender(
        partial(estimate, torch.tensor(GAMMA), torch.tensor(LAM), *tensors),
        lambda result: result[0][..., 0].numpy().T,
    )


SET_UPS = {
    "fastrl": with_fastrl,
    "Tianshou": with_tianshou,
    "SB3": with_sb3,
    "TorchRL loop": partial(with_torchrl, estimate=torchrl_value.generalized_advantage_estimate),
    "TorchRL vec": partial(with_torchrl, estimate=torchrl_value.vec_generalized_advantage_estimate),
}


def compare(horizon: int, envs: int, *, seconds: float, rounds: int) -> list[str]:
    steps = random_rollout(horizon, envs)
    contenders = {name: set_up(steps) for name, set_up in SET_UPS.items()}
    advantages = {name: each.to_advantage(each.call()) for name, each in contenders.items()}
    for name, advantage in advantages.items():
        np.testing.assert_allclose(advantage, advantages["fastrl"], atol=1e-4, err_msg=name)

    timers = {k: partial(microseconds_per_call, c.call, seconds) for k, c in contenders.items()}
    times = alternate(timers, rounds)
    best = min(times.keys() - {"fastrl"}, key=lambda name: times[name].median)
    pairs = zip(times[best].samples, times["fastrl"].samples, strict=True)
    speed_up = Figure([theirs / ours for theirs, ours in pairs])
    return [f"{horizon} x {envs}", *(f"{time:,.1f}" for time in times.values()), f"{speed_up:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    tiny = parser.parse_args().tiny
    shapes, seconds, rounds = ([(16, 5)], 0.01, 1) if tiny else (SHAPES, 1.0, 5)

    torch.set_num_threads(1)
    print_conditions("numpy", "tianshou", "numba", "stable-baselines3", "torchrl", "torch")
    print(f"Microseconds per call; fastrl's kernels are {_core.simd_variant()}.\n")
    print_table(
        ["T x N", *SET_UPS, "Best peer / fastrl"],
        (compare(*shape, seconds=seconds, rounds=rounds) for shape in shapes),
    )


if __name__ == "__main__":
    main()
