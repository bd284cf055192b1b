"""Two runs at once on the same cores, each started from Python, beside one run alone."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from arena import LEAST_SECONDS, Contender, Player, tiny_settings
from measure import alternate, print_conditions, print_table

CONTENDERS = {
    **{f"`{name}`": Contender(name) for name in ("dqn", "ppo-small", "sac-small", "sac")},
    "`ppo-wide`, eager": Contender("ppo-wide", settings={"compile": "off", "steps": 40_000}),
}


def row(name: str, contender: Contender, *, tiny: bool) -> list[str]:
    seconds = 0.0 if tiny else LEAST_SECONDS
    if tiny:
        contender = replace(contender, settings=tiny_settings(contender.workload))
    with (
        closing(Player(contender, None)) as first,
        closing(Player(contender, None)) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        timings = {
            "alone": lambda: first.rate(seconds),
            "together": lambda: sum(pool.map(lambda each: each.rate(seconds), (first, second))),
        }
        alone, together = alternate(timings, 1 if tiny else 3).values()
    return [name, f"{alone:,.0f}", f"{together:,.0f}", f"{together.median / alone.median:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    chosen = list(CONTENDERS.items())[: 1 if tiny else None]
    print_conditions("torch", "envpool")
    print_table(
        ["Steps/s", "One run", "Two runs, in all", "Times one run"],
        (row(name, contender, tiny=tiny) for name, contender in chosen),
    )


if __name__ == "__main__":
    main()
