"""Small Gymnasium environments whose every step is known in advance."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Shows and pays the number of steps taken, and terminates after `length` of them."""

    def __init__(self, length=3):
        self.length = length
        self.observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        self.action = action
        return self.observe(), self.reward(), self.time == self.length, False, self.info()

    def observe(self):
        return np.array([self.time], np.float32)

    def reward(self):
        return float(self.time)

    def info(self):
        return {}

    def close(self):
        self.closed = True


class Scripted(Counter):
    """A `Counter` in which any part is replaced by a function of the time."""

    def __init__(self, length=3, *, observation_space=None, action_space=None, **functions_of_time):
        super().__init__(length)
        if observation_space is not None:
            self.observation_space = observation_space
        if action_space is not None:
            self.action_space = action_space
        for name, function in functions_of_time.items():
            setattr(self, name, lambda function=function: function(self.time))


class Sampler(Counter):
    """Shows random members of any space, for episodes of random length."""

    def __init__(self, observation_space):
        super().__init__()
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        first = super().reset(seed=seed)
        self.length = self.np_random.integers(1, 5)
        return first

    def observe(self):
        self.shown = self.observation_space.sample()
        return self.shown

    def info(self):
        return {"time": self.time, "is_success": self.time % 2 == 0}


class Faulty(Counter):
    """Goes wrong at step 10, if it is given action 1 then."""

    def __init__(self, fault):
        super().__init__(length=100)
        self.fault = fault

    def step(self, action):
        if self.time == 9 and self.fault == "hang or raise" and not action:
            time.sleep(60)
        if self.time == 9 and action:
            if self.fault == "fork and exit" and os.fork() == 0:
                time.sleep(60)
            if self.fault.endswith("exit"):
                os._exit(7)
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the wheels came off")
        return super().step(action)


class BreaksOnce(Counter):
    """Of several copies, the first to claim the file goes wrong at its step 10."""

    def __init__(self, fault, claim):
        super().__init__(length=100)
        self.fault, self.claim = fault, claim

    def step(self, action):
        if self.time == 10:
            try:
                self.claim.touch(exist_ok=False)
            except FileExistsError:
                return super().step(action)
            if self.fault == "fork and exit" and os.fork() == 0:
                time.sleep(60)
            if self.fault == "raise":
                raise ZeroDivisionError("the wheels came off")
            os._exit(7)
        return super().step(action)


class Odometer(gymnasium.Env):
    """Shows its own mark, its time and its last action."""

    observation_space = spaces.Box(0, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(50)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mark, self.time = self.np_random.random(), 0
        return np.array([self.mark, 0, 0]), {}

    def step(self, action):
        self.time += 1
        return np.array([self.mark, self.time, action]), self.mark, self.time == 5, False, {}


class Goals(Counter):
    """Pays minus the number of places in which two goals differ, by one of several programs."""

    def __init__(self, style="vectorised"):
        super().__init__()
        self.style = style
        self.calls = 0
        goal = spaces.Box(0, 1, (3,), np.float32)
        self.observation_space = spaces.Dict(
            observation=goal, achieved_goal=goal, desired_goal=goal
        )

    def observe(self):
        return {key: np.zeros(3, np.float32) for key in self.observation_space}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.calls += 1
        differs = achieved_goal != desired_goal
        match self.style:
            case "vectorised":
                return -differs.sum(axis=-1)
            case "scalar":
                return -differs.sum()
            case "first axis":
                return -differs.sum(axis=0)
            case "branching":
                return -len([place for place in differs if place])
        return info["distance"]


def make_counter(length=3):
    return Counter(length)
