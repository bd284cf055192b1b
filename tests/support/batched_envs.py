"""One probe problem in each batched convention, and simulators that may exist only once."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

PAY = 0.05, -1.0, 1.0
# With gamma 0.9. Bootstrapping from the next episode, or not at all, would give about 0.05.
TRUE_VALUE, OWN_VALUE = 0.05 + 0.9 * 1, 0.05 / (1 - 0.9)


def action_space(continuous):
    return spaces.Box(-2, 4, (1,)) if continuous else spaces.Discrete(2, start=3)


class Ladder(gymnasium.Env):
    """Begins in any of three states, and pays `PAY` for its one step.

    From state 0 that step is cut by a time limit, on the way to state 2. The others terminate.
    """

    def __init__(self, continuous=False):
        self.observation_space = spaces.Box(0, 1, (3,))
        self.action_space = action_space(continuous)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return np.eye(3, dtype=np.float32)[self.state], {}

    def step(self, action):
        assert self.action_space.contains(action)
        final, is_cut = np.float32([0, 0, 1]), self.state == 0
        return final, PAY[self.state], not is_cut, is_cut, {"from": self.state}


def vector(mode, make=Ladder):
    def factory(num_envs, **options):
        return SyncVectorEnv([lambda: make(**options)] * num_envs, autoreset_mode=mode)

    return factory


def baselines(make=Ladder):
    def factory(num_envs, **options):
        from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

        return VecMonitor(DummyVecEnv([lambda: make(**options)] * num_envs))

    return factory


class TensorLadder:
    """As real simulators do, it draws from torch's generator and writes over its own tensors."""

    def __init__(self, num_envs=8, continuous=False, keeps_final=True, device="cpu"):
        self.num_envs, self.keeps_final, self.device = num_envs, keeps_final, device
        self.single_observation_space = spaces.Dict(policy=spaces.Box(0, 1, (3,)))
        self.single_action_space = action_space(continuous)
        self.obs = torch.zeros(num_envs, 3, device=device)
        self.pay, self.eye = torch.tensor(PAY, device=device), torch.eye(3, device=device)

    def begin(self):
        self.state = torch.randint(3, (self.num_envs,), device=self.device)
        return {"policy": self.obs.copy_(self.eye[self.state])}

    def advance(self, actions):
        assert actions.device == self.obs.device
        assert actions.shape == (self.num_envs, *self.single_action_space.shape)
        final, state = {"policy": self.eye[2].repeat(self.num_envs, 1)}, self.state
        return (
            final,
            self.pay[state],
            state != 0,
            state == 0,
            {"from": state, "success": state == 2},
        )


class IsaacLab(TensorLadder, gymnasium.Env):
    is_vector_env = True

    def __init__(self, num_envs=8, continuous=False, keeps_final=True, device="cpu"):
        super().__init__(num_envs, continuous, keeps_final, device)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        return self.begin(), {}

    def step(self, actions):
        final, *rest, info = self.advance(actions)
        info |= {"log": {"level": torch.tensor(2.0, device=self.device)}}
        return self.begin(), *rest, info | ({"final_obs": final} if self.keeps_final else {})


class RslRl(TensorLadder):
    """It has no reset, which rsl_rl does not ask for."""

    num_actions = 1

    def get_observations(self):
        return {"policy": self.obs} if hasattr(self, "state") else self.begin()

    def step(self, actions):
        final, reward, terminated, truncated, info = self.advance(actions)
        extras = (
            info | {"time_outs": truncated} | ({"final_obs": final} if self.keeps_final else {})
        )
        return self.begin(), reward, (terminated | truncated).long(), extras


class ManiSkill(TensorLadder, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return self.begin(), {}

    def step(self, actions):
        final, reward, terminated, truncated, info = self.advance(actions)
        ended = terminated | truncated
        ends = {"final_observation": final, "_final_observation": ended}
        return (
            self.begin(),
            reward,
            terminated,
            truncated,
            ends | {"final_info": info, "_final_info": ended},
        )


KINDS = {
    **{mode.name: vector(mode) for mode in AutoresetMode},
    **{"sb3": baselines(), "isaac": IsaacLab, "rsl_rl": RslRl, "maniskill": ManiSkill},
}


class Walker(gymnasium.Env):
    """Random episodes whose course depends on the actions, and on a `level` that can be set."""

    def __init__(self, continuous=False, level=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = action_space(continuous)
        self.level = level

    def raise_level(self, by):
        self.level += float(np.sum(by))
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.place = 0, (options or {}).get("place", self.np_random.normal())
        self.start = self.place
        return np.float32([self.place, 0]), {}

    def step(self, action):
        self.time += 1
        self.place += 0.1 * float(np.sum(action)) + self.level + self.np_random.normal()
        info = {"time": self.time, "began": {"at": self.start}, "level": self.level, "word": "a"}
        has_fallen = self.np_random.random() < 0.1
        return (
            np.float32([self.place, self.time]),
            -abs(self.place),
            has_fallen,
            self.time == 7,
            info,
        )


def only_once(factory):
    """As a simulator that owns its process: it cannot be made again, even once it is closed."""

    def once(num_envs):
        if once.made:
            raise RuntimeError("Simulation context already exists.")
        once.made = env = factory(num_envs)
        env.close = lambda: once.closes.append(True)
        return env

    once.made, once.closes = None, []
    return once
