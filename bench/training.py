"""Training throughput beside Stable-Baselines3, SBX, rl_games and the last release."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import release
from arena import Contender, Outcome, compete, tiny_settings
from measure import print_conditions, print_table
from trainers import Workload

from fastrl.nets.precision import has_bf16
from fastrl.runs.machine import usable_cores

LABELS = {
    "ppo-small": "PPO, CartPole, 8 envs",
    "ppo-wide": "PPO, CartPole, 64 envs",
    "a2c": "A2C, CartPole",
    "ppo-mujoco": "PPO, HalfCheetah",
    "ppo-atari": "PPO, Pong",
    "dqn": "DQN, CartPole",
    "sac": "SAC, 256-wide layers",
    "td3": "TD3, 256-wide layers",
    "sac-small": "SAC, 64-wide layers",
}
NAMES = list(LABELS)
PEERS = {"SB3": "stable-baselines3", "SBX": "sbx-rl", "rl_games": "rl-games"}  # Their packages.
SAME_ENVS, BF16, RELEASE = "fastrl on SB3's envs", "fastrl in bf16", "the release"

Outcomes = dict[str, Outcome]  # By contender.
Results = dict[str, Outcomes]  # By workload.


def contenders(workload: Workload, arguments: argparse.Namespace) -> dict[str, Contender]:
    shrunk = tiny_settings(workload.name) | {"compile": "off"} if arguments.tiny else {}
    plain = Contender(workload.name, settings=shrunk)
    counts = sorted({1, 1 if arguments.tiny else usable_cores()})

    def peer(trainer: str) -> Contender:
        return replace(plain, trainer=trainer, threads=counts)

    chosen = {"fastrl": plain, SAME_ENVS: replace(plain, options={"prefix": "gym:"})}
    if arguments.bf16 and workload.name in ("sac", "td3", "ppo-atari"):
        chosen[BF16] = replace(plain, settings=shrunk | {"precision": "bf16"})
    if arguments.release:
        chosen[RELEASE] = plain.as_release()
    peers = {"SB3": peer("sb3_trainer")}
    if workload.algo != "a2c" and not workload.is_atari:
        peers["SBX"] = peer("sbx_trainer")
    if workload.name == "ppo-mujoco":
        peers["rl_games"] = peer("rl_games_trainer")
    return chosen | {name: each for name, each in peers.items() if name in arguments.peers}


def require_same_work(workload: str, outcomes: Outcomes) -> None:
    """fastrl may do a little more: rows that only reset an env fill a rollout but are no steps.

    How many such rows there are depends on the episodes, so the release may do a little more too.
    """
    updates = {name: outcome.updates_per_step for name, outcome in outcomes.items()}
    least = dict.fromkeys(PEERS, 0.999) | {RELEASE: 0.97}
    for ours, other in itertools.product(("fastrl", SAME_ENVS), updates.keys() & least):
        if (ours, other) == (SAME_ENVS, RELEASE):
            continue
        if not least[other] <= updates[ours] / updates[other] <= 1.1:
            raise SystemExit(f"{workload}: gradient steps per step differ: {updates}")


def ratio(outcomes: Outcomes, name: str, other: str) -> float:
    return outcomes[name].rate.median / outcomes[other].rate.median


def compared(peers: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of ours and a peer. rl_games steps EnvPool itself."""
    pairs = ((ours, peer) for peer in peers for ours in ("fastrl", SAME_ENVS))
    return [pair for pair in pairs if pair != (SAME_ENVS, "rl_games")]


def throughput_row(workload: str, outcomes: Outcomes, peers: Sequence[str]) -> list[str]:
    names = "fastrl", SAME_ENVS, *peers
    rates = [f"{outcomes[name].rate:,.0f}" if name in outcomes else "" for name in names]
    ratios = [
        f"{ratio(outcomes, ours, peer):.1f}" if peer in outcomes else ""
        for ours, peer in compared(peers)
    ]
    return [f"`{workload}`", *rates, *ratios, f"{outcomes['fastrl'].peak_mb:,.0f}"]


def print_beside(results: Results, name: str, other: str) -> None:
    """A table of the workloads that both ran, if there are any."""
    rows = [
        [
            f"`{workload}`",
            *(f"{outcomes[each].rate:,.0f}" for each in (name, other)),
            f"{ratio(outcomes, name, other):.2f}",
            *(f"{outcomes[each].peak_mb:,.0f}" for each in (name, other)),
        ]
        for workload, outcomes in results.items()
        if {name, other} <= outcomes.keys()
    ]
    if rows:
        print_table(["Steps/s", name, other, "Ratio", "Peak MB", "The other's peak MB"], rows)


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(7, 4.2), layout="constrained")
    axes = canvas.subplots()
    bars = {
        SAME_ENVS: (-0.2, "#d9480f", "fastrl on the same Gymnasium envs as SB3"),
        "fastrl": (0.2, "#ffc078", "fastrl on EnvPool, its default"),
    }
    for name, (offset, colour, label) in bars.items():
        ratios = [ratio(outcomes, name, "SB3") for outcomes in results.values()]
        rows = [row + offset for row in range(len(results))]
        drawn = axes.barh(rows, ratios, 0.4, color=colour, label=label)
        axes.bar_label(drawn, fmt="{:.1f}x", padding=3, fontsize=8)
    axes.axvline(1, color="#495057", lw=1, label="Stable-Baselines3 (SB3)")
    axes.set_yticks(range(len(results)), [LABELS[name] for name in results])
    axes.invert_yaxis()
    axes.set_xlabel("Training steps per second, as a multiple of SB3's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="right", bbox_to_anchor=(1, 0.55), fontsize=9)
    canvas.savefig(path, dpi=130)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument(
        "--peers", nargs="+", choices=[*PEERS, "none"], default=list(PEERS), help="default: all"
    )
    release.add_flag(parser)
    parser.add_argument(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        default=has_bf16(),
        help="also train the large networks in bf16; default: if the CPU has instructions for it",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="also draw the ratios to this image")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {NAMES}")
    arguments.peers = [peer for peer in PEERS if peer in arguments.peers]
    if arguments.chart and "SB3" not in arguments.peers:
        parser.error("--chart draws ratios to SB3; add it to --peers")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peers, rounds = arguments.peers, 1 if arguments.tiny else arguments.rounds
    print_conditions("torch", "envpool", "gymnasium", *(PEERS[peer] for peer in peers))
    results: Results = {}

    def row(name: str) -> list[str]:
        chosen = contenders(Workload.read(name), arguments)
        results[name] = compete(chosen, rounds, tiny=arguments.tiny)
        require_same_work(name, results[name])
        return throughput_row(name, results[name], peers)

    ratios = map(" / ".join, compared(peers))
    header = ["Steps/s", "fastrl", SAME_ENVS, *peers, *ratios, "Peak MB"]
    print_table(header, map(row, arguments.workloads))
    print_beside(results, BF16, "fastrl")
    print_beside(results, "fastrl", RELEASE)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
