"""What a user waits for: start-up, and the seconds from launching Python to a target return.

Every run of fastrl is cold: it has empty caches and can reach no compiler. The release runs each
seed twice with a compiler, first with empty caches and then with those that this has filled.
"""

import argparse
import compileall
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import release
from measure import FIRST_SEED, Figure, held_out_seeds, print_conditions, print_table


class Race(NamedTuple):
    algo: str
    env: str
    target: float
    eval_every: int


RACES = {
    "cartpole": Race("ppo", "CartPole-v1", 475, 5_000),
    "pendulum": Race("sac", "Pendulum-v1", -200, 1_000),
    "lander": Race("ppo", "LunarLander-v3", 240, 50_000),
    "cheetah": Race("ppo", "HalfCheetah-v5", 5000, 50_000),
}
EPISODES = 20
FASTRL, SAME_ENVS = "fastrl", "fastrl on SB3's envs"
COLD, WARM = "the release, cold", "the release, warm"
SB3_OURS, SB3_ZOO = SB3 = "SB3 on fastrl's settings", "SB3 on its zoo's settings"


def run_fastrl(race: Race, seed: int, **settings: Any) -> dict[str, Any]:
    from fastrl import Callback, Run, train
    from fastrl.envs import list_envs

    list_envs()  # Imports EnvPool in the way that this fastrl does.
    imported = time.perf_counter()
    report = {}

    class NoteStart(Callback):
        def on_start(self, run: Run) -> None:
            report["start"] = time.perf_counter() - imported

    with tempfile.TemporaryDirectory() as out:
        summary = train(
            race.algo,
            race.env,
            seed=seed,
            out=out,
            target_return=race.target,
            eval_every=race.eval_every,
            eval_episodes=EPISODES,
            callbacks=[NoteStart()],
            **settings,
        ).summary
    return report | {"reached": summary["stopped_by"] == "target_return", "steps": summary["steps"]}


def preset_of(race: Race) -> dict[str, Any]:
    from fastrl.api.training import make_job

    return asdict(make_job(race.algo, race.env, None, None, None, None, {}).run_spec.config)


def run_sb3(race: Race, seed: int, **settings: Any) -> dict[str, Any]:
    from zoo import train_to

    return train_to(*race[:3], eval_every=race.eval_every, episodes=EPISODES, seed=seed, **settings)


def launch(contender: str, race: Race, seed: int, cache: Path, **settings: Any) -> dict[str, Any]:
    """An empty `cache` folder makes the start cold for torch's own cache too."""
    names = "FASTRL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"
    variables = os.environ | dict.fromkeys(names, str(cache))
    if contender == SAME_ENVS:
        race, settings = race._replace(env=f"gym:{race.env}"), settings | {"preset": race.env}
    if contender == SB3_OURS:
        settings["config"] = preset_of(race)
    if contender in (FASTRL, SAME_ENVS):
        variables |= dict.fromkeys(("PATH", "CC", "CXX"), str(cache / "nowhere"))
    python = release.PYTHON if contender in (COLD, WARM) else sys.executable
    job = json.dumps([contender, race, seed, settings])
    start = time.perf_counter()
    output = subprocess.check_output([python, __file__, "--job", job], env=variables)
    return json.loads(output.splitlines()[-1]) | {"seconds": time.perf_counter() - start}


def tiny_settings(contender: str, race: Race) -> dict[str, Any]:
    if contender in SB3 and race.algo == "ppo":
        return {"steps": 16, "n_envs": 2, "n_steps": 8, "batch_size": 16}
    return {"steps": 16, "compile": "off"} if contender in (COLD, WARM) else {"steps": 16}


def race_rows(race: Race, contenders: list[str], seeds: int, *, tiny: bool) -> list[list[str]]:
    """A seed that never reaches the target counts with all the time that it took."""
    reports: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for seed in held_out_seeds(seeds):
        with tempfile.TemporaryDirectory() as caches:
            for name in contenders:
                # Numbered, since Inductor cannot compile under a path with spaces.
                cache = Path(caches, str(contenders.index(COLD if name == WARM else name)))
                cache.mkdir(exist_ok=True)
                settings = tiny_settings(name, race) if tiny else {}
                reports[name].append(launch(name, race, seed, cache, **settings))
                # A race can take an hour, and its rows come only at its end.
                print(f"{race.env}, seed {seed}, {name}: {reports[name][-1]}", file=sys.stderr)

    def figure(name: str, key: str) -> Figure:
        return Figure([report[key] for report in reports[name]])

    def times_as_long(name: str, ours: str) -> str:
        return f"{figure(name, 'seconds').median / figure(ours, 'seconds').median:.1f}"

    return [
        [
            f"{race.algo} {race.env} to {race.target:,}" if name == FASTRL else "",
            name,
            f"{figure(name, 'seconds'):.1f}",
            times_as_long(name, SAME_ENVS) if name in SB3 else "",
            "" if name in (FASTRL, SAME_ENVS) else times_as_long(name, FASTRL),
            "" if name in SB3 else f"{figure(name, 'start'):.2f}",
            f"{figure(name, 'steps').median:,.0f}",
            f"{sum(report['reached'] for report in reports[name])} of {seeds}",
        ]
        for name in contenders
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--seeds", type=int, default=3, help=f"how many, from {FIRST_SEED} on")
    parser.add_argument("--peers", choices=["SB3", "none"], default="SB3")
    release.add_flag(parser)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        # Neither library installs JAX. It is here for SBX, and EnvPool imports it if it can.
        sys.modules["jax"] = None
        contender, race, seed, settings = json.loads(arguments.job)
        run = run_sb3 if contender in SB3 else run_fastrl
        print(json.dumps(run(Race(*race), seed, **settings)))
        return

    races = [race for name, race in RACES.items() if name in arguments.only]
    seeds = arguments.seeds
    if arguments.tiny:
        races, seeds = [race._replace(eval_every=16) for race in races], 1
    with_sb3 = arguments.peers == "SB3"
    contenders = [FASTRL, *[COLD, WARM] * arguments.release, *[SAME_ENVS, *SB3] * with_sb3]
    # pip has compiled the others' Python to bytecode, which an editable install may lack.
    compileall.compile_dir(Path(__file__).parents[1] / "fastrl", quiet=1)

    print_conditions("torch", "envpool", *["stable-baselines3"] * with_sb3)
    header = ["Race", "Contender", "Seconds to the target"]
    header += ["Times as long as fastrl on the same envs", "Times as long as fastrl on EnvPool"]
    header += ["Seconds from imports to the first step", "Steps", "Seeds that got there"]
    tables = (race_rows(race, contenders, seeds, tiny=arguments.tiny) for race in races)
    print_table(header, itertools.chain.from_iterable(tables))


if __name__ == "__main__":
    main()
