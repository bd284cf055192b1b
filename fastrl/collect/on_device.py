"""Fills a rollout on the GPU from a simulator on that GPU, and waits for it once a rollout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.buffers import RolloutBuffer
from fastrl.collect.collector import RolloutSource
from fastrl.collect.memory import act_and_remember
from fastrl.envs import Envs
from fastrl.envs.batched.simulator import BatchedSimulator
from fastrl.envs.batched.tensors import TensorEnvs
from fastrl.errors import TrainingError
from fastrl.nets.critic import CriticMemory
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.spec import MASK_KEY, Observations


class TensorRollout(RolloutBuffer):
    """The fields of an empty rollout, as tensors on a device. Its collector writes into them."""

    def __init__(self, like: RolloutBuffer, device: torch.device) -> None:
        super().__init__(like.horizon, like.num_envs)

        def zeros(field: Any) -> Any:
            if isinstance(field, dict):
                return {key: zeros(part) for key, part in field.items()}
            return torch.zeros_like(torch.from_numpy(field), device=device)

        self._fields = {name: zeros(like[name]) for name in like.names}


class DeviceRolloutCollector(RolloutSource):
    """As `RolloutCollector`, with the same noise. `envs` resets the simulator and keeps logs."""

    saved = ("_rng",)
    why_inexact = "its simulator's actions stayed on the GPU"
    envs: Envs
    _obs: Tensors
    _state: Tensor  # These two are for memory, as `EnvMemory` has them on the host.
    _is_first: Tensor

    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        critics: CriticMemory,
        rng: np.random.Generator,
        info_keys: Sequence[str],
    ) -> None:
        super().__init__()
        assert isinstance(envs.simulator, BatchedSimulator)
        self.envs, self._tensor_envs = envs, TensorEnvs(envs.simulator, info_keys)
        self._policy, self._critics, self._rng = policy, critics, rng
        width, to_device = policy.spec.actions.width, policy.place.tensor
        # The mapping is affine, so two points give it.
        zero, one = (policy.mapping.in_env_units(np.full(width, x)) for x in (0.0, 1.0))
        self._stretch = None
        if zero.any() or (one != 1).any():
            self._stretch = to_device(zero), to_device(one - zero)
        self._begin_with(envs.reset())

    @property
    def env_steps(self) -> int:
        return self.envs.steps

    def restart(self, seed: int) -> None:
        self._begin_with(self.envs.restart(seed))

    @torch.no_grad()
    def collect(self, out: RolloutBuffer) -> Any:
        policy, lap, obs = self._policy, self.stopwatch.lap, self._obs
        drawn = policy.draw_noise(self._rng, out.horizon, out.num_envs)
        assert drawn is not None
        for time, noise in enumerate(policy.place.tensor(drawn)):
            acted_on = {key: storage[time].copy_(obs[key]) for key, storage in out["obs"].items()}
            if policy.has_memory:
                out["state"][time], out["is_first"][time] = self._state, self._is_first
                action, log_prob, state = act_and_remember(
                    policy, self._critics, acted_on, self._state, noise
                )
            else:
                action, log_prob = policy.sample(acted_on, noise)
            out["action"][time], out["log_prob"][time] = action, log_prob
            lap("actor")
            stretch = self._stretch
            step = self._tensor_envs.step(stretch[0] + stretch[1] * action if stretch else action)
            lap("env")
            obs, final_obs = step.obs, step.final_obs or acted_on
            for key, storage in out["final_obs"].items():
                storage[time] = final_obs[key]
            for name in "reward", "terminated", "truncated":
                out[name][time] = getattr(step, name)
            if policy.has_memory:
                self._is_first = out["terminated"][time] | out["truncated"][time]
                self._state = torch.where(self._is_first[:, None, None], 0.0, state)
            lap("buffer")
        out["valid"].fill_(True)
        out.mark_full()
        self._obs = {key: obs[key].to(each.dtype, copy=True) for key, each in out["obs"].items()}
        self._check(out["obs"])
        for outcome in self._tensor_envs.pop_outcomes():
            self.envs.count(outcome)
        lap("waiting")
        return self._obs

    def _begin_with(self, obs: Observations) -> None:
        policy, count = self._policy, self.envs.num_envs
        self._obs = {key: policy.place.tensor(values) for key, values in obs.items()}
        if policy.has_memory:
            zeros = np.repeat(
                policy.initial_state(count)[:, None], 1 + len(self._critics.trunks), 1
            )
            self._state, self._is_first = map(policy.place.tensor, (zeros, np.ones(count, bool)))

    def _check(self, stored: Tensors) -> None:
        """What `Envs` checks at each step."""
        at = f"{self.envs.name} after step {self.envs.steps}"
        for key, values in stored.items():
            if not (values.isfinite().all() and self._obs[key].isfinite().all()):
                raise TrainingError(f"{at}: it gave a non-finite observation in {key!r}")
        if MASK_KEY in stored and (choices := self.envs.spec.choices):
            masks = stored[MASK_KEY].split(list(choices.sizes), dim=2)
            if not all(mask.any(2).all() for mask in masks):
                raise TrainingError(f"{at}: a mask allows no action, though its episode goes on")
