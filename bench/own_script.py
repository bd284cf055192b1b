"""What `compile_step` gains over eager torch in examples/one_file_ppo.py."""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch
from measure import FIRST_SEED, alternate, print_conditions, print_table

EXAMPLE = Path(__file__).parents[1] / "examples" / "one_file_ppo.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    steps, rounds = (1, 1) if arguments.tiny else (150_000, arguments.rounds)
    train = runpy.run_path(str(EXAMPLE))["train"]
    torch.set_num_threads(1)  # The faster count for both.
    returns: dict[str, list[float]] = {"eager": [], "compile_step": []}

    def next_seed(mode: str) -> float:
        rate, score = train(steps, eager=mode == "eager", seed=FIRST_SEED + len(returns[mode]))
        returns[mode].append(score)
        return rate

    print_conditions("torch", "gymnasium")
    rates = alternate({mode: partial(next_seed, mode) for mode in returns}, rounds)
    rows = [
        [
            mode,
            f"{rate:,.0f}",
            f"{rate.median / rates['eager'].median:.1f}",
            ", ".join(f"{score:.0f}" for score in returns[mode]),
        ]
        for mode, rate in rates.items()
    ]
    print_table(["One-file PPO", "Steps/s", "Times eager", "Last training returns"], rows)


if __name__ == "__main__":
    main()
