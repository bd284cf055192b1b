"""Stable-Baselines3's SAC on fastrl's buffer, with 3-step returns.

python examples/replay_sb3.py [--quick]
"""

import argparse

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from fastrl.buffers import ReplayBuffer

GAMMA = 0.99


class FastReplay:
    """The two calls that SB3 makes of a replay buffer, for array observations."""

    def __init__(self, size, observation_space, action_space, device, n_envs, n_step, **_):
        self.buffer = ReplayBuffer(size, num_envs=n_envs, n_step=n_step, gamma=GAMMA, seed=0)
        self.device = device

    def add(self, obs, next_obs, action, reward, done, infos):
        truncated = [info.get("TimeLimit.truncated", False) for info in infos]
        self.buffer.add(
            obs=obs,
            action=action.reshape(len(infos), -1),
            reward=reward,
            next_obs=next_obs,  # SB3 has already put the final observation here.
            terminated=done != truncated,
            truncated=truncated,
        )

    def sample(self, batch_size, env=None):
        assert env is None, "this adapter does not apply VecNormalize"
        batch = self.buffer.sample(batch_size, to=self.device)
        reward, discount = batch.reward[:, None], batch.discount[:, None]
        done = (discount == 0).float()
        return ReplayBufferSamples(batch.obs, batch.action, batch.next_obs, done, reward, discount)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    steps, episodes = (250, 1) if parser.parse_args().quick else (8000, 10)
    torch.set_num_threads(1)
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        gamma=GAMMA,
        learning_rate=1e-3,
        learning_starts=220,
        policy_kwargs={"net_arch": [64, 64]},
        replay_buffer_class=FastReplay,
        replay_buffer_kwargs={"n_step": 3},
        seed=0,
    ).learn(steps)
    print(f"mean return {evaluate_policy(model, model.get_env(), episodes)[0]:.0f}")
