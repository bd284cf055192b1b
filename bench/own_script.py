"""What `compile_step` gains over eager torch in examples/one_file_ppo.py."""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch
from measure import FIRST_SEED, held_out_seeds, print_conditions, print_table, rates_of

EXAMPLE = Path(__file__).parents[1] / "examples" / "one_file_ppo.py"
IS_EAGER = {"Eager": True, "With `compile_step`": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    tiny = parser.parse_args().tiny
    steps, seeds = (1, 1) if tiny else (150_000, 3)
    train = runpy.run_path(str(EXAMPLE))["train"]
    torch.set_num_threads(1)  # The faster count for both.

    def timed(eager: bool) -> tuple[int, float]:
        rate, _ = train(steps, eager=eager, seed=FIRST_SEED)
        return steps, steps / rate

    print_conditions("torch", "gymnasium")
    returns = {  # These runs come first, as the warm-up of the timed ones.
        mode: [train(steps, eager=eager, seed=seed)[1] for seed in held_out_seeds(seeds)]
        for mode, eager in IS_EAGER.items()
    }
    rates = rates_of({mode: partial(timed, eager) for mode, eager in IS_EAGER.items()}, tiny=tiny)
    rows = [
        [
            mode,
            f"{rate:,.0f}",
            f"{rate.median / rates['Eager'].median:.1f}",
            ", ".join(f"{score:.0f}" for score in returns[mode]),
        ]
        for mode, rate in rates.items()
    ]
    header = ["One-file PPO", "Steps/s", "Times eager", "Last training return of each seed"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
