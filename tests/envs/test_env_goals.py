import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import Counter, Goals

from fastrl.envs import make_envs
from fastrl.errors import TrainingError


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("FetchReach-v4", 12),
        ("FetchReachDense-v4", 12),
        ("FetchPush-v4", 2),
        ("PointMaze_Open-v3", 200),
        ("PointMaze_OpenDense-v3", 200),
    ],
)
def test_shipped_rewards_are_what_the_environment_pays(name, steps):
    envs = make_envs(name, num_envs=8, seed=0)
    goal_reward = envs.goal_reward()
    obs = envs.reset()
    paid = []
    for _ in range(steps):
        # Heading slowly for the goal crosses the threshold of success in small steps.
        offset = obs["desired_goal"] - obs["achieved_goal"]
        actions = np.pad(5 * offset, ((0, 0), (0, 1))) if "Fetch" in name else offset / 4
        obs, reward, *_ = envs.step(actions)
        restated = goal_reward(obs["achieved_goal"], obs["desired_goal"])
        assert_allclose(restated, reward, rtol=1e-6, strict=True)
        paid.extend(reward)
    assert len(set(paid)) > 1 or name == "FetchPush-v4"


@pytest.mark.parametrize("source", ["CartPole-v1", "HandReach-v0", "gym:CartPole-v1", Counter])
def test_other_environments_have_none(source):
    assert make_envs(source, num_envs=1, seed=0).goal_reward() is None


ACHIEVED = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0]], np.float32)  # Square, to invite mix-ups.
DESIRED = np.zeros((3, 3), np.float32)


@pytest.mark.parametrize(
    ("style", "workers"),
    [("vectorised", 0), ("scalar", 0), ("first axis", 0), ("branching", 0), ("scalar", 1)],
)
def test_own_reward_is_used_however_it_is_written(style, workers):
    with make_envs(
        lambda: Goals(style), num_envs=2, seed=0, workers=workers, max_episode_steps=5
    ) as envs:
        goal_reward = envs.goal_reward()
        for rows in (1, 3, 2, 0):
            expected = np.array([0, -1, -2][:rows], np.float32)
            assert_array_equal(goal_reward(ACHIEVED[:rows], DESIRED[:rows]), expected, strict=True)


def test_vectorised_reward_is_called_once_a_batch():
    env = Goals()
    goal_reward = make_envs(lambda: env, num_envs=1, seed=0).goal_reward()
    goal_reward(ACHIEVED, DESIRED)
    env.calls = 0
    goal_reward(ACHIEVED, DESIRED)
    assert env.calls == 1


def test_reward_that_needs_info_is_explained():
    goal_reward = make_envs(lambda: Goals("needs info"), num_envs=1, seed=0).goal_reward()
    with pytest.raises(TrainingError, match="from the two goals alone"):
        goal_reward(ACHIEVED, DESIRED)
