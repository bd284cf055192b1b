"""CartPole and Pendulum without their velocities, which a policy must then work out from memory.

fastrl train ppo gym:examples.no_velocity:CartPoleNoVel-v1 --memory lstm
python examples/no_velocity.py
"""

import gymnasium
import numpy as np


class Positions(gymnasium.ObservationWrapper):
    def __init__(self, env_id: str, columns: list[int], render_mode: str | None = None) -> None:
        super().__init__(gymnasium.make(env_id, render_mode=render_mode).unwrapped)
        self._columns, whole = columns, self.env.observation_space
        self.observation_space = gymnasium.spaces.Box(whole.low[columns], whole.high[columns])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._columns]


def cart_pole(render_mode: str | None = None) -> gymnasium.Env:
    return Positions("CartPole-v1", [0, 2], render_mode)


def pendulum(render_mode: str | None = None) -> gymnasium.Env:
    return Positions("Pendulum-v1", [0, 1], render_mode)


gymnasium.register("CartPoleNoVel-v1", cart_pole, max_episode_steps=500)
gymnasium.register("PendulumNoVel-v1", pendulum, max_episode_steps=200)

if __name__ == "__main__":
    import fastrl

    policy = fastrl.train("ppo", "CartPoleNoVel-v1", memory="lstm").policy
    env = gymnasium.make("CartPoleNoVel-v1")
    (obs, _), state, score, has_ended = env.reset(seed=0), policy.initial_state(), 0.0, False
    while not has_ended:
        action, state = policy.act(obs, state=state)
        obs, reward, terminated, truncated, _ = env.step(action)
        score, has_ended = score + reward, terminated or truncated
    print(f"It balanced the pole for {score:.0f} steps.")
