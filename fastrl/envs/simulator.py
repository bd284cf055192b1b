"""What a source of environments gives to `Envs`, which adds all that the sources share."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from fastrl.spec import Array, EnvSpec, Observations

GoalReward: TypeAlias = Callable[[Array, Array], Array]  # [B, G], [B, G] -> float32 [B]

# The `info` entries that have a meaning, in order of preference.
SUCCESS_KEYS = ("is_success", "success")
MASK_INFO_KEYS = ("legal_action_mask", "action_mask")


class Outcome(NamedTuple):
    """One unchecked step of every environment, in arrays that nothing else holds."""

    obs: Observations
    reward: Array  # float32 [N]
    terminated: Array
    truncated: Array
    # [N], read where an episode ends; NaN if that one does not say. A simulator gives it either
    # on every step that ends an episode, or never.
    success: Array | None
    info: dict[str, Array]  # [N, ...] for each key that was asked for; NaN where it is absent.
    score: Array | None = None  # The game's own points, where `reward` is not those.
    game_over: Array | None = None  # The game's own end, where `terminated` is not that.


class Simulator(Protocol):
    """Environments that step together, each spending the step after an episode on its reset."""

    spec: EnvSpec
    episode_limit: int | None

    def reset(self) -> Observations: ...

    def step(self, actions: Array) -> Outcome:
        """Takes checked actions, [N, *shape] in the environment's dtype, and may keep them."""

    def info_names(self) -> list[str]:
        """The `info` keys known so far."""

    def goal_reward(self) -> GoalReward | None: ...

    def close(self) -> None: ...
