"""PPO with random network distillation (Burda et al. 2018), for rewards that are hard to find.

A student learns to copy a fixed, random teacher on the observations that the agent has met. Where
it still errs, an observation is new, and the agent is paid for reaching it:

    python examples/rnd.py train rnd MiniGrid-DoorKey-8x8-v0 --steps 5e5
"""

import sys
from dataclasses import dataclass

from torch import Tensor

from fastrl.cli import main
from fastrl.config import PPOConfig
from fastrl.extend import PPO, Algorithm, Samples, Setup, register, setting


@dataclass(frozen=True, kw_only=True)
class RNDConfig(PPOConfig):
    """PPO, paid for novelty."""

    curiosity: float = setting(0.1, "Weight of the reward for novelty, at first.", low=0)


class RND(PPO):
    config: RNDConfig

    def add_networks(self, setup: Setup) -> None:
        self.teacher = setup.make_network(self.policy, 32).requires_grad_(False)
        self.student = setup.make_network(self.policy, 32)

    def novelty(self, obs: dict[str, Tensor]) -> Tensor:
        return (self.student(obs) - self.teacher(obs)).square().mean(1)

    def extra_loss(self, batch: Samples, output: object) -> Tensor:
        return self.novelty(batch.obs)

    def intrinsic_reward(
        self, obs: dict[str, Tensor], action: Tensor, next_obs: dict[str, Tensor]
    ) -> Tensor:
        return self.config.curiosity * (1 - self.progress) * self.novelty(next_obs)


register(Algorithm("rnd", RNDConfig, RND, presets="ppo"))

if __name__ == "__main__":
    sys.exit(main())
