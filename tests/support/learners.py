"""Learners on made-up data, with no environment."""

from unittest import mock

import numpy as np
import torch

from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.collect.actor import Actor, empty_rollout
from fastrl.collect.memory import memory_extras
from fastrl.config.on_policy import RolloutConfig
from fastrl.config.registry import find_algorithm
from fastrl.engine import Compiler
from fastrl.launch import learner_type
from fastrl.nets.inputs import as_tensors
from fastrl.spec import MASK_KEY, BoxActions, DiscreteActions, EnvSpec, FieldSpec
from fastrl.training.loops.base import Loop
from fastrl.training.normalizers import Normalizers


def vector(*shape, dtype="float32"):
    return FieldSpec(kind="vector", shape=shape, dtype=dtype)


def discrete(*sizes, masked=False):
    shape = (len(sizes),) if len(sizes) > 1 else ()
    return DiscreteActions(
        shape=shape, dtype="int64", sizes=sizes, starts=(0,) * len(sizes), masked=masked
    )


def continuous(width, low=-1.0, high=1.0, dtype="float32"):
    return BoxActions(shape=(width,), dtype=dtype, low=(low,) * width, high=(high,) * width)


def spec_of(actions, obs=None, history=1, **fields):
    sole = {"obs": obs or vector(3)}
    return EnvSpec(fields=fields or sole, actions=actions, is_dict=bool(fields), history=history)


CATEGORY = FieldSpec(kind="category", shape=(2,), dtype="int32", sizes=(3, 2), starts=(1, 0))
IMAGE = FieldSpec(kind="image", shape=(36, 40, 3), dtype="uint8", channels_last=True)


def random_obs(spec, rng, rows):
    obs = spec.zeros(rows)
    for key, field in spec.fields.items():
        if field.kind == "category":
            obs[key][:] = rng.integers(field.sizes, size=obs[key].shape) + field.starts
        elif field.kind == "image":
            obs[key][:] = rng.integers(256, size=obs[key].shape)
        else:
            obs[key][:] = rng.normal(1, 2, obs[key].shape)
    if spec.masked:
        obs[MASK_KEY] = rng.random(obs[MASK_KEY].shape) < 0.5
        obs[MASK_KEY][:, np.cumsum(spec.choices.sizes) - 1] = True
    return obs


def learn_from(rollout, learner, last_obs, progress):
    """What the on-policy loop does with a full rollout."""
    with Normalizers(learner).observing(rollout):
        learner.update(last_obs, progress)


class Rig:
    """A learner, and `update` to give it random data once."""

    def __init__(self, algo, spec, *, compiler=None, encoder=None, **settings):
        algorithm = find_algorithm(algo)
        self.spec, self.rng = spec, np.random.default_rng(1)
        self.config = config = algorithm.config(**{"hidden": (16, 8), **settings})
        if isinstance(config, RolloutConfig):
            extras = Actor.extras | memory_extras(config.sequencing)
            self.data = empty_rollout(spec, config.horizon, config.num_envs, extras)
        else:
            self.data = blank_transitions(spec, config.batch_size)
        torch.manual_seed(0)
        compiler = compiler or Compiler("off")
        setup = Setup(spec=spec, encoder=encoder, rng=np.random.default_rng(2), compile=compiler)
        self.learner = learner_type(algorithm, config)(config, setup, self.data)
        self.policy = self.learner.policy

    def update(self):
        if isinstance(self.data, Transitions):
            self._fill_transitions()
            self.learner.begin_burst(1000 * self.learner.gradient_steps)
            self.learner.update()
        else:
            self._fill_rollout()
            last_obs = random_obs(self.spec, self.rng, self.config.num_envs)
            learn_from(self.data, self.learner, last_obs, 0.5)

    def _experience(self, rows):
        obs = random_obs(self.spec, self.rng, rows)
        action, log_prob = self.policy.step(obs, self.policy.draw_noise(self.rng, rows))
        return obs, action, log_prob, self.rng.normal(size=rows)

    def _fill_rollout(self):
        self.data.clear()
        while not self.data.full:
            obs, action, log_prob, reward = self._experience(self.config.num_envs)
            terminated, truncated, reset = self.rng.random((3, self.config.num_envs)) < 0.1
            flags = {"terminated": terminated, "truncated": truncated, "valid": ~reset}
            self.data.add(obs=obs, action=action, log_prob=log_prob, reward=reward, **flags)

    def _fill_transitions(self):
        batch, rows = self.data, self.config.batch_size
        obs, action, _, reward = self._experience(rows)
        next_obs, next_action, _, _ = self._experience(rows)
        discount, weight = self.rng.random((2, rows))
        fill(batch, action=action, reward=reward, discount=discount, weight=weight)
        fill(batch, obs=obs, next_obs=next_obs, next_action=next_action)


def blank_transitions(spec, rows):
    return Transitions(
        obs=as_tensors(spec.zeros(rows)),
        action=torch.from_numpy(spec.zero_actions(rows)),
        reward=torch.zeros(rows),
        next_obs=as_tensors(spec.zeros(rows)),
        discount=torch.zeros(rows),
        weight=torch.ones(rows),
        next_action=torch.from_numpy(spec.zero_actions(rows)),
        td_error=torch.zeros(rows),
    )


def fill(batch, **values):
    for name, value in values.items():
        target = getattr(batch, name)
        for key, part in value.items() if isinstance(value, dict) else [(None, value)]:
            (target[key] if key else target).copy_(torch.as_tensor(part))


@torch.no_grad()
def set_layer(layer, weight, bias):
    layer.weight[:] = torch.as_tensor(weight)
    layer.bias[:] = torch.as_tensor(bias)


def weights_of(module):
    return torch.cat([tensor.flatten().float() for tensor in module.state_dict().values()])


def learner_of(train, algo, env, **settings):
    """Trains, and gives the learner rather than the run."""
    made, make = [], Loop.make_learner

    def keep(loop, *arguments, **keywords):
        made.append(loop)
        return make(loop, *arguments, **keywords)

    with mock.patch.object(Loop, "make_learner", keep):
        train(algo, env, **settings)
    return made[0].learner
