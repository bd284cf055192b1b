"""What a source of environments gives to `Envs`, which adds all that the sources share."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastrl.errors import UsageError
from fastrl.spec import Array, EnvSpec, Observations

GoalReward: TypeAlias = Callable[[Array, Array], Array]  # [B, G], [B, G] -> float32 [B]
Info: TypeAlias = dict[str, Any]

# The `info` entries that have a meaning, in order of preference.
SUCCESS_KEYS = ("is_success", "success")
MASK_INFO_KEYS = ("legal_action_mask", "action_mask")

# A deterministic policy can circle for ever in an environment that has no time limit.
FALLBACK_EPISODE_LIMIT = 10_000

logger = logging.getLogger(__name__)


@dataclass(slots=True)  # A named tuple takes longer to make and to read.
class Outcome:
    """One unchecked step of some environments, in arrays that nothing else holds."""

    envs: Array | None  # int64: whose each row is. None for all environments, in order.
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
    whole_info: Sequence[Info] | Info | None = None  # After `keep_info`: by row, or batched.
    final_info: Mapping[int, Info] | None = None  # After `keep_final_info`: of each row that ends.
    # If some have ended and were reset at once: all rows, as the next actions find them.
    first_obs: Observations | None = None


class Batching(NamedTuple):
    """What is known of an env that steps a whole batch in one call."""

    num_envs: int
    takes_size: bool  # Whether it was made for the number that was asked for.
    resets_at_once: bool  # In the step that ends an episode, so that there are no reset rows.
    begins_midway: bool  # It cannot be reset, and so its first episodes are not whole.
    episodes_per_reset: int  # That an evaluation may take.
    device: str | None  # Of its tensors. None if it gives arrays.


class Simulator:
    """Environments that spend the step after an episode on their reset, unless `batching` differs.

    With a batch as large as their number they step together, and `envs` is always None.
    """

    spec: EnvSpec
    episode_limit: int | None
    blank_action: Array  # One action, in the shape and dtype that `send` takes.
    cores = 1  # How many it can keep busy.
    family: str | None = None  # Among the presets, where its name does not tell.
    batching: Batching | None = None

    def reset(self) -> Observations:
        """Drops any steps in flight."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """For the next reset. Only a batched env, which evaluation may share, needs it."""
        raise NotImplementedError

    def send(self, actions: Array, envs: Array | None) -> None:
        """Takes checked actions, [N, *blank_action.shape], and may keep them."""
        raise NotImplementedError

    def recv(self) -> Outcome:
        """Waits for a batch or more of the steps in flight, of which there must be enough."""
        raise NotImplementedError

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Where envs step together, a step in flight is taken first."""
        raise UsageError(
            "call_envs needs envs that are written in Python, and EnvPool's have no methods; "
            "name Gymnasium's own version as gym:ID"
        )

    def keep_info(self) -> None:
        """From now on, outcomes hold all of `info`."""
        raise NotImplementedError

    def keep_final_info(self) -> None:
        """From now on, outcomes hold the `info` of each episode's last step."""

    def info_names(self) -> list[str]:
        """The `info` keys known so far."""
        return []

    def goal_reward(self) -> GoalReward | None:
        """Any thread may call the function."""
        return None

    def close(self) -> None:
        raise NotImplementedError


def own_copy(arguments: Any) -> Any:
    """Of the containers and arrays in a call's arguments, since an env may change what it gets."""
    if type(arguments) in (list, tuple):
        return type(arguments)(map(own_copy, arguments))
    if type(arguments) is dict:
        return {key: own_copy(value) for key, value in arguments.items()}
    return arguments.copy() if isinstance(arguments, np.ndarray) else arguments


class BatchedEnvError(UsageError):
    """A factory gave a batched env, where one env was expected. It is in `env`, if at hand."""

    env: Any = None


class Cautions:
    """Warnings about an environment, each given once however many copies of it a run makes.

    In a worker, `deliver(topic, message)` passes each new warning on to the training process.
    """

    def __init__(self, deliver: Callable[[str, str], None] | None = None) -> None:
        self._deliver = deliver
        self._topics: set[str] = set()

    def __contains__(self, topic: str) -> bool:
        return topic in self._topics

    def warn(self, topic: str, message: str) -> None:
        if topic in self._topics:
            return
        self._topics.add(topic)
        if self._deliver:
            self._deliver(topic, message)
        else:
            logger.warning(message)
