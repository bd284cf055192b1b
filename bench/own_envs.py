"""Small problems in their own units, as an engineer would write them. None has a preset."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces


class Problem(gymnasium.Env):
    """A subclass gives `begin`, `observe` and `advance`, which returns (reward, terminated)."""

    length: int

    def __init__(self, discrete: bool = False) -> None:
        """With `discrete`, five choices stand in for the action, a number from -1 to 1."""
        self._levels = np.linspace(-1, 1, 5) if discrete else None
        self.action_space = spaces.Discrete(5) if discrete else spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(self.np_random)
        return np.array(self.observe(), np.float32), {}

    def step(self, action):
        value = action.item() if self._levels is None else self._levels[action]
        reward, terminated = self.advance(value, self.np_random)
        self.time += 1
        obs = np.array(self.observe(), np.float32)
        return obs, float(reward), terminated, self.time >= self.length, {}


class Battery(Problem):
    """Buys and sells power for two days: kWh, and dollars."""

    length = 48

    def begin(self, rng):
        self.charge, self.phase = 0.0, rng.uniform(0, 24)

    def price(self, ahead=0):
        return 120 + 80 * math.sin(2 * math.pi * (self.time + ahead + self.phase) / 24)  # A MWh.

    def observe(self):
        return self.charge, self.price(), self.price(3), 60 * self.time

    def advance(self, action, rng):
        bought = min(max(1000 * action, -self.charge), 4000 - self.charge)
        self.charge += bought
        return -(bought + 0.05 * abs(bought)) * self.price() / 1000, False


class Warehouse(Problem):
    """Orders stock that comes two days later: pieces, and dollars."""

    length = 60

    def begin(self, rng):
        self.stock, self.coming, self.demand = 2000.0, [0.0, 0.0], rng.uniform(500, 1500)

    def observe(self):
        return self.stock, *self.coming, self.demand

    def advance(self, action, rng):
        ordered = 1500 * (action + 1)
        self.stock += self.coming.pop(0)
        self.coming.append(ordered)
        sold = min(self.stock, max(0, rng.normal(self.demand, 150)))
        self.stock -= sold
        return 50 * sold - 30 * ordered - 2 * self.stock, False


class Stage(Problem):
    """Moves a microscope's stage to a mark: metres, and square metres."""

    length = 50

    def begin(self, rng):
        self.error, self.speed = rng.uniform(-1e-5, 1e-5), 0.0

    def observe(self):
        return self.error, self.speed

    def advance(self, action, rng):
        self.speed = 0.9 * self.speed + 2e-7 * action
        self.error += self.speed
        return -1e3 * self.error**2, False


class Corridor(Problem):
    """Pays once, at its far end: millimetres, and a prize."""

    length = 60

    def begin(self, rng):
        self.place = rng.uniform(0, 4000)

    def observe(self):
        return (self.place,)

    def advance(self, action, rng):
        self.place = max(0.0, self.place + 800 * action - 100)
        return 5000.0 * (self.place > 7000), self.place > 7000


class Boiler(Problem):
    """Holds a tank at a temperature: kelvin, watts, and a cost in cents."""

    length = 80

    def begin(self, rng):
        self.water, self.coil, self.wanted = rng.uniform(300, 360), 0.0, rng.uniform(320, 350)

    def observe(self):
        return self.water, self.coil, self.wanted

    def advance(self, action, rng):
        self.coil += 0.3 * (6000 * (action + 1) - self.coil)
        self.water += self.coil / 2500 - 0.05 * (self.water - 290)
        return -100 * abs(self.water - self.wanted) - self.coil / 100, False


class Lander(Problem):
    """Lands softly on little fuel: metres, and kilograms."""

    length = 100

    def begin(self, rng):
        self.height, self.speed, self.fuel = rng.uniform(600, 1000), -rng.uniform(20, 40), 800.0

    def observe(self):
        return self.height, self.speed, self.fuel

    def advance(self, action, rng):
        burnt = min(self.fuel, 10 * (action + 1))
        self.fuel -= burnt
        self.speed += burnt / 4 - 1.6 * 2
        self.height += self.speed
        has_landed = self.height <= 0
        return has_landed * (3000 - 40 * abs(self.speed)) - burnt, has_landed


class Dosing(Problem):
    """Keeps a concentration in its window: moles a litre, and a score in millionths."""

    length = 60

    def begin(self, rng):
        self.gut, self.blood, self.clearance = 0.0, 0.0, rng.uniform(0.05, 0.2)

    def observe(self):
        return self.gut, self.blood, self.clearance

    def advance(self, action, rng):
        self.gut = 0.6 * self.gut + 1e-6 * (action + 1)
        self.blood += 0.3 * self.gut - self.clearance * self.blood
        return 1e-6 * math.exp(-(((self.blood - 4e-6) / 1.5e-6) ** 2)), False


TUNED_ON = Battery, Warehouse, Stage, Corridor
CHECKED_ON = Boiler, Lander, Dosing
