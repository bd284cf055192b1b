"""Training throughput beside Stable-Baselines3, SBX, rl_games and the last release."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import release
from arena import Contender, Outcome, compete, tiny_settings
from measure import print_conditions, print_table
from trainers import Workload

from fastrl.nets.precision import has_bf16
from fastrl.runs.machine import usable_cores

NAMES = "ppo-small ppo-wide a2c ppo-mujoco ppo-atari dqn sac td3 sac-small".split()  # noqa: SIM905
PEERS = {"SB3": "stable-baselines3", "SBX": "sbx-rl", "rl_games": "rl-games"}  # Their packages.
GYMNASIUM, ALONE = "on Gymnasium", "EnvPool alone"
VARIANTS = GYMNASIUM, ALONE, "prioritized"

Outcomes = dict[str, Outcome]  # By contender.
Results = dict[str, Outcomes]  # By workload.


def in_release(name: str) -> str:
    return f"{name}, in the release"


def contenders(workload: Workload, arguments: argparse.Namespace) -> dict[str, Contender]:
    shrunk = tiny_settings(workload.name) | {"compile": "off"} if arguments.tiny else {}
    plain = Contender(workload.name, settings=shrunk)
    counts = sorted({1, 1 if arguments.tiny else usable_cores()})

    def peer(trainer: str) -> Contender:
        return replace(plain, trainer=trainer, threads=counts)

    ours, theirs = {"fastrl": plain}, {"SB3": peer("sb3_trainer")}
    if not workload.is_atari:  # Gymnasium's games need wrappers, which an id cannot name.
        ours[GYMNASIUM] = replace(plain, options={"prefix": "gym:"})
    if workload.algo != "a2c" and not workload.is_atari:
        theirs["SBX"] = peer("sbx_trainer")
    if workload.name == "ppo-mujoco":
        theirs |= {"rl_games": peer("rl_games_trainer"), ALONE: peer("envpool_alone")}
    if workload.name == "sac-small":
        ours["prioritized"] = replace(plain, settings=shrunk | {"replay": "prioritized"})
    if workload.name in ("sac", "td3", "ppo-atari"):
        ours["bf16"] = replace(plain, settings=shrunk | {"precision": "bf16"})

    wanted = {"fastrl", *arguments.peers, *(VARIANTS if arguments.variants else ())}
    wanted |= {"bf16"} if arguments.bf16 else set()
    chosen = {}
    for name, contender in (ours | theirs).items():
        if name in wanted:
            chosen[name] = contender
            if arguments.release and name in ours:
                chosen[in_release(name)] = contender.as_release()
    return chosen


def require_same_work(workload: str, outcomes: Outcomes) -> None:
    """fastrl may do a little more: rows that only reset an env fill a rollout but are no steps.

    How many such rows there are depends on the episodes, so the release may do a little more too.
    """
    updates = {name: outcome.updates_per_step for name, outcome in outcomes.items()}
    least = dict.fromkeys(PEERS, 0.999) | {in_release("fastrl"): 0.97}
    for other in updates.keys() & least:
        if not least[other] <= updates["fastrl"] / updates[other] <= 1.1:
            raise SystemExit(f"{workload}: gradient steps per step differ: {updates}")


def ratio(outcomes: Outcomes, name: str, other: str) -> float:
    return outcomes[name].rate.median / outcomes[other].rate.median


def throughput_row(workload: str, outcomes: Outcomes, columns: Sequence[str]) -> list[str]:
    """After the rates come the ratios to SB3 and to the best peer, if `columns` has those."""
    cells = [f"{outcomes[name].rate:,.0f}" if name in outcomes else "" for name in columns]
    leads = {peer: ratio(outcomes, "fastrl", peer) for peer in PEERS if peer in outcomes}
    if "SB3" in columns:
        cells.append(f"{leads['SB3']:.1f}")
    if set(columns) & (PEERS.keys() - {"SB3"}):
        cells.append(f"{min(leads.values()):.1f}" if leads else "")
    return [f"`{workload}`", *cells]


def variant_rows(results: Results) -> list[list[str]]:
    return [
        [
            f"`{workload}`, {name}",
            f"{outcomes[name].rate:,.0f}",
            f"{ratio(outcomes, name, 'fastrl'):.2f}",
        ]
        for workload, outcomes in results.items()
        for name in (ALONE, "prioritized", "bf16")
        if name in outcomes
    ]


def release_rows(results: Results) -> list[list[str]]:
    return [
        [
            f"`{workload}`" + ("" if name == "fastrl" else f", {name}"),
            f"{ours.rate:,.0f}",
            f"{theirs.rate:,.0f}",
            f"{ours.rate.median / theirs.rate.median:.2f}",
            f"{ours.peak_mb:,.0f}",
            f"{theirs.peak_mb:,.0f}",
        ]
        for workload, outcomes in results.items()
        for name, ours in outcomes.items()
        if (theirs := outcomes.get(in_release(name)))
    ]


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(7, 4.6), layout="constrained")
    axes = canvas.subplots()
    colours = {"fastrl": "#d9480f", "on Gymnasium": "#ffc078", "SBX": "#748ffc", "SB3": "#adb5bd"}
    ran = [name for name in colours if any(name in outcomes for outcomes in results.values())]
    height = 0.87 / len(ran)
    for place, name in enumerate(ran):
        bars = {
            row + (place - (len(ran) - 1) / 2) * height: ratio(outcomes, name, "SB3")
            for row, outcomes in enumerate(results.values())
            if name in outcomes
        }
        label = name.replace("on ", "fastrl on ")
        drawn = axes.barh(list(bars), list(bars.values()), height, color=colours[name], label=label)
        if name == "fastrl":
            axes.bar_label(drawn, fmt="{:.1f}x", padding=3)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("Steps per second, as a multiple of Stable-Baselines3's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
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
    parser.add_argument(
        "--no-variants", dest="variants", action="store_false", help=f"skip {', '.join(VARIANTS)}"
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
    columns = ["fastrl", *[GYMNASIUM] * arguments.variants, *peers]
    results: Results = {}

    def row(name: str) -> list[str]:
        chosen = contenders(Workload.read(name), arguments)
        results[name] = compete(chosen, rounds, tiny=arguments.tiny)
        require_same_work(name, results[name])
        return throughput_row(name, results[name], columns)

    header = ["Steps/s", *(f"fastrl {name}" if name == GYMNASIUM else name for name in columns)]
    header += ["Times SB3"] if "SB3" in peers else []
    header += ["Times the best"] if set(peers) - {"SB3"} else []
    print_table(header, map(row, arguments.workloads))
    if variants := variant_rows(results):
        print_table(["Variant", "Steps/s", "Times fastrl above"], variants)
    if arguments.release:
        header = ["Steps/s", "fastrl", "The release", "Times the release"]
        print_table([*header, "Peak MB", "The release's peak MB"], release_rows(results))
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
