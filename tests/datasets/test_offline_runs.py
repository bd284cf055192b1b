"""Runs on a dataset learn, resume exactly, and work with the other commands."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from learners import weights_of
from probe_envs import Chain, Drift, Match, Shop
from stored_runs import CrashAt, StopAt, assert_same_learner, untimed_rows
from toy_datasets import played, write_npz

import fastrl
from fastrl.cli import main

QUICK = {"hidden": (16,), "batch_size": 32, "lr": 0.01, "log_every": 1000, "eval_episodes": 10}
BOX, STEER = partial(Match, action="box"), partial(Drift, continuous=True)


def expertly(env):
    return np.array(env.goals[env.bit], env.action_space.dtype)


@pytest.mark.parametrize("loss", ["log_prob", "squared"])
@pytest.mark.parametrize("action", ["discrete", "multi", "box"])
def test_bc_learns_the_experts_actions(train, tmp_path, action, loss):
    env = partial(Match, "dict", action)
    dataset = played(tmp_path / "d", env(), 8, expertly)
    run = train("bc", env, dataset=dataset, steps=80, loss=loss, lr_schedule="linear", **QUICK)
    assert run.summary["eval_return"] > 0.95
    assert (run.summary["gradient_steps"], run.summary["env_steps"]) == (80, 0)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("dqn", Match, {"steps": 60}),
        ("cql", Match, {"steps": 100}),
        ("cql", Match, {"steps": 100, "atoms": 11}),
        ("xqc", BOX, {"steps": 3000, "atoms": 21, "lr": 0.005, "compile": "native"}),
        ("dqn", Shop, {"steps": 100, "candidates": "goods"}),
        ("ddpg", BOX, {"steps": 300, "lr": 0.003, "critic_lr": 0.03}),
        ("td3", BOX, {"steps": 300, "lr": 0.003, "critic_lr": 0.03}),
        ("td3bc", BOX, {"steps": 300}),
        ("sac", BOX, {"steps": 200, "temperature": 0.01}),
    ],
)
def test_random_play_teaches_the_best_action(train, tmp_path, algo, env, settings):
    run = train(algo, env, dataset=played(tmp_path / "d", env(), 60), **QUICK | settings)
    assert (run.summary["eval_success_rate"] or run.summary["eval_return"]) > 0.85


@pytest.mark.parametrize("target", ["max", "sarsa"])
def test_values_are_the_true_ones_with_no_env_at_all(train, tmp_path, target):
    dataset = played(tmp_path / "d", Chain(), 20)
    settings = {"steps": 150, "gamma": 0.5, "target_every": 15, "target": target}
    run = train("dqn", None, dataset=dataset, **QUICK | settings)
    values = run.policy({"obs": torch.arange(3)}).values.detach()
    np.testing.assert_allclose(values, [[1.75] * 2, [1.5] * 2, [1] * 2], atol=0.05)
    assert run.summary["eval_return"] is None


def test_cql_keeps_to_narrow_data_where_dqn_prefers_what_it_never_saw(train, tmp_path):
    step = np.arange(7)
    columns = {"actions": 0 * step + 2, "rewards": 0 * step - 1, "terminals": step >= 0}
    dataset = write_npz(tmp_path / "d.npz", **columns)
    dqn, cql = (train(algo, None, dataset=dataset, steps=60, **QUICK) for algo in ("dqn", "cql"))
    assert cql.policy.act([3, -3]) == 2 != dqn.policy.act([3, -3])


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("bc", STEER, {"history": 2}),
        ("cql", Drift, {"replay": "prioritized", "n_step": 2, "target_every": 7}),
        ("td3bc", STEER, {}),
        ("sac", STEER, {"her": "future"}),
    ],
)
def test_after_a_crash_the_run_ends_as_an_unbroken_one(train, tmp_path, algo, env, settings):
    settings = QUICK | settings | {"steps": 30, "log_every": 4, "checkpoint_every": 11}
    settings |= {"lr_schedule": "linear", "normalize_obs": True, "eval_every": 20}
    start = partial(train, algo, env, dataset=played(tmp_path / "d", env(), 5), **settings)
    with pytest.raises(ZeroDivisionError):
        start(out=tmp_path / "broken", callbacks=[CrashAt(15)])
    run, unbroken = fastrl.resume(tmp_path / "broken", env=env), start()
    assert_same_learner(run, unbroken)
    assert untimed_rows(run) == untimed_rows(unbroken)
    assert not list(run.path.rglob("*.replay"))


def test_a_run_resumes_from_another_directory_but_not_on_other_data(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train("dqn", None, dataset=write_npz("d.npz"), steps=3)
    monkeypatch.chdir(run.path)
    assert fastrl.resume(run, steps=5).gradient_steps == 5
    write_npz(tmp_path / "d.npz", rewards=np.ones(7))
    with pytest.raises(fastrl.UsageError, match="dataset has changed"):
        fastrl.resume(run, steps=9)


def test_bc_clones_an_expert_run_and_ppo_goes_on_from_the_clone(train, tmp_path):
    expert = train("dqn", Match, dataset=played(tmp_path / "d", Match(), 30), steps=60, **QUICK)
    settings = QUICK | {"steps": 40, "log_every": 10, "normalize_obs": True, "expert": expert}
    clone = fastrl.resume(train("bc", Match, callbacks=[StopAt(20)], **settings), env=Match)
    assert clone.summary["eval_return"] == 1
    same = {"hidden": (16,), "normalize_obs": True, "eval_episodes": 10}
    tuned = train("ppo", Match, init_from=clone, steps=8, horizon=2, epochs=1, **same)
    assert tuned.summary["eval_return"] == 1
    torch.testing.assert_close(
        weights_of(tuned.policy.trunk), weights_of(clone.policy.trunk), atol=0.01, rtol=0
    )


def test_prefill_teaches_what_the_runs_own_few_steps_cannot(train, tmp_path):
    settings = QUICK | {"steps": 2, "learning_starts": 0, "train_every": 1, "gradient_steps": 40}
    dataset = played(tmp_path / "d", Match(), 30)
    assert train("dqn", Match, prefill=dataset, **settings).summary["eval_return"] == 1
    assert train("dqn", Match, **settings).summary["eval_return"] < 1
    with pytest.raises(fastrl.UsageError, match="prefill has 30 steps, and buffer_size is 20"):
        train("dqn", Match, prefill=dataset, buffer_size=20)


def test_the_normaliser_of_a_prefilled_run_has_seen_the_dataset(train, tmp_path):
    dataset = write_npz(tmp_path / "d.npz", observations=np.full((7, 4), 60), actions=[0] * 7)
    run = train("dqn", "CartPole-v1", prefill=dataset, steps=1, normalize_obs=True)
    assert run.policy.inputs.normalizer.mean.tolist() == pytest.approx([50] * 4, abs=0.1)


def test_a_prefilled_run_resumes_exactly(train, tmp_path):
    settings = QUICK | {"steps": 40, "learning_starts": 0, "log_every": 4, "num_envs": 2}
    start = partial(train, "dqn", Drift, prefill=played(tmp_path / "d", Drift(), 3), **settings)
    assert_same_learner(fastrl.resume(start(callbacks=[StopAt(20)]), env=Drift), start())


@pytest.mark.parametrize(("algo", "env"), [("bc", STEER), ("cql", Shop), ("td3bc", STEER)])
def test_a_run_is_evaluated_and_exported(train, tmp_path, algo, env):
    dataset = played(tmp_path / "d", env(), 3)
    run = train(algo, env, dataset=dataset, steps=4, normalize_obs=True, **QUICK)
    assert fastrl.evaluate(run, env=env).mean_return == run.summary["eval_return"]
    onnxruntime = pytest.importorskip("onnxruntime")
    fastrl.export(run, tmp_path / "policy.onnx")
    obs = fastrl.load_dataset(dataset).observed(np.arange(3))
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, obs)[0]
    np.testing.assert_allclose(actions, run.policy.act(obs), atol=1e-5)


def test_the_commands_on_a_run_with_no_env(train, tmp_path, capsys):
    source = train("dqn", "CartPole-v1", steps=30, record_from=0)
    out = str(tmp_path / "offline")
    flags = ["--steps", "3", "--compile", "off", "--threads", "1", "--out", out]
    assert main(["train", "cql", "--dataset", str(source.path), *flags]) == 0
    assert main(["resume", out, "--steps", "5"]) == 0
    assert main(["eval", out]) == 2
    assert "give --env" in capsys.readouterr().err
    assert main(["eval", out, "--env", "CartPole-v1", "--episodes", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("cql", Match, {}, "cql needs data"),
        ("bc", Match, {}, "bc needs examples"),
        ("ppo", None, {}, "name an environment for ppo"),
        ("bc", None, {"expert": "run"}, "name an environment for bc"),
        ("bc", Match, {"dataset": "d.npz", "expert": "run"}, "only one"),
        ("dqn", Match, {"dataset": "d.npz", "prefill": "d.npz"}, "only one"),
        ("sac", None, {"dataset": "d.npz"}, "sac does not fit the discrete actions of .*d.npz"),
        ("dqn", None, {"dataset": "d.npz", "record_from": 0}, "steps its own environments"),
        ("dqn", None, {"dataset": "d.npz", "target_return": 1, "eval_every": 1}, "an environment"),
        ("dqn", None, {"dataset": "d.npz", "her": "final"}, "her needs observations"),
    ],
)
def test_refusals(train, tmp_path, monkeypatch, algo, env, settings, message):
    monkeypatch.chdir(tmp_path)
    dataset = write_npz(tmp_path / "d.npz")
    with pytest.raises(fastrl.UsageError, match=message):
        train(algo, env, **settings)
    assert list(tmp_path.iterdir()) == [dataset]
