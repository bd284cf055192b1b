"""Drives a batch of environments with random legal actions."""

import numpy as np
from numpy.testing import assert_array_equal

from fastrl.spec import MASK_KEY, BoxActions


def random_actions(envs, obs, rng):
    actions = envs.spec.actions
    if isinstance(actions, BoxActions):
        return rng.uniform(-1, 1, (envs.num_envs, actions.width)).astype(np.float32)
    scores = rng.random((envs.num_envs, sum(actions.sizes))) + obs.get(MASK_KEY, 0)
    choices = np.split(scores, np.cumsum(actions.sizes)[:-1], axis=1)
    return np.stack([choice.argmax(axis=1) for choice in choices], axis=1)


def play(envs, steps):
    """Gives the first observations, then the actions and the `Step` of each call."""
    rng = np.random.default_rng(0)
    obs = first = envs.reset()
    actions, results = [], []
    for _ in range(steps):
        actions.append(random_actions(envs, obs, rng))
        results.append(envs.step(actions[-1]))
        obs = results[-1].obs
    return first, actions, results


def idle(envs):
    """One step in which every environment is given action 0."""
    return envs.step(np.zeros((envs.num_envs, envs.spec.actions.width), np.int64))


def assert_matches_spec(envs, obs):
    def layout(arrays):
        return {key: (array.shape, array.dtype) for key, array in arrays.items()}

    assert layout(obs) == layout(envs.spec.zeros(envs.num_envs))
    assert all(array.flags.c_contiguous for array in obs.values())


def assert_same_steps(ours, theirs):
    for step, other in zip(ours, theirs, strict=True):
        assert step.obs.keys() == other.obs.keys()
        for key in step.obs:
            assert_array_equal(step.obs[key], other.obs[key], strict=True)
        for array, other_array in zip(step[1:], other[1:], strict=True):
            assert_array_equal(array, other_array, strict=True)
