"""Learners on a device, fed as a run feeds them, with made-up steps and no environment."""

from functools import partial

import numpy as np
import pytest
import torch
from learners import (
    CATEGORY,
    IMAGE,
    continuous,
    discrete,
    learn_from,
    random_obs,
    spec_of,
    vector,
)

from fastrl.algorithms.common.learner import Setup
from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from fastrl.collect.actor import empty_rollout
from fastrl.collect.weights import PolicyCopy
from fastrl.config.on_policy import RolloutConfig
from fastrl.config.registry import find_algorithm
from fastrl.cuda.devices import Emulator
from fastrl.engine import Compiler
from fastrl.launch import learner_type
from fastrl.nets.precision import with_precision
from fastrl.spec import BoxActions
from fastrl.training.batch_samplers import (
    BatchSampler,
    DeviceSampler,
    PrefetchingSampler,
    blank_batch,
)

_ROLLOUT = {"horizon": 6, "lr_schedule": "linear"}
_EPOCHS = _ROLLOUT | {"epochs": 2, "minibatch_size": 12}
_NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "normalize_value": True}
_REPLAY = {"batch_size": 16, "lr_schedule": "linear", "steps": 8}
_PRIORITIZED = _REPLAY | {"replay": "prioritized"}
_MIXED = {"state": vector(3), "kind": CATEGORY}

CASES = {
    "ppo": ("ppo", spec_of(continuous(2)), _EPOCHS | _NORMALIZED | {"clip_schedule": "linear"}),
    "ppo-masks": ("ppo", spec_of(discrete(3, 2, masked=True), **_MIXED), _EPOCHS),
    "ppo-adaptive": ("ppo", spec_of(discrete(3)), _EPOCHS | {"lr_schedule": "adaptive"}),
    "a2c-vtrace": ("a2c", spec_of(continuous(2)), _ROLLOUT | {"collect": "async"}),
    "a2c-cnn": ("a2c", spec_of(discrete(3), IMAGE), _ROLLOUT | {"normalize_obs": True}),
    "dqn": ("dqn", spec_of(discrete(3, masked=True)), _PRIORITIZED | {"dueling": True}),
    "dqn-sarsa": ("dqn", spec_of(discrete(3)), _REPLAY | {"target": "sarsa", "target_every": 2}),
    "ddpg": ("ddpg", spec_of(continuous(2)), _REPLAY | {"normalize_obs": True}),
    "td3": ("td3", spec_of(continuous(2)), _PRIORITIZED),
    "sac": ("sac", spec_of(continuous(2)), _PRIORITIZED),
    "sac-value": ("sac", spec_of(continuous(2), **_MIXED), _REPLAY | {"value_network": True}),
    "pqn": ("pqn", spec_of(discrete(3, masked=True)), _EPOCHS | _NORMALIZED),
    "rainbow": ("dqn", spec_of(discrete(3)), _PRIORITIZED | {"atoms": 11, "noisy": True}),
    "tqc": ("sac", spec_of(continuous(2)), _PRIORITIZED | {"quantiles": 5}),
    "xqc": ("xqc", spec_of(continuous(2)), _PRIORITIZED | {"normalize_reward": False}),
}


def leave_out_inductor(monkeypatch, gpu):
    """Makes the recorded graph one launch, which the emulator captures as it does a kernel."""

    def one_launch(captured):
        return partial(gpu.launch, lambda _: captured.graph(*captured.inputs))

    monkeypatch.setattr("fastrl.engine.compiler.just_in_time", one_launch)
    for module in "engine.compiler", "engine.graphed", "training.gpu_trial":
        monkeypatch.setattr(f"fastrl.{module}.unfused", one_launch)


def emulate_gpu(monkeypatch):
    """Runs then find the emulator, which this gives, in place of a GPU."""
    pytest.importorskip("fastrl._cuda", reason="fastrl was built without the CUDA toolkit")
    gpu = Emulator()
    monkeypatch.setattr("fastrl.training.resources.missing_for_torch", list)
    monkeypatch.setattr("fastrl.training.resources.find_torch_gpu", {"cuda": gpu}.get)
    leave_out_inductor(monkeypatch, gpu)
    return gpu


