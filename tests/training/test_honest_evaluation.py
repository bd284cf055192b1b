"""An env of evaluation's own, scenarios, sampled actions, final infos and groups of seeds."""

import json
import threading

import numpy as np
import pytest
from batched_envs import Walker, vector
from gymnasium.vector import AutoresetMode
from inline_ray import run_workers_inline
from stored_runs import rows_of
from toy_envs import Counter, Scripted

import fastrl
from fastrl import UsageError
from fastrl.cli import main

COUNTER, WALKER = "py:toy_envs:Counter", "py:batched_envs:Walker"


def longer(length=10):
    return Counter(length)


def test_best_the_target_and_the_summary_follow_the_eval_env(train):
    settings = {"steps": 400, "eval_every": 40, "target_return": 50, "env_option": {"length": 2}}
    run = train("a2c", Counter, eval_env=longer, **settings)
    assert run.summary["eval_return"] == run.summary["best_eval_return"] == 55
    assert (run.stopped_by, rows_of(run)[-1]["episode/return"]) == ("target_return", "3.0")
    assert fastrl.evaluate(run, env=longer).returns == [55]
    assert fastrl.evaluate(run, env=Counter).returns == [3]
    with pytest.raises(UsageError, match=r"uses the env py:.*longer"):
        fastrl.evaluate(run)
    with pytest.raises(UsageError, match=r"uses the eval_env py:.*longer"):
        fastrl.resume(run, env=Counter, target_return=None)
    assert fastrl.resume(run, env=Counter, eval_env=longer, target_return=None).steps >= 400


def test_options_alone_go_over_those_of_the_runs_env(train, tmp_path):
    options = {"env_option": {"continuous": True, "level": 1.0}, "eval_env_option": {"level": 2.0}}
    run = train("a2c", Walker, steps=40, eval_every=40, log_info=["level"], **options)
    row = rows_of(run)[-1]
    assert (row["info/level"], row["eval/info/level"]) == ("1.0", "2.0")
    again = fastrl.evaluate(run, env=Walker)
    assert again.mean_return == run.summary["eval_return"]
    assert again.info_means == run.summary["eval_info"]
    assert fastrl.resume(run, env=Walker, steps=80).summary["eval_info"]["level"] == 2


