"""Keeps a batched env for as long as a command runs, since a process may be allowed only one."""

from contextlib import nullcontext, suppress
from typing import Any, Self

from fastrl.envs.batched.conventions import layers_of_batch
from fastrl.errors import UsageError


class Keeper:
    """Whoever opens the env with this gets the one that was made first, which it closes last."""

    def __init__(self, beside: "Keeper | None" = None) -> None:
        """Its env must be another than the one that is kept `beside` it."""
        self.env: Any = None
        self.takes_size = False
        self.calls_made = 0  # Of a resumed run's logged calls, which must not reach it twice.
        self._beside = beside
        self._owns = False

    def keep(self, env: Any, *, owns: bool, takes_size: bool) -> None:
        other = self._beside and self._beside.env
        if other is not None and layers_of_batch(env)[-1] is layers_of_batch(other)[-1]:
            raise UsageError("it is the env that is being trained on")
        self.env, self._owns, self.takes_size = env, owns, takes_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        env, self.env = self.env, None
        if self._owns and hasattr(env, "close"):
            # An env that has failed often fails to close too, which must not hide the cause.
            with suppress(Exception) if error_type else nullcontext():
                env.close()
