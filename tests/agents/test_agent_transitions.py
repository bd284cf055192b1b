"""What reaches the learner is what each agent did and met, held against the env's own diary."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo.classic.tictactoe import tictactoe
from probe_games import Crowd, Queue, Recall, Roles

import fastrl
from fastrl.api.training import make_job
from fastrl.launch import open_loop
from fastrl.nets.normalizer import RewardScaler

QUICK = {"compile": "off", "threads": 1, "hidden": (4,), "num_envs": 3, "self_play": "off"}
POOL = {"self_play": "on", "opponent_share": 0.5, "num_envs": 4}


@contextmanager
def loop_of(algo, env, **settings):
    with open_loop(make_job(algo, env, None, "none", None, None, QUICK | settings)) as loop:
        yield loop


def rollouts_of(loop, count):
    for _ in range(count):
        yield loop.rollout, loop.collector.collect(loop.rollout)


@pytest.mark.parametrize("horizon", [1, 7])
@pytest.mark.parametrize("game", [Crowd, Queue])
@pytest.mark.parametrize("more", [{}, POOL], ids=["team", "pool"])
def test_rollouts_hold_each_transition_once_and_what_it_bootstraps_from(game, horizon, more):
    diary, seen = {}, []
    with loop_of("ppo", partial(game, diary), horizon=horizon, **more) as loop:
        for rollout, last_obs in rollouts_of(loop, 200 // horizon):
            numbers = np.vstack([rollout["obs"]["obs"][..., 0], last_obs["obs"][:, 0]])
            for at in zip(*rollout["valid"].nonzero(), strict=True):
                seen.append(int(numbers[at]))
                action, reward, after, terminated, truncated = diary[seen[-1]]
                assert (rollout["action"][at], rollout["reward"][at]) == (action, reward)
                assert rollout["terminated"][at] == terminated
                assert rollout["truncated"][at] == truncated
                assert terminated or numbers[at[0] + 1, at[1]] == after
            for name in "reward", "terminated", "truncated":
                assert not rollout[name][~rollout["valid"]].any()
            assert numbers[:-1].all()  # No row is blank.
    assert len(seen) == len(set(seen)) > 200
    assert 0.55 * len(diary) < len(seen) < 0.8 * len(diary) if more else len(seen) == len(diary)


@pytest.mark.parametrize("game", [Crowd, Queue])
def test_replay_holds_n_step_returns_of_one_agent(game):
    diary = {}
    settings = {"n_step": 2, "gamma": 0.5, "learning_starts": 10**6, "normalize_obs": True}
    with loop_of("dqn", partial(game, diary), history=2, **settings) as loop:
        for _ in range(150):
            loop.advance()
        assert len(loop.buffer) == len(diary) == loop.learner.policy.inputs.normalizer.moments[0, 0]
        batch = loop.buffer.sample(500)
    earlier = {after: number for number, (_, _, after, *_) in diary.items()}
    for row, (older, number) in enumerate(batch.obs["obs"][..., 0].astype(int).tolist()):
        assert older == earlier.get(number, number)
        action, reward, after, terminated, truncated = diary[number]
        discount = 0.5
        if not (terminated or truncated):
            _, more, after, terminated, _ = diary[after]
            reward, discount = reward + 0.5 * more, 0.25
        assert (batch.action[row], batch.reward[row]) == (action, reward)
        assert batch.discount[row] == (0 if terminated else discount)
        assert terminated or batch.next_obs["obs"][row, -1, 0] == after


@pytest.mark.parametrize("game", [Crowd, Queue])
def test_sarsa_stores_the_same_agents_next_action(game):
    diary = {}
    with loop_of("dqn", partial(game, diary), target="sarsa", learning_starts=10**6) as loop:
        for _ in range(100):
            loop.advance()
        batch = loop.buffer.sample(300)
    after = batch.next_obs["obs"][:, 0].astype(int).tolist()
    (rows,) = np.nonzero([number in diary for number in after])
    assert len(rows) > 100
    assert_array_equal(batch.next_extras["action"][rows, 0], [diary[after[r]][0] for r in rows])


@pytest.mark.parametrize("game", [Crowd, Queue])
def test_an_episodes_return_is_the_mean_over_the_agents_that_took_part(game):
    returns = []
    with loop_of("a2c", partial(game, returns=returns), horizon=50) as loop:
        loop.advance()
        assert_allclose([each.score for each in loop.pop_episodes()], returns, rtol=1e-6)
    assert len(returns) > 10


def test_a_time_limit_truncates_every_agent_and_pays_what_it_is_owed():
    with loop_of("a2c", Recall, horizon=8, max_episode_steps=5, num_envs=1) as loop:
        (rollout, _), *_ = rollouts_of(loop, 1)
        assert [each.length for each in loop.pop_episodes()] == [5, 5]
    assert rollout["truncated"].T.tolist() == [
        [False, False, True, False, False, True, False, False],
        [False, True, False, False, False, True, False, False],
    ]
    assert not rollout["terminated"].any()


def test_memory_is_each_agents_own_and_is_stored_where_a_rollout_bootstraps():
    with loop_of("a2c", Queue, horizon=9, memory="gru", memory_size=4) as loop:
        policy = loop.learner.policy
        for rollout, _ in rollouts_of(loop, 5):
            for time, column in np.argwhere(rollout["valid"][:-1] & ~rollout["terminated"][:-1]):
                before, after = rollout["state"][time : time + 2, column, 0]
                obs = rollout["obs"]["obs"][time, column]
                assert_allclose(policy.act(obs, state=before)[1], after, atol=1e-6)
                assert not rollout["is_first"][time + 1, column]
            assert not rollout["state"][rollout["is_first"]].any()


def test_absent_rows_do_not_discount_the_running_returns():
    scaler = RewardScaler(1, gamma=0.5)
    valid = np.array([[True], [False], [False]])
    scaler.update(np.float32([[4], [0], [0]]), np.zeros((3, 1), bool), valid)
    assert scaler.open_sums == [2]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_pools_rows_reach_their_own_envs_whatever_the_order(threads, monkeypatch):
    monkeypatch.setattr("fastrl.envs.envpool.simulator.useful_threads", lambda *_: threads)
    with loop_of("a2c", "TicTacToe-v1", horizon=16, num_envs=64) as loop:
        for rollout, _ in rollouts_of(loop, 10):
            boards = rollout["obs"]["obs"].reshape(16, -1, 9, 2)
            valid, ended = rollout["valid"], rollout["terminated"]
            assert_array_equal(rollout["obs"]["action_mask"][valid], ~boards[valid].any(2))
            goes_on = valid[:-1] & ~ended[:-1]
            own = boards[:-1, ..., 0] | (rollout["action"][:-1] == np.arange(9))
            assert_array_equal(boards[1:, ..., 0][goes_on], own[goes_on])
            assert not rollout["reward"][~ended].any()
            assert set(rollout["reward"][ended]) == {-1, 0, 1}
            assert valid.mean() > 0.75


def test_a_time_limit_on_a_board_game_restarts_only_the_games_that_it_cuts():
    with loop_of("a2c", "TicTacToe-v1", horizon=32, num_envs=8, max_episode_steps=6) as loop:
        for rollout, _ in rollouts_of(loop, 3):
            stones, valid = rollout["obs"]["obs"].sum((2, 3, 4)), rollout["valid"]
            assert set(stones[valid]) == set(range(6))
            assert set(stones[1:][rollout["truncated"][:-1]]) == {6}
            assert rollout["terminated"].any()
        assert {each.length for each in loop.pop_episodes()} == {5, 6}


def test_a_player_that_is_cut_off_out_of_turn_bootstraps_under_its_last_mask():
    with loop_of("dqn", tictactoe.env, max_episode_steps=3, learning_starts=10**6) as loop:
        for _ in range(20):
            loop.advance()
        batch = loop.buffer.sample(200)
    is_cut = batch.next_obs["observation"].sum((1, 2, 3)) == 3
    assert set(batch.next_obs["action_mask"][is_cut].sum(1)) == {6, 7}


def test_a_curriculum_reaches_the_env_and_infos_are_means_over_agents(train):
    class Asking(fastrl.Callback):
        def on_update(self, run):
            assert run.call_envs("see", "ann")[0].tolist() == [0, 0]
            run.log("asked", 1)

        def on_log(self, run, metrics):
            logged.update(metrics)

    logged = {}
    train("a2c", Roles, steps=20, callbacks=[Asking()])
    assert logged["asked"] == 1
    run = train("a2c", Crowd, steps=200, log_info=["time"])
    assert run.summary["eval_info"] == {"time": 2}
