"""Whole runs on the real PettingZoo, mpe2 and EnvPool: resuming, shipping and refusals."""

from functools import partial

import envpool
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from probe_games import Crowd, Nim, Queue, Roles, Secret
from stored_runs import CrashAt, assert_same_learner, untimed_rows

import fastrl
from fastrl import TrainingError, UsageError
from fastrl.envs import env_family

SPREAD = partial(simple_spread_v4.parallel_env, max_cycles=5)
STEERED = partial(SPREAD, continuous_actions=True)
SHORT = {"steps": 300, "num_envs": 4, "hidden": (8,), "lr": 0.01, "log_every": 40}
SHORT |= {"normalize_obs": True, "eval_every": 100, "checkpoint_every": 70, "eval_episodes": 2}
ON = SHORT | {"horizon": 8, "normalize_reward": True}
OFF = SHORT | {"learning_starts": 20, "train_every": 12, "batch_size": 8}
MEMORY = {"memory": "gru", "memory_size": 4}
NATIVE = {"compile": "auto", "num_envs": 24, "steps": 2000, "checkpoint_every": 300}

CASES = {
    "mappo": ("ppo", STEERED, ON | {"epochs": 1, "agent_index": True, "history": 2}),
    "batch norm": ("a2c", Crowd, ON | {"norm": "batch"}),
    "turns": ("ppo", Queue, ON | MEMORY | {"epochs": 1}),
    "board": ("ppo", "TicTacToe-v1", ON | NATIVE | {"epochs": 1, "opponents": 3}),
    "remembering pool": ("pqn", "KuhnPoker-v1", ON | MEMORY | {"epochs": 1}),
    "dqn": ("dqn", Nim, OFF | {"n_step": 2, "replay": "prioritized", "opponent_share": 0.5}),
    "sac": ("sac", STEERED, OFF | {"ou_noise": 0.1, "steps": 200}),
}


@pytest.mark.parametrize(("algo", "env", "settings"), CASES.values(), ids=CASES)
def test_after_two_crashes_a_run_ends_as_an_unbroken_one(
    train, tmp_path, caplog, algo, env, settings
):
    unbroken = train(algo, env, **settings)
    again = partial(train, algo, env, out=tmp_path / "again", resume=True, **settings)
    for share in 0.4, 0.7:
        with pytest.raises(ZeroDivisionError):
            again(callbacks=[CrashAt(share * settings["steps"])])
    run = again()
    assert "fresh episodes" not in caplog.text
    assert_same_learner(run, unbroken)
    assert untimed_rows(run) == untimed_rows(unbroken)
    assert run.summary["eval_return"] == unbroken.summary["eval_return"]
    assert fastrl.evaluate(run, env=env).mean_return == run.summary["eval_return"]
    longer = fastrl.resume(run, env=env, steps=run.steps + 50, fresh_episodes=True)
    assert longer.gradient_steps > run.gradient_steps


def test_workers_change_nothing(train):
    settings = ON | {"eval_every": 0, "epochs": 1, "self_play": "off"}
    assert_same_learner(*(train("ppo", SPREAD, env_workers=n, **settings) for n in (0, 2)))


@pytest.mark.parametrize(
    ("algo", "env", "self_play"),
    [
        ("trpo", tictactoe.env, "on"),
        ("vpg", connect_four.env, "on"),
        ("reps", rps.parallel_env, "on"),
        ("ppo", rps.env, "on"),
        ("ppo", partial(simple_spread_v4.env, max_cycles=5), "off"),
        ("td3", STEERED, "off"),
        ("xqc", STEERED, "off"),
        ("ppo", "IntersectionMultiAgent-v0", "off"),
    ],
)
def test_the_other_learners_and_kinds_of_env(train, algo, env, self_play):
    settings = OFF if algo in ("td3", "xqc") else SHORT | {"horizon": 8}
    run = train(algo, env, **settings | {"steps": 60, "max_episode_steps": 7})
    assert run.config.self_play == self_play
    assert run.gradient_steps
    assert np.isfinite(run.summary["eval_return"])


def test_every_board_game_of_envpools_plays(train):
    games = [name for name in envpool.list_all_envs() if env_family(name) == "self_play"]
    assert len(games) == 18
    for game in games:
        settings = {"steps": 20, "num_envs": 4, "horizon": 2, "hidden": (2,), "opponents": 1}
        run = train("a2c", game, max_episode_steps=12, **settings)
        assert sum(run.summary[f"eval_{x}_rate"] for x in ("win", "draw", "loss")) == 1


def test_a_group_of_seeds_gets_the_preset_and_self_play(tmp_path):
    settings = {"steps": 10, "num_envs": 2, "horizon": 2, "eval_episodes": 2, "compile": "off"}
    fastrl.train_seeds("ppo", "Othello-v1", seeds=[0], out=tmp_path / "group", **settings)
    (config,) = (tmp_path / "group").glob("*/config.toml")
    assert 'self_play = "on"' in config.read_text()
    assert 'preset_used = "self_play"' in config.read_text()


class Mixed(Roles):
    observed = Dict({"picture": Box(0, 255, (36, 36, 3), np.uint8), "floor": Discrete(2, start=5)})
    acted = Dict({"turn": Discrete(2, start=3), "push": Box(2, 4, (2,))})

    def see(self, name):
        return {"picture": np.zeros((36, 36, 3), np.uint8), "floor": 6}

    def pay(self, name, actions):
        assert self.acted.contains(actions[name])
        return 1


