"""The shipped families of tasks, after those of Finn et al. 2017."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from fastrl.envs.envpool.simulator import PoolSimulator
from fastrl.envs.gym.factories import GymEnv
from fastrl.envs.simulator import Outcome, Simulator
from fastrl.errors import UsageError
from fastrl.meta.tasks import Family, Tasks
from fastrl.spec import Array

_CONTROL_COST = 0.05


def _as_numbers(task: Any, shape: tuple[int, ...], meaning: str) -> Array:
    try:
        numbers = np.asarray(task, float)
        if numbers.shape == shape and (np.abs(numbers) <= 1e6).all():
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"a task of this family is {meaning}, not {task!r}")


class _Point(gymnasium.Env[Array, Array]):
    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(-0.1, 0.1, (2,), np.float32)

    def __init__(self, goal: Array) -> None:
        self._goal = goal.tolist()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        self._position = np.zeros(2, np.float32)
        return self._position, {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Any]:
        self._position = self._position + action
        return self._position, -math.dist(self._position.tolist(), self._goal), False, False, {}


class PointNavigation(Tasks):
    """A point leaves the origin for a goal that it cannot see, and pays its distance from it."""

    _default_limit = 20
    _is_random = False

    def sample(self, rng: np.random.Generator) -> Any:
        return rng.uniform(-0.5, 0.5, 2)

    def make_env(self, task: Any) -> GymEnv:
        return _Point(_as_numbers(task, (2,), "a goal, (x, y)"))


class _CheetahPool(PoolSimulator):
    """One pool for all tasks, which differ only in what they pay for each env's velocity."""

    def __init__(self, pay: Callable[[Array], Array], seeds: list[int], family: Family) -> None:
        super().__init__(
            "HalfCheetah-v5",
            seeds=seeds,
            batch_size=len(seeds),
            threads=family.threads,
            options={},
            max_episode_steps=family.limit,
            history=1,
            info_keys=("x_velocity", "reward_ctrl"),
            evaluation=False,
        )
        self._pay = pay
        self._cost_scale = _CONTROL_COST / self._config["ctrl_cost_weight"]

    def recv(self) -> Outcome:
        outcome = super().recv()
        velocity, control = outcome.info.values()
        reward = self._pay(velocity) + self._cost_scale * control
        return replace(outcome, reward=reward.astype(np.float32), info={})


class _HalfCheetah(Tasks):
    _default_limit = 100
    meaning: str

    def reward(self, velocity: Array, task: Array) -> Array:
        raise NotImplementedError

    def _simulator(self, tasks: Sequence[Any], seeds: list[int], family: Family) -> Simulator:
        numbers = np.array([_as_numbers(task, (), self.meaning) for task in tasks])
        return _CheetahPool(lambda velocity: self.reward(velocity, numbers), seeds, family)


class HalfCheetahDirection(_HalfCheetah):
    meaning = "a direction, 1 or -1"

    def sample(self, rng: np.random.Generator) -> Any:
        return float(rng.choice([-1, 1]))

    def reward(self, velocity: Array, task: Array) -> Array:
        return task * velocity


class HalfCheetahVelocity(_HalfCheetah):
    meaning = "a velocity, as one number"

    def sample(self, rng: np.random.Generator) -> Any:
        return rng.uniform(0, 2)

    def reward(self, velocity: Array, task: Array) -> Array:
        return -np.abs(velocity - task)
