"""A batched simulator in C, called through ctypes. It needs a C compiler, `cc`.

python examples/c_env.py
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import fastrl


@functools.cache
def compiled_step():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "c_env.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        step = ctypes.CDLL(library).step
    dtypes = np.int64, np.float32, np.int32, np.uint32, np.float32, np.bool_, np.bool_
    arrays = (np.ctypeslib.ndpointer(dtype, flags="C") for dtype in dtypes)
    step.argtypes, step.restype = [ctypes.c_int64, *arrays], None
    return step


class Beams(VectorEnv):
    """Python owns the arrays, and C works in place. fastrl copies what it keeps."""

    max_episode_steps = 200

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.single_action_space = spaces.Discrete(3)
        self.state = np.zeros((num_envs, 2), np.float32)
        self.time = np.zeros(num_envs, np.int32)
        self.results = [np.zeros(num_envs, dtype) for dtype in (np.float32, bool, bool)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rng = self.np_random.integers(1, 2**32, self.num_envs, np.uint32)
        self.time[:] = -1
        return self.step(np.zeros(self.num_envs, np.int64))[0], {}

    def step(self, actions):
        compiled_step()(self.num_envs, actions, self.state, self.time, self.rng, *self.results)
        return self.state, *self.results, {}


def main(**settings):
    return fastrl.train("ppo", Beams, **{"num_envs": 1024, "steps": 1_000_000} | settings)


if __name__ == "__main__":
    summary = main().summary
    print(f"Return {summary['eval_return']:.0f}, at {summary['steps_per_second']:,.0f} steps/s")