def test_images_categories_and_nested_actions_reach_both_ends(train, caplog):
    assert train("ppo", Mixed, steps=8, num_envs=2, horizon=2).summary["eval_return"] == 1
    assert not caplog.text


def test_the_exported_policy_takes_one_agents_observation(train, tmp_path):
    run = train("ppo", STEERED, steps=40, horizon=5, agent_index=True)
    fastrl.export(run, tmp_path / "policy.onnx")
    seen, _ = STEERED().reset(seed=0)
    obs = {"obs": np.stack(list(seen.values())), "agent_index": np.arange(3)}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    np.testing.assert_allclose(session.run(None, obs)[0], run.policy.act(obs), atol=1e-5)


@pytest.mark.parametrize("env", ["TicTacToe-v1", SPREAD, tictactoe.env])
def test_a_video_shows_every_move(train, tmp_path, env):
    run = train("a2c", env, steps=8, num_envs=1)
    (length,) = fastrl.record_video(run, tmp_path / "game.mp4", env=env, fps=10).lengths
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "game.mp4")[0] == length + 1


class Watching(fastrl.Callback):
    def on_transitions(self, run, batch):
        raise AssertionError


class Unequal(Roles):
    def action_space(self, agent):
        return Discrete(len(agent) + (agent == "bob"))


class Nameless(Roles):
    possible_agents = ()


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        (
            "ppo",
            simple_adversary_v3.parallel_env,
            {},
            "'adversary_0' has the observation .*'agent_0'",
        ),
        ("ppo", Unequal, {}, r"'ann' has the action space Discrete\(3\), and 'bob' has"),
        ("ppo", Nameless, {}, "possible_agents"),
        ("ppo", Roles(), {}, "a function that returns a new gymnasium.Env or PettingZoo env"),
        ("ppo", lambda env=Roles(): env, {}, "a new environment on every call"),  # noqa: B008
        ("ppo", Roles, {"eval_env": "CartPole-v1"}, "for evaluation"),
        ("ppo", Roles, {"actor_keys": ["global_state"]}, "actor_keys"),
        ("ppo", "Hex-v1", {"collect": "async"}, "rules out collect async"),
        ("a3c", "Hex-v1", {}, "rules out Ray workers"),
        ("dqn", "Hex-v1", {"her": "future"}, "rules out her"),
        ("bc", "Hex-v1", {"expert": "somewhere"}, "rules out learning from a dataset"),
        ("ppo", "Hex-v1", {"record_from": 0}, "record_from is for envs with one agent"),
        ("ppo", "Hex-v1", {"callbacks": [Watching()]}, "on_transitions is for envs with one"),
        ("a2c", "KuhnPoker-v1", {"num_envs": 60_000}, "105,000 agents to learn from"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(train, tmp_path, algo, env, settings, message):
    with pytest.raises(UsageError, match=message):
        train(algo, env, **settings)
    assert not list(tmp_path.iterdir())


def test_a_dataset_of_a_game_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match="one agent's episodes"):
        fastrl.record_dataset(train("a2c", "KuhnPoker-v1", steps=8), tmp_path / "data")


def faulty(base, **methods):
    return type(base.__name__, (base,), methods)


def vanish(self, actions):
    *_, infos = result = Roles.step(self, actions)
    return *result[:2], dict.fromkeys(infos, False), *result[3:]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (faulty(Roles, step=vanish), "'ann' left its agents, and was neither terminated"),
        (faulty(Roles, step=lambda *given: Roles.step(*given)[:4]), "must return 5 dicts"),
        (faulty(Roles, pay=lambda *_: np.nan), "non-finite reward"),
        (faulty(Roles, pay=lambda *_: [1, 2]), "the reward of 'ann' must be one number"),
        (faulty(Roles, see=lambda self, _: np.zeros(2 + self.time)), "for 'ann', its observation"),
        (faulty(Secret, state=lambda self: np.zeros(1 + self.time)), r"state\(\) had the shapes"),
        (faulty(Nim, _was_dead_step=lambda *_: None), r"step\(None\) must remove it"),
        (
            faulty(Nim, observe=lambda *_: {"stones": 1, "action_mask": np.zeros(3)}),
            "the mask of 'first' in env 0 allows no action",
        ),
    ],
)
def test_an_env_that_breaks_the_api_ends_the_run_with_the_cause(train, game, message):
    with pytest.raises(TrainingError, match=message):
        train("ppo", game, steps=100, self_play="off")


def test_a_reward_for_an_agent_that_has_left_is_named(train, caplog):
    def step(self, actions):
        obs, rewards, terminated, *rest = Roles.step(self, {"ann": 0, "bob": 1})
        return obs, rewards, terminated | {"ann": True}, *rest

    train("a2c", faulty(Roles, step=step, length=2), steps=20)
    assert "pays 'ann' while that is out of play" in caplog.text


def test_an_env_that_samples_its_spaces_repeats(train):
    class Sampling(Roles):
        def __init__(self):
            super().__init__()
            self.observed = Box(0, 1, (2,))

        def reset(self, seed=None):
            return super().reset(seed)

        def see(self, name):
            return self.observed.sample()

    assert_same_learner(*(train("a2c", Sampling, steps=50) for _ in range(2)))


def test_settings_that_have_no_effect_are_named(train, caplog):
    train("a2c", "CartPole-v1", steps=8, agent_index=True)
    train("a2c", Roles, steps=8, opponents=2)
    assert "agent_index has no effect on an env with one agent" in caplog.text
    assert "opponents has no effect without self-play" in caplog.text
