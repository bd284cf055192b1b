"""All that a run is made from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fastrl.config.recipe import Recipe
from fastrl.envs import EnvSource
from fastrl.envs.simulator import GoalReward
from fastrl.nets.trunk import Encoder
from fastrl.training.run import Callback


@dataclass(frozen=True, kw_only=True)
class Job:
    """A recipe, and the user's code that it can only name."""

    recipe: Recipe
    env: EnvSource
    encoder: Encoder | None = None
    goal_reward: GoalReward | None = None
    callbacks: Sequence[Callback] = ()
    loop: str | None = None  # In place of the config's.
    first_step: int = 0  # Where the count of new environments begins; above 0 after a resume.
    created: float = field(default_factory=time.perf_counter)

    def changed(self, *, learner: type | None = None, **settings: Any) -> Self:
        recipe = self.recipe
        algorithm = replace(recipe.algorithm, learner=learner or recipe.algorithm.learner)
        config = replace(recipe.config, **settings)
        return replace(self, recipe=replace(recipe, algorithm=algorithm, config=config))
