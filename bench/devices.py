"""Training throughput on a GPU, beside the same machine's CPU and Stable-Baselines3 on that GPU."""

import argparse
from dataclasses import replace

import torch
from arena import Contender, compete, tiny_settings
from measure import print_conditions, print_table
from trainers import Workload
from training import ratio

from fastrl.cuda import missing

# The steps of a run on the GPU. Each run starts Inductor anew, so few long ones save time.
GPU_STEPS = {"sac": 8_000, "ppo-mujoco": 500_000, "ppo-atari": 70_000}
GPU, ASYNC, CPU = "GPU", "GPU, async", "CPU"
SAME_ENVS, SB3 = "GPU, on SB3's envs", "SB3 on the GPU"
COLUMNS = GPU, ASYNC, CPU, SAME_ENVS, SB3
RATIOS = (GPU, CPU), (GPU, SB3), (SAME_ENVS, SB3)


def contenders(name: str, *, tiny: bool) -> dict[str, Contender]:
    shrunk = tiny_settings(name) | {"compile": "off", "device": "cpu"} if tiny else {}
    there = {"device": "cuda", "steps": GPU_STEPS[name]} | shrunk
    on_gpu = Contender(name, settings=there)
    chosen = {
        GPU: on_gpu,
        CPU: Contender(name, settings=shrunk),
        SAME_ENVS: replace(on_gpu, options={"prefix": "gym:"}),
        SB3: Contender(name, "sb3_trainer", {"device": "cuda"} | shrunk, threads=[1]),
    }
    if Workload.read(name).is_atari:
        chosen[ASYNC] = replace(on_gpu, settings=there | {"collect": "async"})
    return chosen


def row_of(name: str, rounds: int, *, tiny: bool) -> list[str]:
    outcomes = compete(contenders(name, tiny=tiny), rounds, tiny=tiny)
    rates = [f"{outcomes[each].rate:,.0f}" if each in outcomes else "" for each in COLUMNS]
    leads = [ratio(outcomes, ours, other) for ours, other in RATIOS]
    return [f"`{name}`", *rates, *(f"{lead:.1f}" for lead in leads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(GPU_STEPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check the script, on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - GPU_STEPS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(GPU_STEPS)}")
    if not (tiny := arguments.tiny) and (lacks := missing()):
        parser.error(", and ".join(lacks))

    print_conditions("torch", "envpool", "stable-baselines3")
    print("No GPU is used.\n" if tiny else f"{torch.cuda.get_device_name()}\n")
    names = arguments.workloads or (["sac"] if tiny else GPU_STEPS)
    rows = (row_of(name, 1 if tiny else arguments.rounds, tiny=tiny) for name in names)
    print_table(["Steps/s", *COLUMNS, *map(" / ".join, RATIOS)], rows)


if __name__ == "__main__":
    main()
