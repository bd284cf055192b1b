import os
import time
from pathlib import Path
from types import SimpleNamespace

import envpool
import numpy as np
import psutil
import pytest
from env_play import assert_matches_spec, assert_same_steps, idle, play
from numpy.testing import assert_array_equal

from fastrl.envs import make_envs
from fastrl.envs.make import env_seeds
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import MASK_KEY, SOLE_KEY, BoxActions, FieldSpec

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def public_fields(obs, prefix=""):
    if not isinstance(obs, dict):
        return {prefix.removesuffix(".") or SOLE_KEY: obs}
    return {k: v for key in obs for k, v in public_fields(obs[key], f"{prefix}{key}.").items()}


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("CartPole-v1", None),
        ("Pendulum-v1", 7),
        ("FrozenLake-v1", None),
        ("HalfCheetah-v4", 7),
        ("CheetahRun-v1", 7),  # Repeats its last reward on reset rows.
        ("MiniGrid-DoorKey-5x5-v0", 7),
        ("Snake-v1", None),
        ("RobotWarehouse-v0", None),  # An integer Box of actions, with a mask for each.
        ("Play2048-v1", None),
    ],
)
def test_steps_agree_with_the_public_interface(name, limit):
    limits = {"max_episode_steps": limit} if limit else {}
    envs = make_envs(name, num_envs=3, seed=4, threads=2, **limits)
    first, actions, steps = play(envs, 120)

    twin = envpool.make_gymnasium(name, num_envs=3, seed=env_seeds(4, 3), num_threads=1, **limits)

    def assert_same_observations(ours, theirs, info):
        assert_matches_spec(envs, ours)
        theirs = public_fields(theirs)
        if "legal_action_mask" in info:
            theirs[MASK_KEY] = info["legal_action_mask"]
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_array_equal(ours[key].ravel(), theirs[key].ravel())

    assert_same_observations(first, *twin.reset())
    valid, scores, lengths, episodes = np.ones(3, bool), np.zeros(3), np.zeros(3, int), []
    for action, step in zip(actions, steps, strict=True):
        obs, reward, terminated, truncated, info = twin.step(
            action.reshape(3, *twin.action_space.shape)
        )
        assert_same_observations(step.obs, obs, info)
        assert_array_equal(step.reward, reward * valid, strict=True)
        assert_array_equal(step.terminated, terminated, strict=True)
        assert_array_equal(step.truncated, truncated, strict=True)
        assert_array_equal(step.valid, valid, strict=True)
        scores += reward * valid
        lengths += valid
        valid = ~(terminated | truncated)
        for env in np.flatnonzero(~valid):
            episodes.append((env, pytest.approx(scores[env], abs=1e-4), lengths[env], None))
            scores[env] = lengths[env] = 0
    assert envs.pop_episodes() == episodes
    assert envs.steps == sum(step.valid.sum() for step in steps)


def test_thread_count_does_not_change_trajectories():
    one, three = (
        play(make_envs("LunarLander-v3", num_envs=4, seed=1, threads=threads), 150)[2]
        for threads in (1, 3)
    )
    assert_same_steps(one, three)


def test_cheap_families_take_one_thread_and_close_returns_them():
    def threads_of(name):
        process = psutil.Process(os.getpid())
        before = {thread.id for thread in process.threads()}
        with make_envs(name, num_envs=8, seed=0, threads=4):
            started = {thread.id for thread in process.threads()} - before
        time.sleep(0.1)
        assert not started & {thread.id for thread in process.threads()}
        return len(started)

    assert threads_of("LunarLander-v3") == threads_of("CartPole-v1") + 3


@pytest.mark.parametrize(("name", "follows"), [("CartPole-v1", True), ("LunarLander-v3", False)])
def test_only_a_cheap_pools_own_threads_follow_the_caller_to_its_core(name, follows):
    process, cores = psutil.Process(), os.sched_getaffinity(0)
    own_name = Path("/proc/thread-self/comm").read_text()
    before = {thread.id: os.sched_getaffinity(thread.id) for thread in process.threads()}
    with make_envs(name, num_envs=2, seed=0) as envs:
        started = {thread.id for thread in process.threads()} - before.keys()
        envs.reset()
        for core in sorted(cores)[:2]:
            os.sched_setaffinity(0, {core})
            try:
                envs.step(np.zeros((2, 1), np.int64))
            finally:
                os.sched_setaffinity(0, cores)
            places = {frozenset(os.sched_getaffinity(each)) for each in started}
            assert places == {frozenset({core} if follows else cores)}
        envs.step(np.zeros((2, 1), np.int64))
        others = {thread.id for thread in process.threads()} & before.keys()
        assert all(os.sched_getaffinity(each) == before[each] for each in others)
    assert Path("/proc/thread-self/comm").read_text() == own_name


