"""A new algorithm, from outside the package: DeepMellow (Kim et al. 2019).

It is Q-learning with a soft maximum in place of a target network. This script is the `fastrl`
command with that algorithm added, and it compiles, resumes and exports as the others do:

    python examples/deep_mellow.py train mellow CartPole-v1 --omega 20
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.cli import main
from fastrl.extend import (
    Algorithm,
    Knobs,
    Meter,
    OffPolicyConfig,
    Optimizer,
    Setup,
    Transitions,
    minimize,
    register,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class MellowConfig(OffPolicyConfig):
    """Q-learning with mellowmax, and no target network."""

    omega: float = setting(10.0, "How close mellowmax is to the maximum.", above=0)

    steps: int = 50_000
    num_envs: int = 8
    hidden: tuple[int, ...] = (64, 64)
    batch_size: int = 128
    train_every: int = 8
    n_step: int = 10
    lr: float = 1e-3
    epsilon_start: float = 1.0
    epsilon_end: float = 0.02


def mellowmax(values: Tensor, legal: Tensor, *, omega: Tensor) -> Tensor:
    """Between the legal values' mean and their maximum. [B, A], [B, A] -> [B]."""
    scaled = torch.where(legal, omega * values, -1e9)  # Finite, as a final state may allow nothing.
    return (scaled.logsumexp(1) - legal.sum(1).clamp(min=1).log()) / omega


class Mellow:
    saved = ("policy", "optimizer", "meter", "gradient_steps")

    def __init__(self, config: MellowConfig, setup: Setup, batch: Transitions) -> None:
        self.config, self.batch = config, batch
        self.policy = setup.make_policy(config, "q")
        setup.place.adopt(self.policy)
        self.optimizer = Optimizer(self.policy.parameters(), config.main_optimizer, setup.place)
        self.knobs = Knobs(setup.place, omega=config.omega)
        self.meter = Meter("loss", place=setup.place)
        self.gradient_steps = 0
        self._compiled_step = setup.compile(self._gradient_step)

    def _gradient_step(self) -> None:
        batch = self.batch
        with torch.no_grad():
            values = self.policy(batch.next_obs).values
            legal = batch.next_obs.get("action_mask", torch.ones_like(values, dtype=torch.bool))
            next_value = mellowmax(values, legal, omega=self.knobs.omega)
        error = self.policy(batch.obs).of(batch.action) - batch.reward - batch.discount * next_value
        batch.td_error.copy_(error.detach().abs())
        loss = (batch.weight * error.square()).mean()
        minimize(loss, self.optimizer)
        self.meter.add(loss=loss)

    def begin_burst(self, env_steps: int) -> None:
        self.optimizer.follow_schedule(self.config.progress_at(env_steps))

    def update(self) -> None:
        self._compiled_step()
        self.gradient_steps += 1
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means()


register(Algorithm("mellow", MellowConfig, Mellow, actions=("discrete",)))

if __name__ == "__main__":
    sys.exit(main())