def test_an_option_that_toml_cannot_hold_is_asked_for_again(train):
    options = {"eval_env_option": {"length": np.array(2)}}
    run = train("a2c", Counter, steps=1, **options)
    with pytest.raises(UsageError, match="eval env option length; give it again"):
        fastrl.resume(run, env=Counter, steps=80)
    assert fastrl.resume(run, env=Counter, steps=80, **options).summary["eval_return"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_env": "CartPole-v1"}, "for evaluation: the policy is for the fields"),
        ({"eval_env": "CartPol-v1"}, "did you mean CartPole-v1"),
        ({"eval_env": 3}, "an instance of int"),
        ({"eval_env_option": {"lenght": 2}}, "for evaluation: unknown environment option"),
    ],
)
def test_a_mistake_shows_before_the_run_has_a_folder(train, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        train("a2c", Counter, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_workers_evaluate_on_it_and_send_their_infos(train, monkeypatch):
    run_workers_inline(monkeypatch)
    settings = {"workers": 2, "eval_workers": 2, "eval_episodes": 3}
    run = train("a2c", Walker, steps=1, eval_env_option={"level": 3.0}, **settings)
    assert run.summary["eval_info"]["level"] == 3


@pytest.mark.parametrize("mode", [None, *AutoresetMode], ids=str)
def test_each_scenario_is_played_once_and_shows_its_last_info(train, mode):
    env = vector(mode, Walker) if mode else Walker
    run = train("a2c", env, steps=1)
    played = fastrl.evaluate(run, env=env, reset_options=[{"place": x} for x in (3, 1, 8)])
    assert [info["began.at"] for info in played.infos] == [3, 1, 8]
    assert [info["time"] for info in played.infos] == played.lengths
    assert played.info_means == {"time": np.mean(played.lengths), "began.at": 4, "level": 0}


@pytest.mark.parametrize("settings", [{}, {"env_workers": 1}, {"workers": 1}], ids=str)
def test_a_callbacks_episodes_have_their_info_and_still_unpack_to_four(
    train, settings, monkeypatch
):
    run_workers_inline(monkeypatch)
    episodes = []
    callback = type(
        "Keep", (fastrl.Callback,), {"on_episode": lambda _, run, e: episodes.append(e)}
    )

    def env():
        return Scripted(info=lambda time: {"time": time, "lock": threading.Lock()})

    train("a2c", env, steps=30, callbacks=[callback()], **settings)
    _env, score, length, _success = episodes[0]
    assert (score, length, episodes[0].info["time"]) == (6, 3, 3)
    assert ("lock" in episodes[0].info) == (not settings)


def test_envpool_gives_final_infos(train):
    played = fastrl.evaluate(train("a2c", "Hopper-v5", steps=1))
    assert played.info_means["x_position"] == played.infos[0]["x_position"] != 0


def test_sampled_actions_repeat_with_their_seed(train):
    run = train("ppo", "Pendulum-v1", steps=1, horizon=4, max_episode_steps=20)
    usual, *sampled = (fastrl.evaluate(run, deterministic=x).returns for x in (True, False, False))
    assert sampled[0] == sampled[1] != usual
    with pytest.raises(UsageError, match="need a policy that draws them"):
        fastrl.evaluate(train("dqn", "CartPole-v1", steps=1), deterministic=False)


def test_the_command_line_selects_on_an_eval_env_and_evaluates_a_group(tmp_path, capsys):
    def run(*words):
        assert not main([str(word) for word in words])
        return capsys.readouterr().out

    group, flags = tmp_path / "group", ["--steps", 40, "--eval-episodes", 2, "--compile", "off"]
    own = ["--eval-env", WALKER, "--eval-env-option", "level=2.0"]
    assert "from the preset default" in run(
        "train", "a2c", WALKER, *flags, *own, "--seeds", 4, 7, "--out", group
    )
    found = json.loads(run("eval", group, "--env", WALKER, "--json"))
    summaries = [json.loads((group / f"seed-{n}/summary.json").read_text()) for n in (4, 7)]
    assert [each["mean_return"] for each in found["seeds"].values()] == [
        each["eval_return"] for each in summaries
    ]
    assert found["iqm"] == np.mean([each["eval_return"] for each in summaries])
    assert found["seeds"]["4"]["info_means"]["level"] == 2
    assert "  level 2\n" in run("eval", group / "seed-4", "--env", WALKER, "--sample")
    (group / "seed-7/checkpoints/best.safetensors").unlink()
    assert "seed 7  has no best checkpoint" in run(
        "eval", group, "--env", WALKER, "--checkpoint", "best"
    )

    sweep = tmp_path / "sweep.toml"
    sweep.write_text(
        f'algo = "a2c"\nenv = "{COUNTER}"\neval_env = "py:toy_envs:make_counter"\nsteps = 40\n'
        "eval_env_option = { length = 4 }\n[space]\nlr = [0.1]"
    )
    line = ["sweep", sweep, "--env", COUNTER, "--trials", 1, "--out", tmp_path / "sweep"]
    assert main(list(map(str, line))) == 2
    assert "--eval-env py:toy_envs:make_counter" in capsys.readouterr().err
    assert "return 10.0" in run(*line, "--eval-env", "py:toy_envs:make_counter")


def test_an_eval_env_of_the_runs_own_name_gets_none_of_its_options(train, caplog):
    run = train("a2c", Counter, steps=1, env_option={"length": 2}, eval_env=Counter)
    assert run.summary["eval_return"] == fastrl.evaluate(run, env=Counter).mean_return == 6
    assert "are both called" in caplog.text


def test_resuming_cannot_put_the_training_env_in_the_place_of_the_eval_env(train):
    run = train("a2c", Counter, steps=1, eval_env=longer)
    with pytest.raises(UsageError, match="was trained with eval_env"):
        fastrl.resume(run, env=Counter, eval_env=Counter, steps=80)
