"""Rewrites api.md from the docstrings: `python docs/api.py`. A test fails while it is stale."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import docstring_parser

PAGE = Path(__file__).with_suffix(".md")
MODULES = "fastrl", "fastrl.extend", "fastrl.buffers", "fastrl.returns", "fastrl.config"
# The methods and properties that are public. A class's others are internal, whatever their names.
MEMBERS = {
    "ActorCritic": "forward value follow_schedules",
    "AdvantageEstimator": "refresh",
    "Callback": (
        "on_replay on_start on_transitions on_episode on_update on_evaluation on_log on_end close"
    ),
    "Critic": "value initial_state",
    "Extensible": "add_networks extra_loss extra_critic_loss intrinsic_reward",
    "HindsightReplayBuffer": "load",
    "Knobs": "set",
    "Meter": "add pop_means require_finite",
    "Optimizer": "follow_schedule",
    "Policy": "act distribution initial_state",
    "PrioritizedReplayBuffer": "sample sample_sequences update_priorities",
    "ReplayBuffer": "add extend end_episodes sample sample_sequences reseed check save load",
    "RolloutBuffer": "add clear mark_full flat minibatches",
    "RowSampler": "minibatch run",
    "Run": "log stop call_envs",
    "Samples": "mean log_ratio",
    "Setup": "make_policy make_critics make_network",
    "SumTree": "update find sample",
    "Target": "follow",
    "Tasks": "sample sample_held_out make_env",
    "Trainer": "advance close finished",
    "Transitions": "mean",
}
INTRODUCTION = """\
# Python API

This page is made from the docstrings. A class with no arguments here is one that fastrl makes for
you, or a config, whose fields are the [settings](reference.md#settings). `fastrl.envs.make_envs` is
described with the [environments](environments.md#from-python)."""


class Entry(NamedTuple):
    name: str
    value: Any

    @property
    def docstring(self) -> docstring_parser.Docstring:
        text = inspect.cleandoc(self.value.__doc__ or "")
        return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)

    def section(self, kind: str) -> dict[str, str]:
        """From the names at the head of each item to its text. `kind` is param or attribute."""
        items = (each for each in self.docstring.params if each.args[0] == kind)
        return {each.arg_name: each.description or "" for each in items}

    @property
    def signature(self) -> inspect.Signature | None:
        """None for what users do not call."""
        if isinstance(self.value, property) or (
            inspect.isclass(self.value) and not self.section("param")
        ):
            return None
        whole = inspect.signature(self.value)
        own = [each for each in whole.parameters.values() if each.name != "self"]
        return whole.replace(parameters=own)


def entries_of(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    public = {name: getattr(module, name) for name in module.__all__ if name != "__version__"}
    for name in sorted(public, key=lambda name: (inspect.isclass(public[name]), name)):
        yield Entry(name, public[name])
        for member in MEMBERS.get(name, "").split():
            yield Entry(f"{name}.{member}", getattr(public[name], member))


class _Shown(str):
    __repr__ = str.__str__


def _call(entry: Entry) -> str:
    if (signature := entry.signature) is None:
        return ""
    bare = []
    for each in signature.parameters.values():
        is_plain = isinstance(each.default, int | float | str | None) or each.default in (
            (),
            each.empty,
        )
        default = each.default if is_plain else _Shown("...")
        bare.append(each.replace(annotation=each.empty, default=default))
    return f"`{entry.name}{inspect.Signature(bare)}`"


def _item(names: str, text: str) -> str:
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {text}".replace("\n", " ")


def section_of(entry: Entry) -> str:
    docstring = entry.docstring
    title = f"{'####' if '.' in entry.name else '###'} {entry.name}"
    parts = [title, _call(entry), docstring.short_description, docstring.long_description]
    parts.append("\n".join(_item(*item) for item in entry.section("param").items()))
    if attributes := entry.section("attribute"):
        parts += ["Attributes:", "\n".join(_item(*item) for item in attributes.items())]
    if docstring.returns:
        parts.append(f"Returns: {docstring.returns.description}")
    if docstring.raises:
        errors = (_item(str(each.type_name), each.description or "") for each in docstring.raises)
        parts += ["Raises:", "\n".join(errors)]
    return "\n\n".join(filter(None, parts))


def page() -> str:
    parts = [INTRODUCTION]
    for name in MODULES:
        parts += [f"## {name}", inspect.getdoc(importlib.import_module(name)) or ""]
        parts += map(section_of, entries_of(name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
