"""A plain PyTorch DQN of one's own, on Gymnasium's vector envs and fastrl's prioritized buffer.

python examples/replay_dqn.py [--quick]
"""

import argparse
import copy

import gymnasium
import numpy as np
import torch
from torch import nn

from fastrl.buffers import Batch, PrioritizedReplayBuffer

NUM_ENVS = 8
LEARNING_STARTS = 1000


def td_error(q: nn.Module, target: nn.Module, batch: Batch) -> torch.Tensor:
    """Double DQN. `reward` and `discount` already account for n steps and for terminations."""
    with torch.no_grad():
        best = q(batch.next_obs).argmax(1, keepdim=True)
        returns = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
    return returns - q(batch.obs).gather(1, batch.action[:, None])[:, 0]


def train(iterations: int) -> nn.Module:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    envs = gymnasium.make_vec("CartPole-v1", NUM_ENVS)
    q = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-3)

    # Vector envs spend the step after an episode's end on the reset; the buffer drops that row.
    buffer = PrioritizedReplayBuffer(
        100_000, num_envs=NUM_ENVS, n_step=5, gamma=0.99, autoreset="next_step", seed=0
    )

    obs, _ = envs.reset(seed=0)
    for iteration in range(iterations):
        progress = iteration / iterations
        explore = rng.random(NUM_ENVS) < max(0.05, 1 - 5 * progress)
        action = np.where(explore, rng.integers(2, size=NUM_ENVS), greedy(q, obs))
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        buffer.add(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
        )
        obs = next_obs
        if buffer.num_drawable < LEARNING_STARTS:
            continue

        batch = buffer.sample(128, beta=0.4 + 0.6 * progress, to="cpu")
        error = td_error(q, target, batch)
        optimizer.zero_grad()
        (batch.weight * error**2).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.id, error.abs())
        if iteration % 100 == 0:
            target.load_state_dict(q.state_dict())
    return q


def greedy(q: nn.Module, obs: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return q(torch.from_numpy(obs)).argmax(-1).numpy()


def mean_return(q: nn.Module, episodes: int) -> float:
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        (obs, _), over = env.reset(seed=100 + episode), False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(greedy(q, obs).item())
            total, over = total + float(reward), terminated or truncated
    return total / episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    iterations, episodes = (200, 1) if parser.parse_args().quick else (6000, 10)
    torch.set_num_threads(1)
    print(f"mean return {mean_return(train(iterations), episodes):.0f}")
