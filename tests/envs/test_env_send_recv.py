import threading

import numpy as np
import pytest
from env_play import assert_same_steps, play
from gymnasium import spaces
from numpy.testing import assert_array_equal
from toy_envs import Counter, Goals, Sampler, Scripted

from fastrl import _core
from fastrl.envs import Step, make_envs
from fastrl.errors import TrainingError, UsageError


def zeros(count):
    return np.zeros((count, 1), int)


def play_apart(envs, actions):
    """Gives env i the actions [:, i] in turn, sending in a shuffled order. Answers as `play`."""
    rng = np.random.default_rng(0)
    first, rows = envs.reset(), [[] for _ in range(envs.num_envs)]
    ids = np.arange(envs.num_envs)
    while min(map(len, rows)) < len(actions):
        ids = rng.permutation(ids)
        envs.send(np.array([actions[len(rows[env]) % len(actions)][env] for env in ids]), ids)
        ids, step = envs.recv()
        assert len(ids) >= envs.batch_size
        for row, env in enumerate(ids):
            rows[env].append(
                [{k: v[row] for k, v in step.obs.items()}, *(v[row] for v in step[1:])]
            )
    steps = []
    for at_once in list(zip(*rows, strict=False))[: len(actions)]:
        obs, *rest = zip(*at_once, strict=True)
        steps.append(Step({k: np.stack([o[k] for o in obs]) for k in first}, *map(np.stack, rest)))
    return first, steps


def sampler():
    return Sampler(spaces.Dict(x=spaces.Box(0, 1, (2,)), y=spaces.Discrete(9)))


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("CartPole-v1", {"history": 3}),
        ("Hopper-v5", {"threads": 2}),
        (sampler, {"history": 2}),
        (sampler, {"workers": 2, "info_keys": ["time"]}),
    ],
)
def test_stepping_apart_gives_each_env_the_same_trajectory(source, settings):
    with make_envs(source, num_envs=6, seed=1, **settings | {"workers": 0}) as envs:
        first, actions, steps = play(envs, 40)
        episodes = envs.pop_episodes()
    with make_envs(source, num_envs=6, seed=1, batch_size=2, **settings) as envs:
        first_apart, steps_apart = play_apart(envs, actions)
        episodes_apart = envs.pop_episodes()
    for key in first:
        assert_array_equal(first_apart[key], first[key])
    assert_same_steps(steps_apart, steps)
    assert episodes
    for env in range(6):
        own = [episode for episode in episodes if episode.env == env]
        assert [episode for episode in episodes_apart if episode.env == env][: len(own)] == own


def test_time_limit_is_imposed_on_envs_that_step_apart():
    with make_envs("Game2048-v1", num_envs=4, seed=0, batch_size=2, max_episode_steps=3) as envs:
        obs, ids = envs.reset(), np.arange(4)
        for _ in range(40):
            envs.send(obs["action_mask"].argmax(1)[:, None], ids)
            ids, (obs, *_) = envs.recv()
        assert [episode.length for episode in envs.pop_episodes()] == [3] * 20


@pytest.mark.parametrize(("source", "workers"), [("CartPole-v1", 0), (Counter, 0), (Counter, 1)])
def test_reset_drops_steps_in_flight_whatever_the_batch(source, workers):
    with make_envs(source, num_envs=5, seed=0, batch_size=3, workers=workers) as envs:
        envs.reset()
        envs.send(zeros(2), [4, 1])
        assert np.abs(envs.reset()["obs"]).max() <= 0.05
        envs.send(zeros(3), [0, 2, 3])
        assert sorted(envs.recv()[0]) == [0, 2, 3]


def test_receiving_with_too_little_in_flight_is_an_error_at_once():
    with make_envs("CartPole-v1", num_envs=4, seed=0, batch_size=2) as envs:
        envs.reset()
        envs.send(zeros(4))
        assert sorted([*envs.recv()[0], *envs.recv()[0]]) == [0, 1, 2, 3]
        with pytest.raises(TrainingError, match="needs 2 steps in flight, and there are 0"):
            envs.recv()
        envs.send(zeros(1), [3])
        with pytest.raises(TrainingError, match="and there are 1"):
            envs.recv()


@pytest.mark.parametrize(
    ("actions", "ids", "message"),
    [
        (zeros(1), [0], "env 0 was sent a second action"),
        (zeros(2), [2, 2], "env 2 was sent a second action"),
        (zeros(1), [4], "from 0 to 3"),
        (zeros(1), [-1], "from 0 to 3"),
        (zeros(1), [1.0], "list of one or more env numbers"),
        (zeros(0), [], "list of one or more env numbers"),
        (zeros(1), [1, 2], r"of shape \(2, 1\)"),
        ([[0], [5]], [1, 3], "env 3 was given action 5"),
    ],
)
def test_bad_send_is_refused_and_changes_nothing(actions, ids, message):
    with make_envs("CartPole-v1", num_envs=4, seed=0, batch_size=2) as envs:
        envs.reset()
        envs.send(zeros(1), [0])
        with pytest.raises(TrainingError, match=message):
            envs.send(actions, ids)
        envs.send(zeros(1), [2])
        assert sorted(envs.recv()[0]) == [0, 2]


def test_the_two_ways_to_step_do_not_mix():
    with pytest.raises(UsageError, match="batch_size must be a whole number from 1 to 2"):
        make_envs(Counter, num_envs=2, seed=0, batch_size=3)
    together, apart = (make_envs(Counter, num_envs=2, seed=0, batch_size=n) for n in (2, 1))
    together.reset()
    with pytest.raises(TrainingError, match="step together"):
        together.send(zeros(2), [1, 0])
    together.send(zeros(2))
    with pytest.raises(TrainingError, match="still in flight"):
        together.step(zeros(2))
    with pytest.raises(TrainingError, match=r"use send\(\) and recv\(\)"):
        apart.step(zeros(2))


def test_bad_step_names_its_env_and_not_its_row():
    envs = make_envs(lambda: Scripted(reward=lambda _: np.nan), num_envs=4, seed=0, batch_size=1)
    envs.reset()
    envs.send(zeros(1), [3])
    with pytest.raises(TrainingError, match="env 3 gave a non-finite reward"):
        envs.recv()


def test_rewards_are_filed_by_env():
    tracker = _core.EpisodeTracker(4)

    def record(ids, rewards, ends=False):
        flags = np.full(len(ids), ends)
        tracker.record(np.float32(rewards), flags, flags, env_ids=np.array(ids))

    record([3, 0], [30, 1])
    record([0, 2], [2, 20])
    record([0, 1, 2, 3], [0] * 4, ends=True)
    assert [total for _, total, _ in tracker.pop_finished()] == [3, 0, 20, 30]
    for ids in [4], [-1], [0.0]:
        with pytest.raises((ValueError, TypeError), match="env_ids"):
            record(ids, [0])


def test_another_thread_can_ask_for_goal_rewards_while_workers_step():
    with make_envs(Goals, num_envs=2, seed=0, workers=1, batch_size=1) as envs:
        reward, answers = envs.goal_reward(), []
        goals = np.zeros((3, 3), np.float32), np.tri(3, dtype=np.float32)
        asker = threading.Thread(target=lambda: answers.extend(reward(*goals) for _ in range(200)))
        envs.reset()
        ids = np.arange(2)
        asker.start()
        while asker.is_alive():
            envs.send(zeros(len(ids)), ids)
            ids = envs.recv()[0]
    assert_array_equal(answers, [[-1, -2, -3]] * 200)
