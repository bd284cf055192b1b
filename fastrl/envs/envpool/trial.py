"""Tries EnvPool options in a process of their own, since a bad value can abort whoever uses it."""

import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl.envs.envpool.importing import envpool
from fastrl.errors import UsageError
from fastrl.processes import start_child

TRIAL_SECONDS = 60

_EGL_REMEDY = "\nTo render without a display, start with LD_PRELOAD=libEGL.so.1 set."

_survived: set[bytes] = set()  # A run makes its environment at least twice.


def try_options(env_id: str, options: Mapping[str, Any]) -> None:
    """Refuses options with which one environment cannot be made, reset and stepped."""
    request = pickle.dumps((env_id, dict(options)))
    if not options or request in _survived:
        return
    what = f"{env_id} with " + ", ".join(f"{key}={value!r}" for key, value in options.items())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with start_child(
        _step_once, (), (), prelude="warnings.simplefilter('ignore')", **pipes
    ) as trial:
        try:
            output = trial.communicate(request, TRIAL_SECONDS)[0]
        except subprocess.TimeoutExpired:
            raise UsageError(f"EnvPool took over {TRIAL_SECONDS} s to start {what}") from None
        finally:
            trial.kill()
    if trial.returncode:
        lines = output.decode(errors="replace").strip().splitlines()[:2]
        if trial.returncode < 0:
            lines.insert(0, f"it crashes ({signal.strsignal(-trial.returncode)})")
        why = "\n".join(lines)
        remedy = _EGL_REMEDY if "OpenGL" in why else ""
        raise UsageError(f"EnvPool cannot run {what}: {why}{remedy}")
    _survived.add(request)


def _step_once() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    env_id, options = pickle.load(sys.stdin.buffer)
    try:
        pool = envpool.make_gymnasium(env_id, num_envs=1, **options)
        pool.reset()
        players = (
            pool.config["max_num_players"] if "players.action" in pool.spec._action_keys else 1
        )
        pool.step(np.zeros((players, *pool.action_space.shape)))
    except Exception as error:
        sys.exit(str(error))
