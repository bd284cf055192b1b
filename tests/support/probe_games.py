"""Small PettingZoo envs whose transitions, values and best moves are known."""

from collections import defaultdict

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv, ParallelEnv


class Spaces:
    observed, acted = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def observation_space(self, agent):
        return self.observed

    def action_space(self, agent):
        return self.acted

    def seed(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)


class Team(Spaces, ParallelEnv):
    """A subclass gives `begin`, `see` and `pay`."""

    possible_agents, length = ("ann", "bob"), 1

    def __init__(self):
        self.metadata = {}

    def reset(self, seed=None, options=None):
        self.seed(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.begin()
        return {name: self.see(name) for name in self.agents}, {name: {} for name in self.agents}

    def step(self, actions):
        rewards = {name: self.pay(name, actions) for name in self.agents}
        self.time += 1
        is_over = self.time == self.length
        self.agents = [] if is_over else self.agents
        obs, ended = {name: self.see(name) for name in rewards}, dict.fromkeys(rewards, is_over)
        return obs, rewards, ended, dict.fromkeys(rewards, False), {name: {} for name in rewards}

    def begin(self):
        self.bits = dict(zip(self.agents, self.rng.integers(2, size=2).tolist(), strict=True))

    def see(self, name):
        return np.zeros(2, np.float32)


class Roles(Team):
    """Both see the same, and each is paid for taking the action of its own number."""

    def pay(self, name, actions):
        return float(actions[name] == self.possible_agents.index(name))


class Neighbours(Team):
    """Each sees a bit of its own, and is paid the other's."""

    def see(self, name):
        return np.float32([self.bits[name], 0])

    def pay(self, name, actions):
        return sum(self.bits.values()) - self.bits[name]


class Secret(Team):
    """They are paid a bit that only the state has."""

    def pay(self, name, actions):
        return self.bits["ann"]

    def state(self):
        return np.float32([self.bits["ann"]])


class Pennies(Team):
    def pay(self, name, actions):
        return 1 if (actions["ann"] == actions["bob"]) == (name == "ann") else -1


class Turns(Spaces, AECEnv):
    """A subclass gives `begin`, `observe` and `move`, which selects the next agent."""

    possible_agents = ("first", "second")

    def __init__(self):
        super().__init__()
        self.metadata = {}

    def reset(self, seed=None, options=None):
        self.seed(seed)
        self.agents, self.time = [], 0
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        self.begin()

    def join(self, *names):
        for name in names:
            self.agents.append(name)
            self.rewards[name] = self._cumulative_rewards[name] = 0
            self.terminations[name] = self.truncations[name] = False
            self.infos[name] = {}

    def step(self, action):
        name = self.agent_selection
        if self.terminations[name] or self.truncations[name]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[name] = 0
        self._clear_rewards()
        self.time += 1
        self.move(name, action)
        self._accumulate_rewards()
        self._deads_step_first()

    def begin(self):
        self.join(*self.possible_agents)
        self.agent_selection = "first"

    def pass_the_turn(self):
        self.agent_selection = "second" if self.agent_selection == "first" else "first"

    def finish(self, **rewards):
        self.rewards |= rewards
        self.terminations = dict.fromkeys(self.agents, True)


class Nim(Turns):
    """They take 1 to 3 stones in turn, and the last one wins. A multiple of 4 is lost."""

    observed = Dict({"stones": Discrete(8), "action_mask": MultiBinary(3)})
    acted = Discrete(3)

    def begin(self):
        super().begin()
        self.stones = int(self.rng.integers(4, 8))

    def observe(self, name):
        return {"stones": self.stones, "action_mask": np.arange(1, 4) <= self.stones}

    def move(self, name, action):
        assert action < self.stones
        self.stones -= action + 1
        if not self.stones:
            self.finish(**{each: 1 if each == name else -1 for each in self.agents})
        self.pass_the_turn()


class Recall(Turns):
    """Each is shown a bit at its first turn, and is paid for repeating it at its third."""

    def begin(self):
        super().begin()
        self.bits = dict(zip(self.agents, self.rng.integers(2, size=2).tolist(), strict=True))

    def observe(self, name):
        return np.float32([2 * self.bits[name] - 1 if self.time < 2 else 0, self.time // 2])

    def move(self, name, action):
        self.rewards[name] = float(self.time > 4 and action == self.bits[name])
        if self.time == 6:
            self.finish()
        self.pass_the_turn()


class Diary:
    """Agents come and go at random. No observation repeats, and `diary` has what each led to.

    It maps an observation's number to (action, reward, the next number, terminated, truncated).
    """

    possible_agents = ("a", "b", "c")
    acted = Discrete(3)

    def open_diary(self, diary, returns):
        self.diary, self.returns, self.numbers, self.moved = diary, returns, {}, {}

    def renumber(self, name):
        self.numbers[name] = int(self.rng.integers(1, 2**24))

    def observe(self, name):
        return np.float32([self.numbers[name], self.possible_agents.index(name)])

    def note_reward(self, name):
        reward = float(self.rng.integers(-3, 4))
        self.totals[name] += reward
        if name in self.moved:
            self.moved[name][2] += reward
        return reward

    def note_news(self, name, terminated, truncated):
        self.renumber(name)
        if name in self.moved:
            number, action, reward = self.moved.pop(name)
            self.diary[number] = action, reward, self.numbers[name], terminated, truncated

    def draw_ending(self):
        draw = self.rng.random()
        return draw < 0.15, 0.15 <= draw < 0.25

    def draw_newcomers(self):
        absent = (name for name in self.possible_agents if name not in self.totals)
        return [name for name in absent if self.rng.random() < 0.3]


class Crowd(Diary, Team):
    def __init__(self, diary=None, returns=None):
        super().__init__()
        self.open_diary({} if diary is None else diary, [] if returns is None else returns)

    def reset(self, seed=None, options=None):
        self.seed(seed)
        self.agents, self.totals, self.moved = ["b"], {"b": 0.0}, {}
        self.renumber("b")
        return {"b": self.observe("b")}, {"b": {}}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        rewards, terminated, truncated = {}, {}, {}
        for name in self.agents:
            self.moved[name] = [self.numbers[name], int(actions[name]), 0.0]
            rewards[name] = self.note_reward(name)
            terminated[name], truncated[name] = ending = self.draw_ending()
            self.note_news(name, *ending)
        for name in self.draw_newcomers():
            self.totals[name], rewards[name], terminated[name], truncated[name] = 0, 0, False, False
            self.renumber(name)
        self.agents = [name for name in rewards if not (terminated[name] or truncated[name])]
        if not self.agents:
            self.returns.append(np.mean(list(self.totals.values())))
        obs = {name: self.observe(name) for name in rewards}
        return obs, rewards, terminated, truncated, {name: {"time": 2} for name in rewards}


class Queue(Diary, Turns):
    """Anyone may be next, also the agent that has just moved."""

    def __init__(self, diary=None, returns=None):
        super().__init__()
        self.open_diary({} if diary is None else diary, [] if returns is None else returns)

    def begin(self):
        self.totals, self.moved = defaultdict(float), {}
        self.welcome(["a", "b"])
        self.agent_selection = "b"

    def welcome(self, names):
        self.join(*names)
        for name in names:
            self.totals[name] = 0.0
            self.renumber(name)

    def move(self, name, action):
        self.moved[name] = [self.numbers[name], int(action), 0.0]
        self.welcome(self.draw_newcomers())
        staying = []
        for each in self.agents:
            self.rewards[each] = self.note_reward(each)
            self.terminations[each], self.truncations[each] = ending = self.draw_ending()
            if any(ending):
                self.note_news(each, *ending)
            else:
                staying.append(each)
        if staying:
            self.agent_selection = staying[self.rng.integers(len(staying))]
            self.note_news(self.agent_selection, False, False)
        else:
            self.returns.append(np.mean(list(self.totals.values())))
