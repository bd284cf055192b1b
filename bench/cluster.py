"""What a Ray worker delivers beside collecting in the learner's process, and what that costs."""

import argparse
import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from measure import LEAST_SECONDS, Figure, alternate, print_conditions, print_table

from fastrl.api.training import make_job
from fastrl.distributed.ray.connection import connected
from fastrl.launch import open_loop

ENV = "HalfCheetah-v4"
# A worker sends 4,096 steps at a time for PPO and 512 for SAC, which updates once in 16 steps.
WORKLOADS: dict[str, dict[str, Any]] = {
    "ppo": {"num_envs": 64, "horizon": 64, "minibatch_size": 512, "epochs": 5},
    "sac": {"num_envs": 16, "train_every": 16, "learning_starts": 0},
}
SHARED = {"threads": 1, "env_threads": 1, "normalize_obs": True, "steps": 10**9, "device": "cpu"}


def loop_of(closing: ExitStack, algo: str, **more: Any) -> Any:
    job = make_job(algo, ENV, None, "none", None, None, SHARED | WORKLOADS[algo] | more)
    return closing.enter_context(open_loop(job))


def collect_of(loop: Any) -> Callable[[], object]:
    """Into the learner's rollout or replay buffer, with no update."""
    return partial(loop.collector.collect, loop.buffer if loop.buffer is not None else loop.rollout)


def steps_per_second(loop: Any, seconds: float, learner_seconds: list[float]) -> float:
    """Also notes the CPU time per step of the learner's process, over all its threads."""
    collect = collect_of(loop)
    warm = loop.env_steps + 2048  # Uses up what a worker has collected ahead.
    while loop.env_steps < warm:
        collect()
    first, start, cpu = loop.env_steps, time.perf_counter(), time.process_time()
    while time.perf_counter() - start < seconds:
        collect()
    steps = loop.env_steps - first
    learner_seconds.append((time.process_time() - cpu) / steps)
    return steps / (time.perf_counter() - start)


def bytes_per_step(loop: Any) -> tuple[float, float]:
    """To the learner and from it, pickled as Ray does."""
    collector = loop.collector
    request = (collector._weights.pack(), *(() if loop.buffer is None else (0, 0)))
    part = collector.pool.gather([request])[0]
    up, down = (len(pickle.dumps(each, protocol=5)) / part.report.steps for each in (part, request))
    return up, down


def update_seconds_per_step(loop: Any, seconds: float) -> float:
    loop.advance()
    first, before, start = (
        loop.env_steps,
        loop.collector.stopwatch.seconds["update"],
        time.perf_counter(),
    )
    loop.collector.stopwatch.skip()
    while time.perf_counter() - start < seconds:
        loop.advance()
    return (loop.collector.stopwatch.seconds["update"] - before) / (loop.env_steps - first)


def measure(algo: str, seconds: float, rounds: int, compile: str) -> dict[str, str]:
    with ExitStack() as closing:
        local = loop_of(closing, algo, compile=compile)
        remote = loop_of(closing, algo, compile=compile, workers=1)
        sent, returned = bytes_per_step(remote)
        intakes: list[float] = []
        update = update_seconds_per_step(local, seconds)
        contenders = {
            "local": partial(steps_per_second, local, seconds, []),
            "remote": partial(steps_per_second, remote, seconds, intakes),
        }
        rates = alternate(contenders, rounds)
    intake, delivered = Figure([1e6 * each for each in intakes]), rates["remote"].median
    by_receiving = 1e6 / intake.median / delivered
    by_learning = 1 / (intake.median / 1e6 + update) / delivered
    by_link = 1.25e9 / max(sent, returned) / delivered
    return {
        "Collecting in the learner's process, steps/s": f"{rates['local']:,.0f}",
        "Collecting on one worker, steps/s": f"{rates['remote']:,.0f}",
        "Worker / learner's process": f"{delivered / rates['local'].median:.0%}",
        "Bytes per step, sent to the learner": f"{sent:,.0f}",
        "Bytes per step, of weights sent to the worker": f"{returned:,.0f}",
        "Learner's CPU time per step to receive data, µs": f"{intake:.2f}",
        "Learner's CPU time per step to update, µs": f"{1e6 * update:.1f}",
        "Estimate: workers that one learner core can receive from": f"{by_receiving:,.0f}",
        "Estimate: the same, if that core also updates": f"{by_learning:.1f}",
        "Estimate: workers that a 10 Gbit/s link can carry": f"{by_link:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    sizes = (0.05, 1, "off") if parser.parse_args().tiny else (LEAST_SECONDS, 3, "auto")
    print_conditions("ray", "envpool", "torch")
    with connected(None, cpus=1):
        columns = {algo: measure(algo, *sizes) for algo in WORKLOADS}
    rows = ([name, *(each[name] for each in columns.values())] for name in columns["ppo"])
    print_table([ENV, *columns], rows)


if __name__ == "__main__":
    main()
