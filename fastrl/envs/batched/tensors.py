"""The torch side of simulators that give tensors. Only such a simulator imports this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.envs.batched.infos import columns_of
from fastrl.envs.batched.reader import fitted, part_at
from fastrl.envs.batched.simulator import BatchedSimulator
from fastrl.envs.simulator import SUCCESS_KEYS, Outcome
from fastrl.spec import MASK_KEY, Array, BoxActions, DiscreteActions

Tensors = dict[str, Tensor]


def on_device(actions: Any, device: torch.device) -> Any:
    if isinstance(actions, dict):
        return {key: on_device(part, device) for key, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(on_device(part, device) for part in actions)
    return torch.as_tensor(actions, device=device)


class TorchStream:
    """From `lend` to `take_back`, torch's global generators are a simulator's own.

    So what else draws, such as an evaluation, does not change its course.
    """

    def __init__(self) -> None:
        self._own: dict[torch.Generator, Tensor] = {}
        self._callers: dict[torch.Generator, Tensor] = {}

    def lend(self) -> None:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._callers = {generator: generator.get_state() for generator in generators}
        for generator in self._callers.keys() & self._own.keys():
            generator.set_state(self._own[generator])

    def seed(self, seed: int) -> None:
        for generator in self._callers:
            generator.manual_seed(seed)

    def take_back(self) -> None:
        callers, self._callers = self._callers, {}
        for generator, state in callers.items():
            self._own[generator] = generator.get_state()
            generator.set_state(state)


class TensorStep(NamedTuple):
    """The simulator's own tensors, which its next step may write over."""

    obs: Tensors  # What the next actions are for.
    final_obs: Tensors | None  # Where an episode has ended. None if they are lost.
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


class TensorEnvs:
    """The sibling of `Envs` for a simulator on the learner's GPU: a step waits for nothing.

    So the numbers that logs need stay there too, until `pop_outcomes` fetches them all at once.
    """

    def __init__(self, simulator: BatchedSimulator, info_keys: Sequence[str]) -> None:
        self._simulator, self._info_keys = simulator, info_keys
        self._num_envs = simulator.batching.num_envs
        self._device = device = torch.device(simulator.batching.device or "cpu")
        self._shapes = {key: blank.shape for key, blank in simulator.spec.zeros().items()}
        self._absent = torch.full((self._num_envs,), torch.nan, device=device)
        self._unread: list[Tensor] = []
        actions = simulator.spec.actions
        assert isinstance(actions, BoxActions | DiscreteActions)
        self._actions, self._dtype = actions, getattr(torch, actions.dtype)
        limits = (
            (actions.low, actions.high) if isinstance(actions, BoxActions) else (actions.starts,)
        )
        self._limits = [torch.tensor(each, device=device) for each in limits]

    def step(self, actions: Tensor) -> TensorStep:
        """Takes [N, width], as `Envs.step` does."""
        is_box, count = isinstance(self._actions, BoxActions), self._num_envs
        actions = actions.clamp(*self._limits) if is_box else actions + self._limits[0]
        actions = actions.to(self._dtype).reshape(count, *self._actions.shape)
        with self._simulator.running():
            raw = self._simulator.convention.step(actions)
            reward = fitted("reward", raw.reward, count).detach().float()
            terminated = fitted("terminated", raw.terminated, count).bool()
            truncated = fitted("truncated", raw.truncated, count).bool()
            final = (
                None if raw.final_obs is None else self._fields(raw.final_obs, "final observation")
            )
            step = TensorStep(
                self._fields(raw.obs, "observation"), final, reward, terminated, truncated
            )
            ended = terminated | truncated
            last = {key: values for key, values, _ in columns_of(raw.final_info)}
            usual = {key: values for key, values, _ in columns_of(raw.info)}
            success = next((last[key] for key in SUCCESS_KEYS if key in last), None)
            logged = (
                torch.where(ended, self._numbers(last.get(key)), self._numbers(usual.get(key)))
                for key in self._info_keys
            )
            is_lost = (truncated & ~terminated) * (final is None)
            columns = reward, terminated, truncated, is_lost, self._numbers(success), *logged
            self._unread.append(torch.stack([column.float() for column in columns]))
        return step

    def pop_outcomes(self) -> list[Outcome]:
        """Of the steps since the last call, without their observations. This waits for the GPU."""
        table: Array = torch.stack(self._unread).cpu().numpy()
        self._unread = []
        if table[:, 3].any():
            self._simulator.say_final_obs_is_lost()
        outcomes = []
        for reward, terminated, truncated, _, success, *logged in table:
            info = dict(zip(self._info_keys, logged, strict=True))
            outcomes.append(
                Outcome(None, {}, reward, terminated > 0, truncated > 0, np.floor(success), info)
            )
        return outcomes

    def _fields(self, obs: Any, what: str) -> Tensors:
        return {
            key: fitted(
                "action mask" if key == MASK_KEY else f"{what} {key!r}",
                part_at(obs, path, key).detach(),
                self._num_envs,
                self._shapes[key],
            )
            for key, path in self._simulator.reader.paths.items()
        }

    def _numbers(self, value: Any) -> Tensor:
        """[N]. A value with no row for each env counts for them all."""
        if value is None:
            return self._absent
        if not isinstance(value, Tensor):
            return torch.full_like(self._absent, float(np.mean(value)))
        value = value.detach().to(self._device).float()
        if value.shape[:1] != (self._num_envs,):
            return value.mean().expand(self._num_envs)
        return value.reshape(self._num_envs, -1).mean(1)
