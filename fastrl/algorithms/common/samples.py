"""A rollout on the learner's device, and the minibatches that are drawn from it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastrl.buffers import RolloutBuffer
from fastrl.config.memory import Sequencing
from fastrl.cuda.placement import Feed, Operand, Placement, on_host
from fastrl.engine import Update
from fastrl.nets.distributions import Density
from fastrl.nets.inputs import Tensors
from fastrl.nets.recall import Recall, Recalled
from fastrl.spec import Array, Observations

_STEP_FIELDS = "obs", "action", "reward", "terminated", "truncated", "valid"


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, values, 0.0).sum() / valid.sum().clamp(min=1)


def standardized(values: Tensor, valid: Tensor) -> Tensor:
    centred = values - masked_mean(values, valid)
    return centred / (masked_mean(centred.square(), valid).sqrt() + 1e-8)


@dataclass(frozen=True, kw_only=True)
class Samples:
    """Rollout rows, [B, ...] each. Steps that only reset an env are kept, so shapes are static.

    Attributes:
        obs: A dict of raw observations.
        action: [B, width]. Discrete actions are indices, and bounded ones are scaled to -1..1.
        valid: False for rows that are not transitions, such as those reset steps.
        value, advantage, target: The value estimates, advantages and value targets, written by the
            `AdvantageEstimator`.
    """

    obs: Tensors
    action: Tensor
    extras: Tensors  # What the actor declares, such as each action's `log_prob` when it was taken.
    valid: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor

    def take(self, rows: Tensor) -> Self:
        def taken(field: Any) -> Any:
            if isinstance(field, dict):
                return {key: taken(part) for key, part in field.items()}
            return field.index_select(0, rows)

        return type(self)(**taken(vars(self)))

    def take_sequences(self, rows: Tensor, length: int) -> Self:
        """`rows` are sequences, one after the other. Each begins from its first stored state."""
        extras = dict(self.extras)
        state = extras.pop("state").index_select(0, rows[::length])
        taken = replace(self, extras=extras).take(rows)
        recall = Recall(state, taken.extras["is_first"].view(-1, length))
        return replace(taken, obs=Recalled(taken.obs, recall))

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the `valid` rows.

        Args:
            values: [B].

        Returns:
            A scalar.
        """
        return masked_mean(values, self.valid)

    def log_ratio(self, distribution: Density) -> Tensor:
        """The log probability ratio of each action, between the current and the behaviour policy.

        Args:
            distribution: The current policy's output for `obs`.

        Returns:
            [B], and 0 where `valid` is false.
        """
        change = distribution.log_prob(self.action) - self.extras["log_prob"]
        return torch.where(self.valid, change, 0)

    def advantages(self, *, standardize: bool) -> Tensor:
        if not standardize:
            return self.advantage
        scaled = standardized(self.advantage, self.valid)
        # A lone sample would always become 0.
        return torch.where(self.valid.sum() > 1, scaled, self.advantage)


def cut_into_sequences(horizon: int, num_envs: int, length: int) -> Array:
    """The rows of each, [sequences, length]. An env's last overlaps the one before if it must."""
    length = min(length, horizon)
    first_times = np.minimum(np.arange(0, horizon, length), horizon - length)
    firsts = first_times[:, None] * num_envs + np.arange(num_envs)
    return firsts.reshape(-1, 1) + np.arange(length) * num_envs


