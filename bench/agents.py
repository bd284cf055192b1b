"""Several agents: speed beside the bare envs, and what teams and game players reach."""

import argparse
import logging
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from measure import (
    FIRST_SEED,
    alternate,
    held_out_seeds,
    microseconds_per_call,
    print_conditions,
    print_table,
)
from minimax import Minimax, match, random_player
from mpe2 import simple_spread_v4

import fastrl
from fastrl.runs.machine import usable_cores

SPREAD = "py:mpe2.simple_spread_v4:parallel_env"
CONTINUOUS = {"continuous_actions": True}
GAMES = {  # With the depths of their minimax opponents.
    "TicTacToe-v1": {"perfect player": 9},
    "ConnectFour-v1": {"minimax of depth 2": 2, "minimax of depth 4": 4},
}
TINY = {"steps": 10, "num_envs": 2, "horizon": 4}


def trained(env: str, out: str, **settings: Any) -> fastrl.Run:
    logging.disable(logging.WARNING)
    settings |= {"env_option": CONTINUOUS} if env == SPREAD else {}
    return fastrl.train("ppo", env, out=out, eval_every=0, eval_episodes=2, **settings)


def bare_rate(seconds: float) -> float:
    env = simple_spread_v4.parallel_env(**CONTINUOUS)
    env.reset(seed=0)
    actions = {agent: env.action_space(agent).sample() for agent in env.agents}

    def step() -> None:
        env.step(actions)
        if not env.agents:
            env.reset()

    return 1e6 / microseconds_per_call(step, seconds)


def training_rate(steps: int, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as out:
        return trained(SPREAD, out, steps=steps, **settings).summary["steps_per_second"]


def print_speed(rounds: int, tiny: bool) -> None:
    rate = partial(training_rate, 10 if tiny else 24_000)
    contenders = {
        "The env alone, in one process": partial(bare_rate, 0.1 if tiny else 5),
        "PPO with a central critic": rate,
        "With `--no-central-critic`": partial(rate, central_critic=False),
        "With `--env-workers 2`": partial(rate, env_workers=2),
    }
    rates = alternate(dict(list(contenders.items())[:2]) if tiny else contenders, rounds)
    bare = next(iter(rates.values())).median
    rows = ([name, f"{each:,.0f}", f"{each.median / bare:.2f}"] for name, each in rates.items())
    print_table(["simple_spread", "Steps/s", "Times the env alone"], rows)


def spread_return(seed: int, settings: dict[str, Any], episodes: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = trained(SPREAD, out, seed=seed, threads=1, **settings)
        return fastrl.evaluate(run, env=SPREAD, episodes=episodes).mean_return


def print_spread(seeds: range, settings: dict[str, Any], tiny: bool) -> None:
    score = partial(spread_return, settings=settings, episodes=2 if tiny else 200)
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        returns = list(pool.map(score, seeds))
    row = [f"{statistics.median(returns):.1f}", ", ".join(f"{each:.1f}" for each in returns)]
    print_table(["Return per agent", "Median", "By seed"], [["simple_spread", *row]])


def game_rows(env: str, seed: int, settings: dict[str, Any], games: int) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as out:
        run = trained(env, out, seed=seed, **settings)
    rng = np.random.default_rng(seed)
    opponents = {"random player": random_player(rng)}
    opponents |= {name: Minimax(env, depth, rng) for name, depth in GAMES[env].items()}
    cost = [f"{run.steps:,}", f"{run.summary['wall_seconds']:,.0f}"]
    rows = []
    for name, opponent in opponents.items():
        counts = match(
            env, lambda boards, legal: run.policy.act(boards, mask=legal), opponent, games
        )
        rows.append(
            [env, str(seed), *cost, name, *(str(counts[x]) for x in ("won", "drawn", "lost"))]
        )
    return rows


def main() -> None:
    parts = "speed", "spread", *GAMES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seeds", type=int, default=3, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--steps", type=float, help="in place of the presets'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    tiny, chosen = arguments.tiny, [arguments.only] if arguments.only else parts
    seeds = held_out_seeds(1 if tiny else arguments.seeds)
    settings = TINY if tiny else {"steps": arguments.steps} if arguments.steps else {}
    print_conditions("torch", "envpool", "pettingzoo", "mpe2")
    if "speed" in chosen:
        print_speed(1 if tiny else arguments.rounds, tiny)
    if "spread" in chosen:
        print_spread(seeds, settings, tiny)
    if envs := [env for env in GAMES if env in chosen]:
        games = 2 if tiny else 1000
        rows = (
            row for env in envs for seed in seeds for row in game_rows(env, seed, settings, games)
        )
        print_table(["Game", "Seed", "Steps", "Seconds", "Against", "Won", "Drawn", "Lost"], rows)


if __name__ == "__main__":
    main()
