"""The distance to the hardware: shares of the cores' peak and of a bare env, and RLtools' speed."""

import argparse
import logging
from collections.abc import Iterator
from importlib.util import find_spec

import programs
from arena import Contender, compete, tiny_settings
from measure import Figure, print_conditions, print_table
from torch.utils.flop_counter import FlopCounterMode
from trainers import Workload, fastrl_trainer
from training import NAMES

from fastrl.config.off_policy import OffPolicyConfig
from fastrl.runs.machine import usable_cores


def operations_per_update(workload: Workload) -> float:
    """Those of matmuls and convolutions, as torch counts them in a short eager run."""
    config = workload.config
    steps = config.learning_starts + 200 if isinstance(config, OffPolicyConfig) else 1
    with FlopCounterMode(display=False) as counter:
        result = fastrl_trainer(workload.with_settings(steps=steps, compile="off"), None)()
    return counter.get_total_flops() / result.gradient_steps


def share_rows(names: list[str], peak: float, rounds: int, tiny: bool) -> Iterator[list[str]]:
    for name in names:
        settings = tiny_settings(name) if tiny else {}
        each = operations_per_update(Workload.read(name).with_settings(**settings))
        (ours,) = compete({name: Contender(name, settings=settings)}, rounds, tiny=tiny).values()
        rate = Figure([steps * ours.updates_per_step * each / 1e9 for steps in ours.rate.samples])
        yield [f"`{name}`", f"{each / 1e6:,.1f}", f"{rate:.1f}", f"{rate.median / peak:.0%}"]


def bare_env_row(name: str, rounds: int, tiny: bool) -> list[str]:
    settings = tiny_settings(name) if tiny else {}
    contenders = {
        "ours": Contender(name, settings=settings, options={"prefix": "gym:"}),
        "bare": Contender(name, "gymnasium_alone", settings),
    }
    ours, bare = (each.rate for each in compete(contenders, rounds, tiny=tiny).values())
    return [f"`{name}`", f"{ours:,.0f}", f"{bare:,.0f}", f"{ours.median / bare.median:.0%}"]


def rltools_row(name: str, rounds: int, tiny: bool) -> list[str]:
    ours = Contender(name, settings=tiny_settings(name) if tiny else {})
    counts = sorted({1, 1 if tiny else usable_cores()})
    theirs = Contender(name, "rltools_trainer", ours.settings, threads=counts)
    rates = [x.rate for x in compete({"ours": ours, "theirs": theirs}, rounds, tiny=tiny).values()]
    lead = rates[0].median / rates[1].median
    return [f"`{name}`", *(f"{rate:,.0f}" for rate in rates), f"{lead:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    tiny, rounds = arguments.tiny, 1 if arguments.tiny else arguments.rounds
    print_conditions("torch", "envpool")
    logging.getLogger("fastrl").setLevel(logging.ERROR)  # Runs that only count learn little.
    spin = programs.build("peak")
    peak = max(spin(usable_cores()) for _ in range(3 * rounds)) / 1e9
    names = ["ppo-small", "dqn"] if tiny else [*NAMES, "ppo-batched"]
    header = ["Updates", "MFLOP each", "GFLOP/s", f"Share of the peak, {peak:.0f}"]
    print_table(header, share_rows(names, peak, rounds, tiny))
    header = ["Steps/s on Gymnasium", "fastrl", "The env alone", "Share"]
    print_table(header, [bare_env_row("dqn", rounds, tiny)])
    if not find_spec("rltools"):
        raise SystemExit("RLtools is not installed; `make peers` fetches its source")
    rows = (rltools_row(name, rounds, tiny) for name in ("sac-small", "sac")[: 1 if tiny else 2])
    print_table(["Steps/s", "fastrl", "RLtools", "Times RLtools"], rows)


if __name__ == "__main__":
    main()
