"""The two ways in which a run goes wrong, and wording that their messages share."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """What was asked for cannot be done. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error for a misspelt name that offers the nearest valid ones, or all of a short list."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name[:200].casefold(), by_folded, n=3)
    message = f"unknown {kind} {name!r}"
    if nearest:
        message += f"; did you mean {' or '.join(by_folded[match] for match in nearest)}?"
    elif 0 < len(by_folded) <= 20:
        message += f"; choose from {', '.join(by_folded.values())}"
    return UsageError(message)


def not_named_again(keyword: str, name: str) -> UsageError:
    """An error for the user's code that a stored run or a config file can only name."""
    return UsageError(
        f"this run uses the {keyword} {name}, and stored runs never import code; "
        f"name it again with --{keyword.replace('_', '-')} {name} or, from Python, {keyword}="
    )