class PlacedRig:
    """Its data follows from seeds alone, so that rigs in two places can be compared."""

    def __init__(self, case, place, mode="off", *, prefetches=False, encoder=None, **more):
        algo, self.spec, settings = CASES[case]
        algorithm = find_algorithm(algo)
        # Plain gradient descent does not blow rounding errors up, as Adam's division can.
        shared = {"hidden": (16, 8), "num_envs": 4, "optimizer": "sgd", "lr": 0.01}
        self.config = config = algorithm.config(**shared | settings | more)
        self._rng, self._rounds = np.random.default_rng(1), 0
        if isinstance(config, RolloutConfig):
            self.sampler, wrapper = None, None
            data = self._rollout = empty_rollout(self.spec, config.horizon, config.num_envs)
        else:
            self.sampler = self._make_sampler(place, prefetches)
            data, wrapper = self.sampler.transitions, self.sampler.wrapper
        torch.manual_seed(0)
        compiler, precision = Compiler(mode, place), (config.precision, place.device.type)
        setup = Setup(
            spec=self.spec,
            encoder=encoder,
            rng=np.random.default_rng(2),
            compile=lambda update: compiler(with_precision(update, *precision), wrapper),
            place=place,
        )
        self.learner = learner_type(algorithm, config)(config, setup, data)

    def advance(self, updates=1, reward_scale=1.0):
        self._rounds += 1
        if self.sampler is None:
            self._rollout.clear()
            while not self._rollout.full:
                log_prob = -1 - self._rng.random(self.config.num_envs)
                self._rollout.add(**self.step(reward_scale), log_prob=log_prob)
            learn_from(self._rollout, self.learner, self.obs(), self._rounds / 8)
            return
        step = self.step(reward_scale)
        next_extras = {"action": self._actions()} if self.config.learns_next_action else None
        self.learner.policy.inputs.observe(step["obs"], step["valid"])
        self.sampler.writer.add(**step, next_obs=self.obs(), next_extras=next_extras)
        self.learner.begin_burst(self._rounds)
        self.sampler.feed(self.learner.update, updates, self._rounds)

    def state(self):
        return PolicyCopy(self.learner.policy).policy.state_dict()

    def _make_sampler(self, place, prefetches):
        config, action = self.config, self.spec.zero_actions()
        next_extras = {"action": action} if config.learns_next_action else {}
        schema = {"obs": self.spec.zeros(), "action": action, "next_extras": next_extras}
        kind = PrioritizedReplayBuffer if config.replay == "prioritized" else ReplayBuffer
        device = "cpu" if place.is_host or prefetches else place.gpu
        buffer = kind(64, num_envs=config.num_envs, schema=schema, seed=3, device=device)
        parts = config, buffer, blank_batch(self.spec, config)
        if place.is_host:
            return BatchSampler(*parts)
        return (PrefetchingSampler if prefetches else DeviceSampler)(*parts, place)

    def obs(self):
        return random_obs(self.spec, self._rng, self.config.num_envs)

    def _actions(self):
        actions, kind = self.spec.zero_actions(self.config.num_envs), self.spec.actions
        if isinstance(kind, BoxActions):
            actions[:] = self._rng.uniform(-1, 1, actions.shape)
        elif kind.masked:
            actions[:] = np.array(kind.sizes) - 1  # The one that random_obs always allows.
        else:
            actions[:] = self._rng.integers(kind.sizes, size=actions.shape)
        return actions

    def step(self, reward_scale=1.0):
        terminated, truncated, reset = self._rng.random((3, self.config.num_envs)) < 0.15
        reset[0] = False
        return {
            "obs": self.obs(),
            "action": self._actions(),
            "reward": self._rng.standard_normal(self.config.num_envs, np.float32) * reward_scale,
            "terminated": terminated,
            "truncated": truncated,
            "valid": ~reset,
        }
