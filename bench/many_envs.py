"""PPO on a batched env beside PPO on EnvPool, and how time and memory grow with its rows."""

import argparse

from arena import Contender, compete, tiny_settings
from measure import print_conditions, print_table

COUNTS = 1024, 4096, 16_384, 65_536


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    print_conditions("torch", "envpool", "gymnasium")

    def contender(workload: str, **settings: int) -> Contender:
        return Contender(workload, settings=tiny_settings(workload) if arguments.tiny else settings)

    contenders = {"`ppo-wide`": contender("ppo-wide")}
    for count in COUNTS[:1] if arguments.tiny else COUNTS:
        contenders[f"`ppo-batched`, {count:,} envs"] = contender("ppo-batched", num_envs=count)
    outcomes = compete(contenders, 1 if arguments.tiny else arguments.rounds, tiny=arguments.tiny)
    wide = outcomes["`ppo-wide`"].rate.median
    print_table(
        ["", "Steps/s", "Times `ppo-wide`", "Peak MB"],
        (
            [name, f"{each.rate:,.0f}", f"{each.rate.median / wide:.1f}", f"{each.peak_mb:,.0f}"]
            for name, each in outcomes.items()
        ),
    )


if __name__ == "__main__":
    main()