@pytest.mark.parametrize("evaluation", [False, True])
def test_only_the_allocator_of_a_pool_for_training_gives_way(evaluation):
    before = {thread.id for thread in psutil.Process().threads()}
    with make_envs("CartPole-v1", num_envs=64, seed=0, evaluation=evaluation) as envs:
        envs.reset()
        for _ in range(3000):
            envs.step(np.zeros((64, 1), np.int64))
        started = [each for each in psutil.Process().threads() if each.id not in before]
        *allocators, worker = sorted(started, key=lambda each: each.user_time + each.system_time)
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        assert os.getpriority(os.PRIO_PROCESS, worker.id) == usual
        priorities = {os.getpriority(os.PRIO_PROCESS, each.id) for each in allocators}
        assert priorities == {usual if evaluation else 19}


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Play2048-v1", "Knapsack-v1", "Pendulum-v1"])
def test_time_limit_holds_even_where_envpool_ignores_it(name):
    envs = make_envs(name, num_envs=2, seed=0, max_episode_steps=3)
    first, _, steps = play(envs, 8)
    assert envs.episode_limit == 3
    assert [step.truncated.all() for step in steps] == [False, False, True, False] * 2
    assert [step.valid.all() for step in steps] == [True, True, True, False] * 2
    assert not any(step.terminated.any() for step in steps)
    if name == "CliffWalking-v1":  # Always starts in the same square.
        assert_array_equal(steps[3].obs[SOLE_KEY], first[SOLE_KEY])


@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 500), ("Blackjack-v1", None)])
def test_own_time_limit_is_reported(name, limit):
    assert make_envs(name, num_envs=1, seed=0).episode_limit == limit


def test_info_and_success_come_from_valid_rows():
    envs = make_envs(
        "FetchReach-v4", num_envs=2, seed=0, max_episode_steps=3, info_keys=["distance"]
    )
    steps = play(envs, 8)[2]
    distances = [
        np.linalg.norm(step.obs["achieved_goal"] - step.obs["desired_goal"], axis=1)[step.valid]
        for step in steps
    ]
    assert envs.pop_info() == {"distance": pytest.approx(np.concatenate(distances).mean())}
    assert envs.pop_info() == {}
    assert [episode.success for episode in envs.pop_episodes()] == [
        distance < 0.05 for distance in (*distances[2], *distances[6])
    ]


@pytest.mark.parametrize(
    ("name", "actions", "message"),
    [
        ("MiniGrid-Empty-5x5-v0", [[0], [7]], "env 1 was given action 7, outside 0 to 6"),
        ("CartPole-v1", [[-1], [0]], "env 0 was given action -1"),
        ("CartPole-v1", [[2**32], [0]], "env 0 was given action 4294967296"),
        ("CartPole-v1", [[0.9], [0]], "must be integers"),
        ("CartPole-v1", [[0]], r"shape \(2, 1\)"),
        ("CartPole-v1", None, r"shape \(2, 1\)"),
        ("BipedalWalker-v3", [[0] * 4, [0, 0, np.nan, 0]], "env 1 was given a non-finite action"),
        ("BipedalWalker-v3", [[0] * 3] * 2, r"shape \(2, 4\)"),
    ],
)
def test_bad_actions_never_reach_the_pool(name, actions, message):
    envs = make_envs(name, num_envs=2, seed=0)
    envs.reset()
    with pytest.raises(TrainingError, match=message):
        envs.step(actions)
    assert idle(envs).valid.all()


def test_actions_are_clipped_before_they_cost_anything():
    def reward_of(strength):
        envs = make_envs("HalfCheetah-v4", num_envs=1, seed=0)
        assert envs.spec.actions == BoxActions(
            shape=(6,), dtype="float64", low=(-1.0,) * 6, high=(1.0,) * 6
        )
        envs.reset()
        return envs.step(np.full((1, 12), strength, np.float32)[:, ::2]).reward

    assert reward_of(10) == reward_of(1) != reward_of(0.5)


