"""Families of tasks, as a user would write them."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import fastrl


class Door(gymnasium.Env):
    """Pays 1 and ends at the one door that opens. The last door is never allowed."""

    observation_space = spaces.Dict(tries=spaces.Discrete(9), noise=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(3)

    def __init__(self, door):
        self.door = door

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tries = 0
        return self.show(), self.info(False)

    def step(self, action):
        assert action < 2
        self.tries += 1
        is_open = action == self.door
        return self.show(), float(is_open), is_open, False, self.info(is_open)

    def show(self):
        return {"tries": self.tries % 9, "noise": self.np_random.uniform(-1, 1, 1).astype("f")}

    def info(self, is_open):
        return {"is_success": is_open, "action_mask": np.array([True, True, False])}


class Doors(fastrl.Tasks):
    def __init__(self, tries=3):
        self.tries = tries

    def sample(self, rng):
        return int(rng.integers(2))

    def make_env(self, task):
        return TimeLimit(Door(task), self.tries) if self.tries else Door(task)
