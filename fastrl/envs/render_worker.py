"""The worker's end of a rendered environment: it steps one, and draws it without a display."""

import ctypes
import math
import numbers
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrl.envs.gym.factories import cannot_start
from fastrl.envs.simulator import Outcome
from fastrl.errors import UsageError
from fastrl.spec import Array, Observations
from fastrl.user_code import unpickled

if TYPE_CHECKING:
    from fastrl.envs.batched.simulator import BatchedSimulator
    from fastrl.envs.envpool.rendering import RenderingPool
    from fastrl.envs.gym.group import GymGroup

DEFAULT_FRAME_RATE = 30.0


class RenderWorker:
    """Each answer comes with the frame that the environment shows after it."""

    def __init__(self) -> None:
        self._simulator: GymGroup | RenderingPool | BatchedSimulator | None = None

    def start(self, pickled_maker: bytes) -> tuple[Any, ...]:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
        sys.unraisablehook = lambda _: None  # Half-made OpenGL contexts fail again as they go.
        # EnvPool's own copy of EGL finds no driver, so the system's has to be there first.
        with suppress(OSError):  # Only MuJoCo needs it.
            ctypes.CDLL("libEGL.so.1", os.RTLD_GLOBAL)
        try:
            self._simulator = made = unpickled(pickled_maker)()
        except Exception as error:
            raise cannot_start("cannot start the environment", error) from error
        if made.batching and made.batching.num_envs > 1:
            raise UsageError(
                "to be watched, a batched env must come from a factory that takes num_envs"
            )
        rate = made.frame_rate()
        is_usable = isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf
        rate = float(rate) if is_usable else DEFAULT_FRAME_RATE
        return made.spec, made.episode_limit, made.blank_action, made.batching, rate

    def reset(self) -> tuple[Observations, Array]:
        assert self._simulator
        return self._simulator.reset(), self._frame()

    def step(self, actions: Array) -> tuple[Outcome, Array]:
        assert self._simulator
        self._simulator.send(actions, None)
        return self._simulator.recv(), self._frame()

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()

    def _frame(self) -> Array:
        """uint8 [H, W, 3]."""
        assert self._simulator
        try:
            frame = self._simulator.render()
        except NotImplementedError:
            frame = None
        except Exception as error:
            raise cannot_start("this environment cannot render", error) from error
        if frame is None:
            raise UsageError(
                "this environment cannot render. It, or its factory, has to take "
                'render_mode="rgb_array", and render() has to return the picture'
            )
        pixels = np.asarray(frame)
        if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)) or not pixels.size:
            raise UsageError(
                "render() must return uint8 of shape (height, width, 3), "
                f"not {pixels.dtype} of shape {pixels.shape}"
            )
        return np.ascontiguousarray(pixels[..., :3])
