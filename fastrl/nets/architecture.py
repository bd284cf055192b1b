"""With the environment's spec, enough to rebuild a policy without its algorithm."""

from dataclasses import dataclass

from fastrl.config.base import Activation


@dataclass(frozen=True, kw_only=True)
class Architecture:
    head: str
    hidden: tuple[int, ...]
    activation: Activation
    normalize_obs: bool
    dueling: bool = False
    candidates: str | None = None  # The field that describes each action. Only the head sees it.
    inner_rates: bool = False  # The policy carries the step sizes with which MAML adapts it.
