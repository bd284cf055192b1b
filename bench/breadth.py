"""Trains PPO briefly on one environment of each of EnvPool's families."""

import argparse
import subprocess
import sys
import tempfile

from measure import print_conditions, print_table

from fastrl.envs import env_family, list_envs

EXAMPLES = [
    *("CartPole-v1", "Pong-v5", "CarRacing-v3", "gfootball/academy_empty_goal_close-v1"),
    *("HighwayFast-v0", "Snake-v1", "MiniGrid-DoorKey-5x5-v0", "CheetahRun-v1", "Ant-v5"),
    *("MetaWorld/Reach-v3", "myoElbowPose1D6MRandom-v0", "Go1JoystickFlatTerrain-v1"),
    *("FetchPush-v4", "Play2048-v1", "TicTacToe-v1", "CoinrunEasy-v0", "FrozenLake-v1"),
    *("D1Basic-v1", "IntersectionMultiAgent-v0"),
    # These came after EnvPool 1.2.5.
    *("Breakout-MinAtar", "Craftax-Classic-Symbolic-v1", "DmcCmuHumanoidRunGaps-v1"),
    *("MarlGrid-1AgentCluttered15x15-v0", "MPE2/SimpleSpread-v3", "Mjlab-Cartpole-Balance"),
    *("PettingZoo/SISL/Pursuit-v5", "SafetyPointGoal1-v0", "XLand-MiniGrid-R1-9x9"),
    "deep-sea-treasure-v0",
]
BRIEFLY = "--steps 256 --num-envs 2 --horizon 64 --epochs 1 --max-episode-steps 40 --compile off"
FAILS = "Fails"


def outcome(env: str) -> str:
    """In a process and a folder of its own, since some simulators crash or leave files."""
    command = [sys.executable, "-m", "fastrl", "train", "ppo", env, *BRIEFLY.split()]
    command += ["--eval-every", "0", "--eval-episodes", "2"]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode not in (0, 2):
        print(result.stderr, file=sys.stderr)
        return FAILS
    reason = result.stderr.rpartition("fastrl: ")[2].strip()
    return f"Refused: {reason}" if result.returncode else "Trains"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    tiny, known = parser.parse_args().tiny, list_envs()["envpool"]
    envs = [env for env in EXAMPLES if env in known]
    if missing := {*map(env_family, known)} - {*map(env_family, envs)}:
        raise SystemExit(f"these families have no example: {sorted(missing)}")
    print_conditions("envpool")
    outcomes = {env: outcome(env) for env in (envs[:1] if tiny else sorted(envs, key=env_family))}
    rows = ([env_family(env), f"`{env}`", each] for env, each in outcomes.items())
    print_table(["Family", "Example", "Outcome"], rows)
    if FAILS in outcomes.values():
        raise SystemExit("an env neither trains nor is refused")


if __name__ == "__main__":
    main()
