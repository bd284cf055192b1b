"""Tiny environments whose true values and best actions are known."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


class Chain(gymnasium.Env):
    """Passes states 0, 1 and 2, and is paid 1 on leaving each. Actions change nothing.

    With gamma 0.5 the values are 1.75, 1.5 and 1. With `time_limit`, the last step is truncated in
    state 0 instead of terminal, which makes every value 2.
    """

    def __init__(self, continuous=False, time_limit=False):
        self.observation_space = spaces.Discrete(3)
        self.action_space = box(1) if continuous else spaces.Discrete(2)
        self.time_limit = time_limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = (self.state + 1) % 3
        ended = self.state == 0
        return self.state, 1.0, ended and not self.time_limit, ended and self.time_limit, {}


class Match(gymnasium.Env):
    """One step: shows a random bit, and pays 1 for the action that goes with it."""

    def __init__(self, observation="vector", action="discrete"):
        goals = {
            "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
            "multi": (spaces.MultiDiscrete([2, 3]), [[0, 2], [1, 0]]),
            "binary": (spaces.MultiBinary(2), [[0, 1], [1, 0]]),
            "box": (box(1, low=2, high=10, dtype=np.float64), [[4], [8]]),
        }
        self.action_space, self.goals = goals[action]
        self.observation_space = {
            "vector": box(2, low=0, high=1, dtype=np.float64),
            "category": spaces.Discrete(2, start=5),
            "image": box(36, 36, 3, low=0, high=255, dtype=np.uint8),
            "planes": box(2, 36, 36, low=0, high=255, dtype=np.uint8),
            "dict": spaces.Dict(a=spaces.Dict(bit=spaces.Discrete(2)), speed=box(2)),
        }[observation]

    def show(self, bit):
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {"a": {"bit": bit}, "speed": np.float32([0.5, -0.5])}
        if isinstance(space, spaces.Discrete):
            return space.start + bit
        stripes = np.arange(space.high.size).reshape(space.shape) % 2 == bit
        return space.high * stripes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        distance = np.abs(np.subtract(action, self.goals[self.bit])).sum()
        reward = 1 - distance / 4 if isinstance(self.action_space, spaces.Box) else distance == 0
        return self.show(0), float(reward), True, False, {}


class Shop(gymnasium.Env):
    """Offers two to four goods, each described by its worth. Sold-out places would pay most."""

    def __init__(self):
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(
            state=box(1), goods=box(4, 1), action_mask=spaces.MultiBinary(4)
        )

    def stock(self):
        self.mask = self.np_random.permutation(4) < self.np_random.integers(2, 5)
        self.worth = np.where(self.mask, self.np_random.permutation(4) / 4, 1).astype(np.float32)
        return {
            "state": np.zeros(1, np.float32),
            "goods": self.worth[:, None],
            "action_mask": self.mask.astype(np.int8),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.stock(), {}

    def step(self, action):
        assert self.mask[action], "an illegal action was taken"
        worth = float(self.worth[action])
        success = worth == self.worth[self.mask].max()
        return self.stock(), worth, True, False, {"is_success": success}


class BitFlip(gymnasium.Env):
    """The task of Andrychowicz et al. 2017. The last action leaves the bits as they are."""

    def __init__(self, bits=10):
        self.bits = bits
        self.action_space = spaces.Discrete(bits + 1)
        self.observation_space = spaces.Dict(achieved_goal=box(bits), desired_goal=box(bits))

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.choice(np.float32([-1, 1]), (2, self.bits))
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action : action + 1] *= -1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, False, self.time == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.any(achieved_goal != desired_goal, axis=-1).astype(np.float32)


class Drift(gymnasium.Env):
    """A point that actions push towards a goal. Short episodes, with rewards of many sizes."""

    def __init__(self, continuous=False):
        self.action_space = box(2) if continuous else spaces.Discrete(3)
        place = box(2, low=-9, high=9)
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-2, 2, (2, 2)).astype(np.float32)
        self.time = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = (self.place + action - 0.5).astype(np.float32) * 0.8
        self.time += 1
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return obs, reward, False, self.time == 6, {"time": self.time}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)
