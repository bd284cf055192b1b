"""One environment that hands each of its frames to a viewer."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from fastrl.envs.gym.shared_rows import nameless_file
from fastrl.envs.gym.workers import Listener, Worker, stop_workers
from fastrl.envs.simulator import Cautions, Outcome, Simulator
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import Array, Observations
from fastrl.user_code import pickled

Viewer: TypeAlias = Callable[[Array, float], None]  # (uint8 [H, W, 3], frames per second)

_OPENGL_REMEDY = (
    ". MuJoCo needs OpenGL through EGL to render; "
    "on Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri"
)


class ViewerClosedError(Exception):
    """A viewer raises this when it wants no more frames."""


class RenderedSimulator(Simulator):
    """Runs in a worker, because MuJoCo ends the process in which it finds no OpenGL."""

    def __init__(self, make: Callable[[], Simulator], name: str, viewer: Viewer) -> None:
        pickled_maker = pickled(
            make,
            f"{name} cannot be sent to the process that renders it",
            "create that object inside the factory",
        )
        self._viewer = viewer
        self._has_rendered = False
        memory = nameless_file()
        try:
            self._worker = Worker(0, range(1), memory, Cautions())
        finally:
            os.close(memory)
        self._worker.label = f"rendering {name}"
        self._listener = Listener({self._worker.calls: self._worker})
        try:
            started = self._call("start", pickled_maker)
        except BaseException:
            self.close()
            raise
        self.spec, self.episode_limit, self.blank_action, self.batching, self._frame_rate = started

    def reset(self) -> Observations:
        return self._shown("reset")

    def send(self, actions: Array, envs: Array | None) -> None:
        self._actions = actions

    def recv(self) -> Outcome:
        return self._shown("step", self._actions)

    def close(self) -> None:
        stop_workers([self._worker])

    def _shown(self, *request: Any) -> Any:
        answer, frame = self._call(*request)
        self._has_rendered = True
        self._viewer(frame, self._frame_rate)
        return answer

    def _call(self, *request: Any) -> Any:
        try:
            self._worker.call("render", request)
            while not self._listener.wait():
                pass
            return self._worker.receive(self._worker.calls)
        except UsageError as error:
            if not any(word in str(error) for word in ("EGL", "OpenGL")):
                raise
            raise UsageError(f"{str(error).rstrip('.')}{_OPENGL_REMEDY}") from None
        except TrainingError as error:
            if self._has_rendered or self._worker.process.returncode is None:
                raise
            raise UsageError(f"{error} before the first frame{_OPENGL_REMEDY}") from None
