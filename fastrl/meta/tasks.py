"""Families of tasks, and a batch of environments that holds several tasks at once."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from fastrl.envs.batch import Envs
from fastrl.envs.gym.factories import GymEnv, call_factory, cannot_start, check_options
from fastrl.envs.gym.group import GymGroup
from fastrl.envs.gym.own_streams import seeded_globals
from fastrl.envs.make import env_seeds
from fastrl.envs.names import TASK_FAMILIES, EnvSource, canonical_name
from fastrl.envs.simulator import Cautions, Simulator
from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import import_function


class Tasks:
    """A family of tasks with the same spaces. Override `sample` and `make_env`.

    A task is any picklable value, such as a goal.
    """

    _default_limit: int | None = None  # For shipped families, whose envs have no time limit.
    _is_random = True  # Whether its envs might draw random numbers.

    def sample(self, rng: np.random.Generator) -> Any:
        """Draws a task to train on.

        Args:
            rng: The NumPy generator. Use no other source of randomness.

        Returns:
            The task.
        """
        raise NotImplementedError(f"{type(self).__name__} must override sample(rng)")

    def sample_held_out(self, rng: np.random.Generator) -> Any:
        """Draws a task to evaluate on. By default it calls `sample`.

        Args:
            rng: The NumPy generator. Use no other source of randomness.

        Returns:
            The task.
        """
        return self.sample(rng)

    def make_env(self, task: Any) -> GymEnv:
        """Creates the env for a task.

        Args:
            task: A task from `sample` or `sample_held_out`.

        Returns:
            A new `gymnasium.Env`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override make_env(task)")

    def _simulator(self, tasks: Sequence[Any], seeds: list[int], family: "Family") -> Simulator:
        """An environment for each of `tasks`. Shipped families may have a quicker way."""
        made = (call_factory(partial(self.make_env, task), {}, family.limit) for task in tasks)
        return GymGroup(
            partial(next, made),
            name=family.name,
            seeds=seeds,
            info_keys=(),
            cautions=family.cautions,
            is_random=self._is_random,
        )


class Family:
    """Opens a run's `Tasks`, and turns the faults of the user's code into messages."""

    def __init__(
        self,
        source: EnvSource,
        *,
        options: Mapping[str, Any],
        max_episode_steps: int | None = None,
        history: int = 1,
        threads: int = 1,
    ) -> None:
        self.name = canonical_name(source)
        self._history, self.threads, self.cautions = history, threads, Cautions()
        make = _find(source) if isinstance(source, str) else source
        if not callable(make):
            raise UsageError(f"maml needs a family of tasks, and {self.name} is a batched env")
        check_options(make, options)
        # Training and evaluation each make the family, and must get the same one.
        with _explained(f"cannot start {self.name}"), seeded_globals(0):
            tasks = make(**options)
        if not isinstance(tasks, Tasks):
            raise UsageError(
                f"maml needs a family of tasks, and {self.name} gives a {type(tasks).__name__}; "
                "name a subclass of fastrl.Tasks, or a function that returns one"
            )
        self._tasks, self.limit = tasks, max_episode_steps or tasks._default_limit
        with self.open(self.sample(np.random.default_rng(0), 1), [0], copies=1) as envs:
            self.spec = envs.spec
        if envs.episode_limit is None:
            raise UsageError(
                f"maml plays whole episodes, and {self.name} has no known time limit; "
                "--max-episode-steps sets one"
            )
        self.episode_limit = envs.episode_limit

    def sample(self, rng: np.random.Generator, count: int, *, held_out: bool = False) -> list[Any]:
        draw = self._tasks.sample_held_out if held_out else self._tasks.sample
        seed = int(copy.deepcopy(rng).integers(2**31))  # A copy leaves all of `rng` to the tasks.
        with _explained(f"cannot draw a task of {self.name}"), seeded_globals(seed):
            return [draw(rng) for _ in range(count)]

    def open(self, tasks: Sequence[Any], seeds: Sequence[int], *, copies: int) -> Envs:
        """`copies` environments of each task in turn, whose course that task's seed decides."""
        simulator = self._tasks._simulator(
            [task for task in tasks for _ in range(copies)],
            [own for seed in seeds for own in env_seeds(seed, copies)],
            self,
        )
        count = len(tasks) * copies
        return Envs(
            simulator,
            name=self.name,
            num_envs=count,
            batch_size=count,
            history=self._history,
            cautions=self.cautions,
        )


def _find(name: str) -> Callable[..., Any]:
    if name in TASK_FAMILIES:
        from fastrl.meta import families  # Which imports EnvPool, and this module.

        return getattr(families, name.removesuffix("-v0"))
    if not name.startswith("py:"):
        known = unknown_name("family of tasks", name, TASK_FAMILIES)
        raise UsageError(f"{known} (your own is py:module:name)")
    return import_function(name.removeprefix("py:"), "family of tasks")


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise cannot_start(what, error) from error
