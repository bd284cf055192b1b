"""All but the actions that a run has done to its environments, so that resuming can repeat it."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastrl.errors import UsageError

MAX_CHARACTERS = 20_000_000  # A checkpoint's description may have five times as many.
RESTART = ""  # In place of a method: all envs began anew, from the seed that is its argument.

logger = logging.getLogger(__name__)


def require_public(method: object) -> None:
    if not isinstance(method, str) or not method.isidentifier() or method.startswith("_"):
        raise UsageError(f"call_envs takes the name of a public method, not {method!r}")


class EnvCalls:
    """Each entry has its moment by `ActionLog.moment`, a method, and the arguments as JSON."""

    def __init__(self) -> None:
        self.why_inexact: str | None = None  # It completes "because ...".
        self._entries: list[tuple[int, str, str]] = []
        self._characters = 0
        self._repeated = 0  # Of the entries. Only after `restore` are there any to repeat.

    def add(self, moment: int, method: str, arguments: Sequence[Any]) -> None:
        try:
            text = json.dumps(_stored(list(arguments)))
        except TypeError as error:
            if self.why_inexact is None:
                self.why_inexact = f"call_envs gave {method} {error}, which checkpoints cannot hold"
                logger.warning("A resumed run will lack some calls, because %s.", self.why_inexact)
            return
        if method == RESTART:  # It dropped any step in flight, so that no call comes after one.
            self._entries = [(min(at, moment), *rest) for at, *rest in self._entries]  # type: ignore[misc]
        self._entries.append((moment, method, text))
        self._characters += len(text) + len(method) + 20
        if self._characters > MAX_CHARACTERS:
            self.why_inexact = "its calls of call_envs were too many to keep but the last of each"
            self._entries = list({entry[1]: entry for entry in self._entries}.values())
            self._characters = 0
        self._repeated = len(self._entries)

    def mark(self) -> dict[str, Any] | None:
        has_any = self._entries or self.why_inexact
        return {"entries": self._entries, "why_inexact": self.why_inexact} if has_any else None

    def restore(self, mark: dict[str, Any] | None, *, exact: bool) -> None:
        """For fresh episodes, all calls are due before the first step."""
        if mark:
            self.why_inexact = mark["why_inexact"]
            kept = (entry for entry in mark["entries"] if exact or entry[1] != RESTART)
            self._entries = [(moment * exact, method, text) for moment, method, text in kept]
            self._characters = sum(
                len(text) + len(method) + 20 for _, method, text in self._entries
            )

    def repeat_until(self, moment: int, call: Callable[[str, list[Any]], object]) -> None:
        entries = self._entries
        while self._repeated < len(entries) and entries[self._repeated][0] <= moment:
            _, method, text = entries[self._repeated]
            self._repeated += 1
            if method != RESTART:
                require_public(method)
            call(method, _restored(json.loads(text)))


def _stored(value: Any) -> Any:
    """Arguments must come back as the same types, since the env may tell them apart."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_stored(item) for item in value]
    if type(value) in (tuple, dict):
        return {
            type(value).__name__: _stored(list(value.items() if type(value) is dict else value))
        }
    if isinstance(value, torch.Tensor):
        return {"tensor": [_stored(value.detach().cpu().numpy()), str(value.device)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.tolist(), value.dtype.str, value.shape]}
    raise TypeError(f"a {type(value).__name__}")


def _restored(stored: Any) -> Any:
    match stored:
        case list():
            return [_restored(item) for item in stored]
        case {"tuple": items}:
            return tuple(_restored(items))
        case {"dict": items}:
            return dict(_restored(items))
        case {"tensor": [array, device]}:
            return torch.as_tensor(_restored(array), device=device)
        case {"array": [values, dtype, shape]}:
            return np.array(values, dtype).reshape(shape)
        case {"scalar": [value, dtype, _]}:
            return np.array(value, dtype)[()]
    return stored
