"""What async collection gains: on uneven step times, and on MuJoCo beside EnvPool alone."""

import argparse
import time
from functools import partial
from typing import Any

import gymnasium
from arena import Contender, compete
from measure import print_conditions, print_table, rates_of
from trainers import timed_ppo

from fastrl.runs.machine import usable_cores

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


def uneven_row(sleeps: bool, settings: dict[str, Any], *, tiny: bool) -> list[str]:
    workers = settings["num_envs"] if sleeps else min(usable_cores(), settings["num_envs"])
    env = partial(UnevenSteps, sleeps)
    runs = {
        mode: partial(timed_ppo, env, collect=mode, env_workers=workers, **settings)
        for mode in MODES
    }
    rates = rates_of(runs, tiny=tiny)
    return [
        f"{'Sleeping' if sleeps else 'Computing'}, {workers} workers",
        *(f"{rates[mode]:,.0f}" for mode in MODES),
        f"{rates['async'].median / rates['sync'].median:.2f}x",
    ]


def mujoco_rows(settings: dict[str, Any], *, tiny: bool) -> list[list[str]]:
    alone = Contender(
        "ppo-mujoco", "envpool_alone", settings, {"batches": 2}, threads=[usable_cores()]
    )
    runs = {"EnvPool alone, async": alone}
    for mode in MODES:
        runs[f"PPO, {mode}"] = Contender("ppo-mujoco", settings=settings | {"collect": mode})
    rates = {name: each.rate for name, each in compete(runs, 1 if tiny else 7, tiny=tiny).items()}
    ceiling = rates["EnvPool alone, async"].median
    return [[name, f"{rate:,.0f}", f"{rate.median / ceiling:.0%}"] for name, rate in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    small = {"compile": "off", "num_envs": 2, "horizon": 8, "epochs": 1, "steps": 32}
    uneven = {"num_envs": 8, "horizon": 64, "epochs": 4, "steps": 8192}

    print_conditions("torch", "envpool", "gymnasium")
    print_table(
        ["PPO on uneven steps, steps/s", *MODES, "Gain"],
        (uneven_row(sleeps, small if tiny else uneven, tiny=tiny) for sleeps in (True, False)),
    )
    print_table(
        ["HalfCheetah-v5", "Steps/s", "Of EnvPool alone"],
        mujoco_rows(small if tiny else {}, tiny=tiny),
    )


if __name__ == "__main__":
    main()