def test_option_that_crashes_envpool_is_refused():
    with pytest.raises(UsageError, match="Pong-v5 with noop_max=0: it crashes"):
        make_envs("Pong-v5", num_envs=1, seed=0, options={"noop_max": 0})


def test_atari_trains_on_lives_and_signs_but_reports_whole_games():
    envs = make_envs("SpaceInvaders-v5", num_envs=1, seed=0)
    assert envs.spec.fields == {SOLE_KEY: FieldSpec(kind="image", shape=(84, 84), dtype="uint8")}
    assert envs.spec.history == 4
    _, actions, steps = play(envs, 1200)
    game = envs.pop_episodes()[0]

    twin = envpool.make_gymnasium("SpaceInvaders-v5", seed=env_seeds(0, 1), episodic_life=True)
    twin.reset()
    score = length = lives = 0
    for action, step in zip(actions, steps, strict=True):
        obs, reward, terminated, _, info = twin.step(action[:, 0])
        assert_array_equal(step.obs[SOLE_KEY], obs)
        assert step.reward == np.sign(reward)
        score, length, lives = score + reward[0], length + step.valid[0], lives + terminated[0]
        if info["terminated"][0]:
            break
    assert lives == 3
    assert game == (0, score, length, None)


def test_atari_evaluation_has_neither_lives_nor_clipping():
    envs = make_envs("SpaceInvaders-v5", num_envs=1, seed=0, history=2, evaluation=True)
    first, _, steps = play(envs, 1200)
    assert first[SOLE_KEY].shape == (1, 2, 84, 84)
    game = envs.pop_episodes()[0]
    assert [step.terminated[0] for step in steps].index(True) == game.length - 1
    assert sum(step.reward[0] for step in steps[: game.length]) == game.score > 0


@pytest.mark.parametrize("batch_size", [2, 1])
def test_a_policy_that_never_fires_loses_breakout_in_evaluation_too(batch_size):
    envs = make_envs("Breakout-v5", num_envs=2, seed=0, evaluation=True, batch_size=batch_size)
    envs.reset()
    ids, ends = np.arange(2), 0
    while not envs.episodes and envs.steps < 1000:
        envs.send(np.zeros((len(ids), 1), int), ids)
        ids, step = envs.recv()
        ends += step.terminated.sum()
    assert ends == envs.episodes > 0


def test_atari_evaluation_shows_the_frames_of_training():
    def frames_acted_on(evaluation):
        envs = make_envs("Breakout-v5", num_envs=2, seed=0, evaluation=evaluation)
        seen, games = [envs.reset()[SOLE_KEY][1]], []
        while not games and envs.steps < 1000:
            step = idle(envs)
            if not step.terminated[1]:
                seen.append(step.obs[SOLE_KEY][1])
            games = [episode for episode in envs.pop_episodes() if episode.env == 1]
        return seen, games

    (trained, games), (evaluated, same_games) = frames_acted_on(False), frames_acted_on(True)
    assert len(games) == 1
    assert games == same_games
    assert_array_equal(trained, evaluated)


def test_atari_reset_begins_a_new_game():
    envs = make_envs("Breakout-v5", num_envs=1, seed=0, info_keys=["lives"])
    play(envs, 100)
    assert envs.pop_info()["lives"] < 5
    envs.reset()
    idle(envs)
    assert envs.pop_info() == {"lives": 5}


def test_colour_atari_frames_are_stacked_whole():
    envs = make_envs("Pong-v5", num_envs=1, seed=0, options={"gray_scale": False})
    stack = envs.reset()[SOLE_KEY][0]
    assert stack.shape == (4, 3, 84, 84)
    assert_array_equal(stack[0], stack[3])
    assert (stack[0, 0] != stack[0, 2]).any()


@pytest.mark.parametrize(
    ("shape", "players", "message"),
    [([-1, 2], 1, "gives 2 rewards a step"), ([-1], 3, "which has 3 players")],
)
def test_more_than_one_reward_a_step_is_refused(monkeypatch, shape, players, message):
    """As in EnvPool 1.2.9's deep-sea-treasure-v0 and MPE2/SimpleSpread-v3."""
    spec = SimpleNamespace(
        state_array_spec={"reward": SimpleNamespace(shape=shape)},
        config=SimpleNamespace(max_num_players=players),
    )
    monkeypatch.setattr(envpool, "make_spec", lambda _: spec)
    with pytest.raises(UsageError, match=message):
        make_envs("CartPole-v1", num_envs=2, seed=0)
