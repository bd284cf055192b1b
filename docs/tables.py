"""Rewrites the tables that follow from the configs: `python docs/tables.py`.

Each stands between `<!-- NAME -->` and `<!-- end -->`. A test fails while one is out of date.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from fastrl.config.registry import ALGORITHMS, ActionKind, Algorithm
from fastrl.config.settings import Setting, settings_of
from fastrl.config.topics import by_topic
from fastrl.errors import UsageError

PAGES = [Path(__file__).with_name(name) for name in ("reference.md", "support.md")]
FEATURES = {
    "Async": {"collect": "async"},
    "Ray workers": {"workers": 1},
    "Datasets": {"dataset": "d"},
    "Prioritized, hindsight": {"replay": "prioritized"},
    "Memory": {"memory": "gru"},
    "bf16": {"precision": "bf16"},
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def accepts(algorithm: Algorithm, settings: dict[str, Any]) -> bool:
    try:
        config = algorithm.config(**settings)
    except (UsageError, TypeError):
        return False
    return not (config.is_offline and "collect" in settings)


def support() -> str:
    def row(algorithm: Algorithm) -> list[str]:
        fits = [kind in algorithm.actions for kind in get_args(ActionKind)]
        fits += [accepts(algorithm, settings) for settings in FEATURES.values()]
        return [f"`{algorithm.name}`", *("yes" if each else "" for each in fits)]

    kinds = [kind.capitalize() for kind in get_args(ActionKind)]
    return table(["", *kinds, *FEATURES], map(row, ALGORITHMS.values()))


def settings() -> str:
    """A table for each topic."""
    owners: dict[str, dict[str, Setting]] = defaultdict(dict)
    for algorithm in ALGORITHMS.values():
        for name, each in settings_of(algorithm.config).items():
            owners[name][algorithm.name] = each

    def row(name: str) -> list[str]:
        by_algo = owners[name]
        first = next(iter(by_algo.values()))
        defaults = _by_algo({algo: _literal(each.default) for algo, each in by_algo.items()})
        meanings = _by_algo({algo: each.rule.help for algo, each in by_algo.items()})
        return [f"`{name}`", meanings, _values(first.type), defaults, _listed(list(by_algo))]

    header = ["Setting", "Meaning", "Takes", "Default", "Algorithms"]
    return "\n\n".join(
        f"### {topic}\n\n{table(header, map(row, names))}"
        for topic, names in by_topic(owners).items()
    )


def _listed(algos: Sequence[str]) -> str:
    others = [name for name in ALGORITHMS if name not in algos]
    if len(others) >= len(algos):
        return ", ".join(algos)
    return f"All but {', '.join(others)}" if others else "All"


def _by_algo(texts: dict[str, str]) -> str:
    """The commonest text, then each other with the algorithms that it is for."""
    users = defaultdict(list)
    for algo, text in texts.items():
        users[text].append(algo)
    usual, *rest = sorted(users, key=lambda text: -len(users[text]))
    return "<br>".join([usual, *(f"*{', '.join(users[text])}:* {text}" for text in rest)])


def _literal(value: Any) -> str:
    return "`none`" if value is None else f"`{json.dumps(value).strip(chr(34))}`"


def _values(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if NoneType in arguments:
        return f"{_values(arguments[0])}, none"
    if origin is Literal:
        return ", ".join(arguments)
    return {tuple: "list", dict: "table"}.get(origin) or hint.__name__


def refreshed(page: str) -> str:
    makers = {"support": support, "settings": settings}
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda at: f"<!-- {at[1]} -->\n\n{makers[at[1]]()}\n\n<!-- end -->", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
