"""How the state of memory travels with a batch of observations, to every network that reads it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastrl.errors import UsageError

HOW_TO_ACT = (
    "this policy has memory, so each call needs the state that the last one gave: begin with "
    "`state = policy.initial_state(n)`, then call "
    "`actions, state = policy.act(obs, state=state, reset=starts)`, where `starts` is true for "
    "each env whose observation is the first of an episode"
)


@dataclass(frozen=True)
class Recall:
    """Says that B * L rows are B sequences, one after the other, and what each begins from."""

    state: Tensor  # [B, networks, S]: the policy's, and then each critic's.
    is_first: Tensor | None = None  # bool [B, L]: an episode begins here, from a state of zeros.
    skipped: int = 0  # Steps at the start that only move the state, and get no row in the result.
    # Each network that has run leaves its last state here, under its index.
    reached: dict[int, Tensor] = field(default_factory=dict)

    def unskipped(self, rows: Tensor) -> Tensor:
        """Of the batch's rows, those that a network gives results for."""
        if not self.skipped:
            return rows
        return rows.unflatten(0, (self.state.shape[0], -1))[:, self.skipped :].flatten(0, 1)

    def state_after(self) -> Tensor:
        """As `state`. The networks that have not run keep theirs."""
        states = enumerate(self.state.unbind(1))
        return torch.stack([self.reached.get(index, before) for index, before in states], dim=1)


class Recalled(dict[str, Tensor]):
    """Observations for networks with memory. To all other code they are the usual dict."""

    def __init__(self, obs: dict[str, Tensor], recall: Recall) -> None:
        super().__init__(obs)
        self.recall = recall


def from_state(obs: dict[str, Tensor], state: Tensor | None) -> dict[str, Tensor]:
    """Rows that are each one step from a state of their own, if there is memory."""
    return obs if state is None else Recalled(obs, Recall(state))


def recall_of(obs: dict[str, Tensor]) -> Recall:
    if not isinstance(obs, Recalled):
        raise UsageError(HOW_TO_ACT)
    return obs.recall


def without_skipped(obs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(obs, Recalled):
        return obs
    return {key: obs.recall.unskipped(rows) for key, rows in obs.items()}
