"""The algorithms by name. Learners are named rather than imported, to keep torch out."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from fastrl.config.base import RunConfig
from fastrl.config.on_policy import A2CConfig, PPOConfig
from fastrl.errors import UsageError, unknown_name
from fastrl.spec import BoxActions, EnvSpec

ActionKind: TypeAlias = Literal["discrete", "multi-discrete", "continuous"]


@dataclass(frozen=True)
class Algorithm:
    name: str
    config: type[RunConfig]  # Its base class decides which loop trains the learner.
    learner: type | str  # A class, or "module:class".
    actions: tuple[ActionKind, ...] = ("discrete", "multi-discrete", "continuous")

    def require_fit(self, spec: EnvSpec, env: str) -> None:
        kind = "discrete" if spec.actions.width == 1 else "multi-discrete"
        if isinstance(spec.actions, BoxActions):
            kind = "continuous"
        if kind not in self.actions:
            fitting = [name for name, other in ALGORITHMS.items() if kind in other.actions]
            raise UsageError(
                f"{self.name} does not fit the {kind} actions of {env}; "
                f"these do: {', '.join(fitting)}"
            )


ALGORITHMS: dict[str, Algorithm] = {}


def register(algorithm: Algorithm) -> None:
    if algorithm.name in ALGORITHMS:
        raise UsageError(f"an algorithm named {algorithm.name!r} is already registered")
    ALGORITHMS[algorithm.name] = algorithm


def find_algorithm(name: str) -> Algorithm:
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise unknown_name("algorithm", str(name), ALGORITHMS)
    return ALGORITHMS[name]


register(Algorithm("ppo", PPOConfig, "fastrl.algorithms.ppo:PPO"))
register(Algorithm("a2c", A2CConfig, "fastrl.algorithms.a2c:A2C"))
