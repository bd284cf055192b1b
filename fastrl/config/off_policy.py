"""The settings of all that learn from a replay buffer, and DQN's."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from fastrl.config.agents import AgentSettings
from fastrl.config.base import MAX_STEPS, Activation, RunConfig
from fastrl.config.memory import ReplayMemorySettings, Sequencing
from fastrl.config.q_values import MAX_ATOMS, EpsilonSettings, QHeadSettings, Support
from fastrl.config.settings import setting, value_unless_redeclared
from fastrl.config.workers import ReplayWorkerSettings
from fastrl.errors import UsageError

CriticLoss: TypeAlias = Literal["squared", "huber"]

_FEW_SEQUENCES = 4
_LARGEST_ATOM = 1e30
_LEAST_ATOM_GAP = 1e-6  # Relative to their size. Closer ones would be one number in float32.

DATASET_HELP = "Learn from this Minari dataset, recorded run or .npz; steps are then updates."


def anchor_paths(config: RunConfig, *names: str) -> None:
    """So that a run resumes from any directory. What is no path may be a Minari id."""
    for name in names:
        if (given := getattr(config, name)) and os.path.exists(given):  # noqa: PTH110
            object.__setattr__(config, name, str(Path(given).absolute()))


def episode_chance(part: str) -> float:
    return setting(1.0, f"Chance that an episode uses {part}.", low=0, high=1)


def _require_fit(support: Support) -> None:
    atoms, low, high = support
    if max(abs(low), abs(high)) > _LARGEST_ATOM:
        raise UsageError(
            f"atoms reach up to {_LARGEST_ATOM:g} in size; for larger returns, lower reward_scale"
        )
    if (high - low) / atoms < _LEAST_ATOM_GAP * max(abs(low), abs(high), 1e-20):
        raise UsageError(
            f"{atoms} atoms do not fit between min_return {low:g} and max_return {high:g}; "
            "give the lowest and the highest discounted return"
        )


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentSettings, EpsilonSettings, ReplayWorkerSettings, RunConfig):
    """For algorithms that learn from a replay buffer."""

    dataset: str | None = setting(None, DATASET_HELP)
    prefill: str | None = setting(
        None, "Load this dataset into the replay buffer before the first step."
    )

    batch_size: int = setting(256, "Transitions in one gradient step.", low=1, high=2**20)
    learning_starts: int = setting(1000, "Steps before the first update.", low=0, high=MAX_STEPS)
    train_every: int = setting(
        1, "Env steps between bursts of gradient steps.", low=1, high=MAX_STEPS
    )
    gradient_steps: int = setting(
        1, "Gradient steps for every train_every env steps.", low=1, high=10**6
    )
    tau: float = setting(0.005, "Polyak rate of the target networks; 1 copies.", above=0, high=1)
    critic_loss: CriticLoss = setting("squared", "The loss of the TD error.")
    min_return: float | None = setting(
        None, "Clip TD targets from below. With atoms, the lowest atom."
    )
    max_return: float | None = setting(
        None, "Clip TD targets from above. With atoms, the highest atom."
    )
    reward_clip: float | None = setting(None, "Clip rewards to plus or minus this.", above=0)
    reward_scale: float = setting(1.0, "Multiply rewards by this, after clipping.", above=0)
    normalize_reward: bool = setting(
        False,
        "Divide rewards by the running root mean square of those that are not 0, or with atoms, "
        "by the return's standard deviation.",
    )

    buffer_size: int = setting(1_000_000, "Transitions kept for replay.", low=1, high=2**31 - 1)
    n_step: int = setting(
        1, "Rewards summed before bootstrapping, for n-step returns.", low=1, high=1000
    )
    replay: Literal["uniform", "prioritized"] = setting("uniform", "How transitions are drawn.")
    priority_alpha: float = setting(0.6, "The exponent of priorities; 0 is uniform.", low=0, high=1)
    priority_beta: float = setting(0.4, "Importance-sampling exponent; rises to 1.", low=0, high=1)
    her: Literal["future", "final", "episode"] | None = setting(
        None, "Hindsight replay: which reached goals replace the desired one."
    )
    her_probability: float = setting(0.8, "Share of transitions given a new goal.", low=0, high=1)
    goal_terminates: bool = setting(False, "For her: reaching the goal ends the env's episode.")

    random_steps: int | None = setting(
        None, "Steps of random actions at the start; by default learning_starts.", low=0
    )
    epsilon_spread: float = setting(
        0.0, "Env i of N uses epsilon ** (1 + spread * i / (N - 1)).", low=0
    )
    epsilon_probability: float = episode_chance("random actions")
    parameter_noise: float = setting(
        0.0,
        "Explore with noise on the weights, scaled so that actions move this far.",
        low=0,
        high=1,
    )
    parameter_noise_probability: float = episode_chance("perturbed weights")

    num_envs: int = 1
    hidden: tuple[int, ...] = (256, 256)
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers and self.is_offline:
            raise UsageError("learning from a dataset cannot use Ray workers; leave workers at 0")
        self.check_workers(self.num_envs)
        anchor_paths(self, "dataset", "prefill")
        if self.dataset is not None and self.prefill is not None:
            raise UsageError("dataset takes no env steps, and prefill does; give only one")
        if self.her and self.replay == "prioritized":
            raise UsageError(
                "her needs replay uniform: a transition gets a new goal at each draw, "
                "so its last TD error says little about its next. If a preset turned her on, "
                "--her none turns it off"
            )
        low, high = self.min_return, self.max_return
        if low is not None and high is not None and low > high:
            raise UsageError(f"min_return {low} is above max_return {high}")
        if self.normalize_reward and (low, high, self.reward_scale) != (None, None, 1):
            raise UsageError(
                "normalize_reward chooses the scale of rewards and values as the run goes; "
                "leave out reward_scale, min_return and max_return, or give --no-normalize-reward"
            )
        if support := self.return_support:
            _require_fit(support)
        if sequencing := self.sequencing:
            self._check_memory(sequencing)
        if self.buffer_size < (least := self.num_envs * self.window):
            steps = "burn_in plus sequence_length" if sequencing else "n_step"
            raise UsageError(f"buffer_size must be at least num_envs times {steps}, {least:,}")

    def _check_memory(self, sequencing: Sequencing) -> None:
        obstacles = {
            "a dataset, which holds no states to begin sequences from": self.is_offline,
            "prefill, which holds no states to begin sequences from": self.prefill,
            "her, which relabels single transitions": self.her,
            "parameter_noise, whose perturbed policy would need a state too": self.parameter_noise,
            "target sarsa": self.learns_next_action,
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise UsageError(f"memory does not work with {obstacle}; leave one of the two out")
        if self.n_step > sequencing.length:
            raise UsageError(
                f"n_step {self.n_step} is above sequence_length {sequencing.length}, "
                "and rewards are summed within a sequence"
            )

    @property
    def window(self) -> int:
        """The steps in a row that one draw from the replay buffer reads."""
        return self.sequencing.steps if self.sequencing else self.n_step

    @property
    def is_offline(self) -> bool:
        return self.dataset is not None

    @property
    def rows_per_update(self) -> int:
        return self.batch_size

    @property
    def learns_next_action(self) -> bool:
        """Whether transitions carry the action that followed them."""
        return False

    @property
    def return_support(self) -> Support | None:
        """None unless the critic is categorical."""
        return None

    def _support_within(self, atoms: int, usual_limit: float) -> Support:
        low = -usual_limit if self.min_return is None else self.min_return
        return Support(atoms, low, usual_limit if self.max_return is None else self.max_return)

    def updates_due(self, env_steps: int) -> int:
        """The total of gradient steps that are due after this many env steps."""
        return max(env_steps - self.learning_starts, 0) // self.train_every * self.gradient_steps

    def progress_at(self, env_steps: int) -> float:
        """It lags by `train_every` steps, so that a decaying rate is not 0 in the last burst."""
        lag = self.train_every if self.dataset is None else 0
        return max(env_steps - lag, 0) / self.steps

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if (sequencing := self.sequencing) and sequencing.per_batch(
            self.batch_size
        ) < _FEW_SEQUENCES:
            yield (
                f"batch_size counts transitions, so {self.batch_size:,} are few sequences of "
                f"{sequencing.length:,} steps. Raise --batch-size, and --train-every with it."
            )
        if self.dataset is None and not self.updates_due(self.steps):
            yield (
                f"This run will not learn: its {self.steps:,} steps end before the first update, "
                f"after learning_starts ({self.learning_starts:,}) and train_every more."
            )

    def epsilon_at(self, env_steps: int) -> float:
        return self._epsilon_after(env_steps, self.steps)

    def beta_at(self, env_steps: int) -> float:
        return self.priority_beta + min(env_steps / self.steps, 1) * (1 - self.priority_beta)


@dataclass(frozen=True, kw_only=True)
class DQNConfig(QHeadSettings, ReplayMemorySettings, OffPolicyConfig):
    """Deep Q-learning, or with atoms and noisy layers, Rainbow."""

    target: Literal["max", "double", "sarsa"] = setting(
        "double",
        "The next action in the TD target: the target network's best (max), the online network's "
        "best (double), or the one taken (sarsa).",
    )
    target_every: int | None = setting(
        1000, "Steps between target updates; none updates it after every gradient step.", low=1
    )
    atoms: int | None = setting(
        None,
        "Learn a distribution of returns (C51) on this many atoms, from min_return (-10) to "
        "max_return (10).",
        low=2,
        high=MAX_ATOMS,
    )
    noisy: bool = setting(False, "Explore by learned noise on the weights, in place of epsilon.")

    hidden: tuple[int, ...] = (64, 64)
    batch_size: int = 32
    train_every: int = 4
    tau: float = 1.0
    critic_loss: CriticLoss = "huber"
    max_grad_norm: float | None = 10.0
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05

    @property
    def learns_next_action(self) -> bool:
        return self.target == "sarsa"

    @property
    def sequencing(self) -> Sequencing | None:
        return self.in_replay(1, self.n_step)

    @property
    def return_support(self) -> Support | None:
        atoms = value_unless_redeclared(self, DQNConfig, "atoms")
        return None if atoms is None else self._support_within(atoms, 10.0)

    @property
    def has_noisy_layers(self) -> bool:
        return value_unless_redeclared(self, DQNConfig, "noisy")

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.target_every is None and self.tau == 1:
            yield "With target_every none and tau 1, the target does not trail. Lower tau."
        if self.target_every and self.tau < 1 and self.target_every / self.tau > self.steps / 10:
            yield (
                f"The target moves by tau only every {self.target_every:,} steps. "
                "For soft updates, also give --target-every none."
            )
