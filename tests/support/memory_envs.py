"""Envs that need memory or hide something from the actor, and the slow twin of the cells."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Shows a sign in its first observation only, and pays 1 if the last action repeats it.

    The second number says that the last step has come. Without memory the best mean is 0.5.
    """

    def __init__(self, continuous=False, rich=False, lengths=(3, 4, 5), render_mode=None):
        self.continuous, self.rich, self.lengths = continuous, rich, lengths
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2 + rich)
        self.observation_space = signs = spaces.Box(-1, 1, (2,))
        if rich:
            image = spaces.Box(0, 255, (36, 36, 1), np.uint8)
            self.observation_space = spaces.Dict(signs=signs, image=image)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = int(self.np_random.integers(2)), self.np_random.choice(self.lengths)
        return self.show(2 * self.cue - 1)

    def step(self, action):
        assert self.continuous or action < 2
        self.left -= 1
        is_right = int(np.ravel(action)[0] > 0) == self.cue
        obs, info = self.show(0)
        return obs, float(is_right and not self.left), not self.left, False, info

    def show(self, sign):
        signs = np.float32([sign, self.left == 1])
        if not self.rich:
            return signs, {}
        image = self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)
        return {"signs": signs, "image": image}, {"action_mask": np.int8([1, 1, 0])}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class CutCue(Cue):
    """A time limit ends it after three steps, and the last reward tells the sign."""

    def __init__(self):
        super().__init__(lengths=(3,))

    def step(self, action):
        self.left -= 1
        return self.show(0)[0], float(self.cue and not self.left), False, not self.left, {}


class Robot(gymnasium.Env):
    """One step, which pays what only the key `privileged_state` tells, plus 1 for a right guess."""

    def __init__(self, continuous=False):
        self.observation_space = spaces.Dict(
            state=spaces.Box(-1, 1, (1,)), privileged_state=spaces.Box(0, 20, (2,))
        )
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.bonus = self.np_random.choice([-1, 1], 2)
        hidden = np.float32([10 + self.bonus, 10])
        self.obs = {"state": np.float32([self.side]), "privileged_state": hidden}
        return self.obs, {}

    def step(self, action):
        is_right = (np.ravel(action)[0] > 0) == (self.side > 0)
        return self.obs, float(is_right + 2 * self.bonus), True, False, {}


def plain_step(memory, features, state):
    """One step by torch's own cell, with the weights of `memory`."""
    weights = memory.from_input.weight, memory.recurrent_weight.T, memory.from_input.bias
    no_bias = torch.zeros_like(weights[2])
    if memory.state_size == memory.size:
        return torch.gru_cell(features, state, *weights, no_bias)
    return torch.cat(torch.lstm_cell(features, state.chunk(2, dim=1), *weights, no_bias), dim=1)


def plain_loop(memory, features, is_first, state):
    """The outputs [B, L, size] for `features` [B, L, inputs], a step at a time."""
    outputs = []
    for t in range(features.shape[1]):
        state = plain_step(memory, features[:, t], torch.where(is_first[:, t, None], 0, state))
        outputs.append(state[:, : memory.size])
    return torch.stack(outputs, dim=1)
