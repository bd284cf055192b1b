"""What a user waits for: start-up, and the seconds from launching Python to a target return."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any, NamedTuple

from measure import alternate, print_conditions, print_table


class Race(NamedTuple):
    algo: str
    env: str
    target: float
    max_steps: int
    eval_every: int


RACES = {
    "cartpole": Race("ppo", "CartPole-v1", 475, 96_000, 5_000),
    "pendulum": Race("sac", "Pendulum-v1", -200, 15_000, 1_000),
}
EPISODES = 20


def run_fastrl(race: Race, seed: int, **settings: Any) -> dict[str, Any]:
    import envpool  # noqa: F401
    import torch  # noqa: F401

    imported = time.perf_counter()
    import fastrl

    report = {"reached": False}

    class StopAtTarget(fastrl.Callback):
        def on_start(self, run: fastrl.Run) -> None:
            report["start"] = time.perf_counter() - imported

        def on_evaluation(self, run: fastrl.Run, evaluation: fastrl.Evaluation) -> None:
            if evaluation.mean_return >= race.target:
                report["reached"] = True
                run.stop()

    with tempfile.TemporaryDirectory() as out:
        fastrl.train(
            race.algo,
            race.env,
            seed=seed,
            out=out,
            steps=race.max_steps,
            eval_every=race.eval_every,
            eval_episodes=EPISODES,
            callbacks=[StopAtTarget()],
            **settings,
        )
    return report


def run_sb3(race: Race, seed: int) -> dict[str, Any]:
    """With the settings of its zoo, on one thread, which is its fastest at these sizes."""
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    if race.algo == "ppo":
        model = PPO(
            "MlpPolicy",
            make_vec_env(race.env, 8),
            n_steps=32,
            batch_size=256,
            n_epochs=20,
            gamma=0.98,
            gae_lambda=0.8,
            learning_rate=lambda left: 1e-3 * left,
            clip_range=lambda left: 0.2 * left,
            seed=seed,
        )
    else:
        model = SAC("MlpPolicy", make_vec_env(race.env, 1), learning_rate=1e-3, seed=seed)
    evaluator = EvalCallback(
        make_vec_env(race.env, EPISODES, seed=1000 + seed),
        StopTrainingOnRewardThreshold(race.target),
        n_eval_episodes=EPISODES,
        eval_freq=race.eval_every // model.n_envs,
        verbose=0,
    )
    model.learn(race.max_steps, evaluator)
    return {"reached": bool(evaluator.best_mean_reward >= race.target)}


def launch(library: str, race: Race, seed: int, cache: str, **settings: Any) -> dict[str, Any]:
    """An empty `cache` folder makes the start cold for torch's own cache too."""
    job = json.dumps([library, race, seed, settings])
    variables = os.environ | {
        "FASTRL_CACHE_DIR": cache,
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TMPDIR": cache,
    }
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, "--job", job], env=variables)
    return json.loads(output.splitlines()[-1]) | {"seconds": time.perf_counter() - start}


def race_row(race: Race, seeds: int, **settings: Any) -> list[str]:
    """A seed that never reaches the target counts with all the time that it took."""
    reports: dict[str, list[dict[str, Any]]] = {"fastrl": [], "SB3": []}
    with tempfile.TemporaryDirectory() as cache:
        cold = launch("fastrl", race, 0, cache, **settings)

        def next_seed(library: str, **settings: Any) -> float:
            reports[library].append(launch(library, race, len(reports[library]), cache, **settings))
            return reports[library][-1]["seconds"]

        runs = {
            "fastrl": partial(next_seed, "fastrl", **settings),
            "SB3": partial(next_seed, "SB3"),
        }
        seconds = alternate(runs, seeds)
    misses = [sum(not report["reached"] for report in each) for each in reports.values()]
    return [
        f"{race.algo} {race.env} to {race.target}",
        f"{statistics.median(report['start'] for report in reports['fastrl']):.1f}",
        f"{cold['start']:.1f}",
        f"{seconds['fastrl']:.1f}",
        f"{cold['seconds']:.1f}",
        f"{seconds['SB3']:.1f}",
        "{} and {} of {}".format(*misses, seeds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RACES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        library, race, seed, settings = json.loads(arguments.job)
        run = run_fastrl if library == "fastrl" else run_sb3
        print(json.dumps(run(Race(*race), seed, **settings)))
        return

    races = [race for name, race in RACES.items() if arguments.only in (None, name)]
    if arguments.tiny:
        rows = (race_row(r._replace(max_steps=16, eval_every=8), 1, compile="off") for r in races)
    else:
        rows = (race_row(race, arguments.seeds) for race in races)
    print_conditions("torch", "envpool", "stable-baselines3")
    header = ["Seconds", "Warm start", "Cold start", "fastrl, warm", "fastrl, cold", "SB3"]
    print_table([*header, "Seeds that missed"], rows)


if __name__ == "__main__":
    main()
