"""Settings that the learners of Q-values share, with replay or without."""

from dataclasses import dataclass
from typing import NamedTuple

from fastrl.config.settings import setting

MAX_ATOMS = 1024


class Support(NamedTuple):
    """The evenly spaced returns, or atoms, to which a categorical critic gives probabilities."""

    atoms: int
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class EpsilonSettings:
    """A mixin for algorithms that take some actions at random."""

    epsilon_start: float = setting(0.0, "Chance of a random action at the start.", low=0, high=1)
    epsilon_end: float = setting(
        0.0, "Chance of a random action once epsilon has decayed.", low=0, high=1
    )
    epsilon_fraction: float = setting(
        0.1, "Share of the run over which epsilon decays.", low=0, high=1
    )

    def _epsilon_after(self, env_steps: float, steps: int) -> float:
        moved = min(env_steps / max(self.epsilon_fraction * steps, 1), 1)
        return self.epsilon_start + moved * (self.epsilon_end - self.epsilon_start)


@dataclass(frozen=True, kw_only=True)
class QHeadSettings:
    """A mixin for algorithms whose policy gives each discrete action a value."""

    dueling: bool = setting(
        False, "Use a dueling head: a state value plus each action's advantage."
    )
    candidates: str | None = setting(
        None, "The observation key that holds each action's features, [actions, features]."
    )
