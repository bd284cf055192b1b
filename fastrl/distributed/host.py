"""The Ray actor in which a worker lives."""

import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

from fastrl.errors import UsageError
from fastrl.version import __version__

# Does a worker's tasks. It is made from the worker's index, how often that worker has been
# replaced, and a stack for whatever it opens.
Role: TypeAlias = Callable[..., Any]
MakeRole: TypeAlias = Callable[[int, int, ExitStack], Role]


class Host:
    def start(self, version: str, paths: list[str], make: bytes, index: int, restarts: int) -> None:
        """`make` comes pickled, since it may name modules that only the learner's `paths` reach."""
        if version != __version__:
            raise UsageError(f"a node has fastrl {__version__}, and the learner has {version}")
        sys.path += [path for path in paths if path not in sys.path]
        self._closing = ExitStack()
        try:
            make_role = pickle.loads(make)
        except ImportError as error:
            raise UsageError(
                f"a worker cannot import your code ({error}); install it on every node"
            ) from error
        self._role: Role = make_role(index, restarts, self._closing)

    def work(self, *request: Any) -> Any:
        return self._role(*request)

    def close(self) -> None:
        self._closing.close()
