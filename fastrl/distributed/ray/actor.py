"""The Ray actor in which a worker lives."""

import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from fastrl.errors import TrainingError, UsageError
from fastrl.version import __version__

# Does a worker's tasks. It is made from the worker's index, how often that worker has been
# replaced, and a stack for whatever it opens.
Role: TypeAlias = Callable[..., Any]
MakeRole: TypeAlias = Callable[[int, int, ExitStack], Role]


class RayActor:
    def start(self, version: str, paths: list[str], make: bytes, index: int, restarts: int) -> None:
        """`make` comes pickled, since it may name modules that only the learner's `paths` reach."""
        if version != __version__:
            raise UsageError(f"a node has fastrl {__version__}, and the learner has {version}")
        sys.path += [path for path in paths if path not in sys.path]
        self._index, self._closing = index, ExitStack()
        with self._reporting():
            self._role = _unpickled(make)(index, restarts, self._closing)

    def work(self, *request: Any) -> Any:
        with self._reporting():
            return self._role(*request)

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        with self._reporting():
            envs = getattr(self._role, "envs", None)
            assert envs, "only the roles that collect are asked"
            return envs.call(method, arguments)

    def close(self) -> None:
        self._closing.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Only our own kinds of error travel. One that Ray cannot pickle would pass for a death."""
        try:
            yield
        except Exception as error:
            for kind in UsageError, TrainingError, FloatingPointError:
                if isinstance(error, kind):
                    raise kind(f"worker {self._index}: {error}") from None
            raise TrainingError(f"worker {self._index} failed:\n{traceback.format_exc()}") from None


def _unpickled(make: bytes) -> MakeRole:
    try:
        return pickle.loads(make)
    except ImportError as error:
        raise UsageError(f"cannot import your code ({error}); install it on every node") from error
