"""A simulator that steps thousands of envs with a few NumPy operations, and a curriculum for it.

python examples/batched_env.py
fastrl train sac py:examples.batched_env:Docking --num-envs 1024 --steps 2e6
"""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import fastrl


class Docking(VectorEnv):
    """A craft in the plane must come to rest at the origin, within 100 steps."""

    max_episode_steps = 100

    def __init__(self, num_envs, distance=10.0):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (4,))  # Position, velocity.
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.distance = distance
        self.state = np.zeros((num_envs, 4), np.float32)
        self.time = np.zeros(num_envs, int)

    def set_distance(self, distance):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._begin(np.ones(self.num_envs, bool))
        return self.state, {}

    def step(self, actions):
        position, velocity = self.state[:, :2], self.state[:, 2:]
        velocity += 0.05 * actions
        position += velocity
        self.time += 1
        gap, speed = np.linalg.norm(position, axis=1), np.linalg.norm(velocity, axis=1)
        has_docked = (gap < 0.5) & (speed < 0.2)
        is_late = ~has_docked & (self.time >= self.max_episode_steps)
        # The rows that end begin again at once, so their last observation goes into the info.
        info = {"final_obs": self.state.copy(), "is_success": has_docked}
        self._begin(has_docked | is_late)
        return self.state, 10.0 * has_docked - 0.01 * gap, has_docked, is_late, info

    def _begin(self, rows):
        self.state[rows] = 0
        self.state[rows, :2] = self.np_random.uniform(-1, 1, (rows.sum(), 2)) * self.distance
        self.time[rows] = 0


class FromFurtherAway(fastrl.Callback):
    """Training starts near the dock. Evaluation has an env of its own, at the full distance."""

    def on_update(self, run):
        run.call_envs("set_distance", min(10.0, 2 + 16 * run.steps / run.config.steps))


def main(**settings):
    settings = {"num_envs": 1024, "steps": 3_000_000} | settings
    return fastrl.train("ppo", Docking, callbacks=[FromFurtherAway()], **settings)


if __name__ == "__main__":
    summary = main().summary
    print(f"{summary['eval_success_rate']:.0%} dock, at {summary['steps_per_second']:,.0f} steps/s")
