"""Builds a batch of environments from a name or a factory."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from fastrl.envs.agents.joint import AgentView, refusal
from fastrl.envs.batch import Envs
from fastrl.envs.batched.keeper import Keeper
from fastrl.envs.gym.resets import ResetOptions
from fastrl.envs.names import EnvName, EnvSource, canonical_name, hides_a_registration, parse_name
from fastrl.envs.python_envs import PythonEnvs
from fastrl.envs.rendered import RenderedSimulator, Viewer
from fastrl.envs.simulator import Cautions, Simulator
from fastrl.errors import UsageError


def make_envs(
    source: EnvSource,
    *,
    num_envs: int,
    seed: int,
    threads: int = 1,
    workers: int = 0,
    options: Mapping[str, Any] = MappingProxyType({}),
    max_episode_steps: int | None = None,
    history: int = 1,
    info_keys: Sequence[str] = (),
    evaluation: bool = False,
    batch_size: int | None = None,
    retry_seeds: float = 0.0,
    retry_below: float | None = None,
    viewer: Viewer | None = None,
    reset_options: ResetOptions = (),
    cautions: Cautions | None = None,
    final_info: bool = True,
    keeper: Keeper | None = None,
    agents: AgentView = "none",
) -> Envs:
    """`num_envs` copies of one environment, each with its own seed.

    A batched env that takes no `num_envs` keeps its own number, which the result has.

    `threads` is the most that EnvPool may use, and `workers` the most processes to spread
    Gymnasium environments over; neither changes what happens in them. `options` go to the
    environment's constructor. With `evaluation`, an Atari episode is a whole game, unclipped.
    `batch_size` is how many steps `recv` waits for, by default one of every environment.
    `retry_seeds` and `retry_below` are those of `RetriedSeeds`. A `viewer` is shown each frame of
    the first environment. Each environment's resets get `reset_options` in turn. Batches that share
    `cautions` do not repeat each other's warnings. Without `final_info`, episodes have no `info`.
    A `keeper` holds on to a batched env, and gives the same one the next time. An env with several
    `agents` comes in its joint form, whose history is for `Seats` to keep.
    """
    # The upper limits keep a slip of the finger from exhausting memory or EnvPool's int32.
    num_envs = _checked_count("num_envs", num_envs, 1, 1_000_000)
    if batch_size is None:
        batch_size = num_envs
    batch_size = _checked_count("batch_size", batch_size, 1, num_envs)
    threads = _checked_count("threads", threads, 1, 4096)
    workers = _checked_count("workers", workers, 0, 1024)
    history = _checked_count("history", history, 1, 1024)
    if max_episode_steps is not None:
        max_episode_steps = _checked_count("max_episode_steps", max_episode_steps, 1, 2 * 10**9)
    name = canonical_name(source)
    parsed = parse_name(source) if isinstance(source, str) else cast(Any, source)
    seeds = env_seeds(seed, num_envs)
    info_keys = tuple(info_keys)
    cautions = cautions or Cautions()

    make: Callable[[], Simulator]
    if isinstance(parsed, EnvName) and parsed.kind == "envpool":
        from fastrl.envs.envpool.rendering import RenderingPool
        from fastrl.envs.envpool.settings import has_players
        from fastrl.envs.envpool.simulator import PoolSimulator  # Imports EnvPool.

        if agents == "none" and has_players(name):
            raise refusal(name)
        if workers:
            raise UsageError(
                f"{name} runs on EnvPool's threads, and --env-workers is for Gymnasium "
                f"environments; leave it out, or name Gymnasium's own version as gym:{name}"
            )
        if retry_seeds:
            raise UsageError(
                f"{name} runs on EnvPool, which ignores the seed of a reset, and --retry-seeds "
                f"needs that; leave it out, or name Gymnasium's own version as gym:{name}"
            )
        if reset_options:
            raise UsageError(
                f"{name} runs on EnvPool, whose resets take no options; leave reset_options out, "
                f"or name Gymnasium's own version as gym:{name}"
            )
        if hides_a_registration(name):
            cautions.warn(
                "hidden",
                f"{name} is EnvPool's environment, and not the one that is registered with "
                f"Gymnasium under that id. For that one, write gym:{name}.",
            )
        make = partial(
            RenderingPool if viewer else PoolSimulator,
            name,
            seeds=seeds,
            batch_size=batch_size,
            threads=threads,
            options=options,
            max_episode_steps=max_episode_steps,
            history=history,
            info_keys=info_keys,
            evaluation=evaluation,
        )
    else:
        make = PythonEnvs(
            source=parsed,
            name=name,
            seeds=seeds,
            options=dict(options),
            max_episode_steps=max_episode_steps,
            info_keys=info_keys,
            evaluation=evaluation,
            reset_options=reset_options,
            retries=(retry_seeds, retry_below) if retry_seeds else None,
            workers=0 if viewer else workers,
            batch_size=batch_size,
            renders=viewer is not None,
            cautions=cautions,
            keeper=None if viewer else keeper,
            agents=agents,
        ).maker()
    simulator = RenderedSimulator(make, name, viewer) if viewer else make()
    if simulator.batching:
        num_envs = batch_size = simulator.batching.num_envs
    if final_info:
        simulator.keep_final_info()
    return Envs(
        simulator,
        name=name,
        num_envs=num_envs,
        batch_size=batch_size,
        history=1 if simulator.spec.agents else history,
        info_keys=info_keys,
        cautions=cautions,
    )


def env_seeds(seed: int, count: int) -> list[int]:
    """Distinct int32 seeds. With the usual `seed + i`, runs 0 and 1 would share all but one."""
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise UsageError(f"seed must be a whole number, 0 or more; got {seed!r}")
    start, stride = np.random.SeedSequence(seed).generate_state(2).tolist()
    return [(start + env * (stride | 1)) % 2**31 for env in range(count)]  # Odd: no repeats.


def _checked_count(name: str, count: object, least: int, most: int) -> int:
    if not isinstance(count, numbers.Integral) or not least <= int(count) <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most:,}; got {count!r}")
    return int(count)
