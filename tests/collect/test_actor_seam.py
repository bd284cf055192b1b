"""An actor with state and an extra of its own needs no change to any collector, loop or learner."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from inline_ray import run_workers_inline
from release_programs import Walk
from torch import nn

import fastrl
from fastrl.algorithms.ppo import PPO
from fastrl.collect.actor import Actor
from fastrl.collect.weights import Weights, tensors_of
from fastrl.training.site import Site

SHORT = {"steps": 120, "num_envs": 2, "horizon": 7, "epochs": 1, "hidden": (6,)}


class CountingActor(Actor):
    """Knows how many steps each env's episode has had."""

    saved_with_episodes = ("_ages",)
    extras: ClassVar = Actor.extras | {"age": np.zeros((), np.int64)}
    has_state = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._ages = np.zeros(SHORT["num_envs"], np.int64)

    def act(self, env_ids, obs):
        action, extras = super().act(env_ids, obs)
        age = self._ages[env_ids]
        self._ages[env_ids] += 1
        return action, extras | {"age": age}

    def reset(self, env_ids):
        self._ages[env_ids] = 0


@pytest.fixture
def rollouts(monkeypatch):
    """Each one's ages and valid flags [2, T, N], as the learner's samples hold them."""
    seen, update = [], PPO.update

    def recording_update(learner, last_obs, progress):
        samples = learner.rollout.samples
        both = torch.stack([samples.extras["age"], samples.valid])
        seen.append(both.view(2, -1, SHORT["num_envs"]).numpy())
        update(learner, last_obs, progress)

    monkeypatch.setattr(Site, "actor_type", CountingActor)
    monkeypatch.setattr(PPO, "update", recording_update)
    return seen


@pytest.mark.parametrize("where", [{}, {"collect": "async", "env_workers": 0}, {"workers": 2}])
def test_its_state_restarts_with_each_episode(train, rollouts, monkeypatch, where):
    run_workers_inline(monkeypatch)
    train("ppo", Walk, **SHORT, **where)
    age, valid = np.concatenate(rollouts, axis=1)
    assert not valid.all()
    assert not age[0].any()
    np.testing.assert_array_equal(age[1:], np.where(valid[:-1], age[:-1] + 1, 0))


def test_its_state_survives_a_resume(train, rollouts):
    train("ppo", Walk, **SHORT)
    unbroken = rollouts.copy()
    rollouts.clear()
    half = train("ppo", Walk, **SHORT | {"steps": 50})
    assert unbroken[len(rollouts)][0, 0].any()  # The cut falls within an episode.
    fastrl.resume(half, env=Walk, steps=SHORT["steps"])
    np.testing.assert_array_equal(rollouts, unbroken)


def test_packed_weights_of_mixed_dtypes_arrive_whole_and_are_a_copy():
    source, target = (nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)) for _ in range(2))
    source(torch.arange(8.0).view(4, 2))  # Moves the float statistics and the int64 count.
    expected = [each.clone() for each in tensors_of(source)]
    weights = Weights(tensors_of(source))
    packed = weights.pack()
    nn.init.zeros_(source[0].weight)
    weights.pack()
    Weights(tensors_of(target)).load(packed)
    torch.testing.assert_close(tensors_of(target), expected, rtol=0, atol=0)