class DeviceRollout:
    """A rollout as device tensors, updated by `send`. On the CPU they share its memory.

    Args:
        source: The `RolloutBuffer` that the learner was given.
        place: The device placement, `setup.place`.
        sequencing: Used only by the built-in recurrent learners.

    Attributes:
        samples: The whole rollout as `Samples`.
    """

    def __init__(
        self, source: RolloutBuffer, place: Placement, sequencing: Sequencing | None = None
    ) -> None:
        self.source, self.sequencing = source, sequencing
        self._place, self._has_final_obs = place, "final_obs" in source.names
        self._feeds: list[Feed] = []
        obs = {key: self._placed(values) for key, values in source.flat("obs").items()}
        rest = [name for name in source.names if name not in ("obs", "final_obs")]
        tensors = {name: self._placed(source.flat(name)) for name in rest}
        rows = source.horizon * source.num_envs
        for name in "value", "advantage", "target":
            tensors[name] = torch.zeros(rows, device=place.device)
        self.samples = Samples(
            obs=obs,
            extras={name: tensors[name] for name in rest if name not in _STEP_FIELDS},
            **{name: tensors[name] for name in ("action", "valid", "value", "advantage", "target")},
        )
        # The same memory as the placement's operands: observations [B, ...], the rest [T, N, ...].
        self.obs = {key: place.operand(values) for key, values in self.samples.obs.items()}
        self.by_time: dict[str, Operand] = {
            name: place.operand(values.unflatten(0, (source.horizon, source.num_envs)))
            for name, values in tensors.items()
        }
        self.states = place.operand(tensors["state"]) if sequencing else None  # [B, networks, S].
        if sequencing:
            self.sequences = cut_into_sequences(source.horizon, source.num_envs, sequencing.length)
            self._all_sequences = place.tensor(self.sequences.ravel())

    def whole(self) -> Samples:
        """Within a gradient step: every row, in sequences if there is memory."""
        if not self.sequencing:
            return self.samples
        return self.samples.take_sequences(self._all_sequences, self.sequences.shape[1])

    def send(self) -> None:
        for feed in self._feeds:
            feed.send()

    def next_obs(self, last_obs: Observations) -> dict[str, Operand]:
        """What each row led to, [B, ...]. After a termination, that is the row's own again."""
        place, final = self._place, self.final_obs()
        terminated = self.by_time["terminated"].reshape(-1)
        led_to = {}
        for key, rows in self.obs.items():
            later = rows[self.source.num_envs :], place.operand(last_obs[key])
            led_to[key] = after = place.concatenate(list(later))
            if final:
                after[place.operand(final[0])] = final[1][key]
            after[terminated] = rows[terminated]
        return led_to

    def final_obs(self) -> tuple[Array, dict[str, Operand]] | None:
        """The rows that a time limit ended and that were reset at once, and what each led to.

        Some come twice, so that there are only a few sizes of batch to plan for.
        """
        source = self.source
        if not self._has_final_obs:
            return None
        (rows,) = on_host(source.flat("truncated") & ~source.flat("terminated")).nonzero()
        if not len(rows):
            return None
        rows = np.resize(rows, max(16, 1 << (len(rows) - 1).bit_length()))
        stored = source.flat("final_obs").items()
        return rows, {key: self._place.operand(values[rows]) for key, values in stored}

    def _placed(self, values: Array | Tensor) -> Tensor:
        if isinstance(values, Tensor):  # A simulator on the GPU writes there itself.
            return values
        feed = self._place.feed(values)
        self._feeds += [] if self._place.is_host else [feed]
        return feed.tensor


class RowSampler:
    """Shuffles a rollout into minibatches. A compiled step reads their indices from `rows`.

    For recurrent networks it shuffles whole sequences.

    Args:
        rollout: A `DeviceRollout`.
        most_rows: The maximum minibatch size.
        rng, place: `setup.rng` and `setup.place`.
    """

    def __init__(
        self, rollout: DeviceRollout, most_rows: int, rng: np.random.Generator, place: Placement
    ) -> None:
        self.samples = rollout.samples
        self._rollout, self._rng = rollout, rng
        total, most, self._length = len(self.samples.valid), most_rows, 1
        if sequencing := rollout.sequencing:
            (total, self._length), most = rollout.sequences.shape, sequencing.per_batch(most_rows)
        self._count = math.ceil(total / most)
        self._feed = place.feed(np.zeros(math.ceil(total / self._count) * self._length, np.int64))
        self.rows = self._feed.tensor

    def minibatch(self) -> Samples:
        """Gathers the current minibatch. Call it inside the gradient step.

        Returns:
            The minibatch as `Samples`.
        """
        if self._rollout.sequencing:
            return self.samples.take_sequences(self.rows, self._length)
        return self.samples.take(self.rows)

    def run(self, step: Update, epochs: int) -> int:
        """Calls a step once for each minibatch.

        Args:
            step: The compiled step.
            epochs: Passes over the rollout.

        Returns:
            The number of calls.
        """
        calls = 0
        for _ in range(epochs):
            for minibatch in self._minibatches():
                self._feed.array[:] = minibatch
                self._feed.send()
                step()
                calls += 1
        return calls

    def _minibatches(self) -> Array:
        rollout = self._rollout
        if not rollout.sequencing:
            return rollout.source.minibatches(len(self.rows), self._rng)
        return np.resize(self._rng.permutation(rollout.sequences), (self._count, len(self.rows)))
