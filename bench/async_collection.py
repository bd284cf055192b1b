"""What async collection gains: on uneven step times, and on MuJoCo beside EnvPool alone."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import envpool
import gymnasium
import numpy as np
from measure import alternate, print_conditions, print_table

import fastrl
from fastrl.config.recipe import read_config_file
from fastrl.runs.machine import usable_cores

MUJOCO = Path(__file__).parent / "workloads" / "ppo-mujoco.toml"
MODES = "sync", "async"


class UnevenSteps(gymnasium.Wrapper):
    """CartPole, with log-normal step times: the median is 1 ms, and one in ten takes over 3.6."""

    def __init__(self, sleeps: bool) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self.sleeps = sleeps

    def step(self, action: Any) -> Any:
        seconds = 1e-3 * self.np_random.lognormal()
        if self.sleeps:
            time.sleep(seconds)
        else:
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        return super().step(action)


def steps_per_second(algo: str, env: Any, **settings: Any) -> float:
    quiet = {"eval_every": 0, "eval_episodes": 1, "checkpoint_every": 0, "log_every": 10**9}
    with tempfile.TemporaryDirectory() as out:
        run = fastrl.train(algo, env, out=out, preset="none", **quiet, **settings)
    return run.summary["steps_per_second"]


def envpool_alone(env: str, num_envs: int, steps: int) -> float:
    """Async on every core, half the environments at a time, with random actions."""
    batch = num_envs // 2
    pool = envpool.make_gymnasium(
        env, num_envs=num_envs, batch_size=batch, num_threads=usable_cores()
    )
    shape = steps // batch, batch, *pool.action_space.shape
    actions = np.random.default_rng(0).standard_normal(shape).clip(-1, 1)
    pool.async_reset()
    start = time.perf_counter()
    for action in actions:
        pool.send(action, pool.recv()[-1]["env_id"])
    return len(actions) * batch / (time.perf_counter() - start)


def uneven_row(sleeps: bool, rounds: int, settings: dict[str, Any]) -> list[str]:
    workers = settings["num_envs"] if sleeps else min(usable_cores(), settings["num_envs"])
    env = partial(UnevenSteps, sleeps)
    train = partial(steps_per_second, "ppo", env, env_workers=workers, **settings)
    rates = alternate({mode: partial(train, collect=mode) for mode in MODES}, rounds)
    return [
        f"{'Sleeping' if sleeps else 'Computing'}, {workers} workers",
        *(f"{rates[mode]:,.0f}" for mode in MODES),
        f"{rates['async'].median / rates['sync'].median:.2f}x",
    ]


def mujoco_rows(rounds: int, settings: dict[str, Any]) -> list[list[str]]:
    file = read_config_file(MUJOCO)
    assert file.env
    settings = file.settings | settings
    alone = partial(envpool_alone, file.env, settings["num_envs"], settings["steps"])
    train = partial(steps_per_second, "ppo", file.env, **settings)
    contenders = {f"PPO, {mode}": partial(train, collect=mode) for mode in MODES}
    rates = alternate({"EnvPool alone, async": alone, **contenders}, rounds)
    ceiling = rates["EnvPool alone, async"].median
    return [[name, f"{rate:,.0f}", f"{rate.median / ceiling:.0%}"] for name, rate in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    rounds = 1 if tiny else 3
    small = {"compile": "off", "num_envs": 2, "horizon": 8, "epochs": 1, "steps": 32}
    uneven = {"num_envs": 8, "horizon": 64, "epochs": 4, "steps": 2000}

    print_conditions("torch", "envpool", "gymnasium")
    print_table(
        ["PPO on uneven steps, steps/s", *MODES, "Gain"],
        (uneven_row(sleeps, rounds, small if tiny else uneven) for sleeps in (True, False)),
    )
    print_table(
        ["HalfCheetah-v5", "Steps/s", "Of EnvPool alone"],
        mujoco_rows(rounds, small if tiny else {}),
    )


if __name__ == "__main__":
    main()
