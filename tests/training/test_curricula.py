"""`run.call_envs` reaches envs wherever they are, and resuming repeats the calls."""

import numpy as np
import pytest
import torch
from batched_envs import Walker, only_once, vector
from gymnasium.vector import AutoresetMode
from inline_ray import run_workers_inline
from stored_runs import StopAt, assert_same_learner, untimed_rows

import fastrl
from fastrl import TrainingError, UsageError
from fastrl.checkpoint.env_calls import EnvCalls

WALKERS = vector(AutoresetMode.SAME_STEP, Walker)
SETTINGS = {
    "a2c": {"num_envs": 4, "steps": 240, "log_every": 40},
    "dqn": {"num_envs": 4, "steps": 240, "log_every": 40, "learning_starts": 8, "train_every": 8},
}


class Curriculum(fastrl.Callback):
    """Its calls add up, so one that is lost, doubled or moved shows."""

    def on_start(self, run):
        self.first = self.levels = run.call_envs("level")

    def on_update(self, run):
        self.levels = run.call_envs("raise_level", np.float32([0.25, 0.25]))

    def on_evaluation(self, run, evaluation):
        self.levels = run.call_envs("raise_level", (1,))


@pytest.mark.parametrize("algo", SETTINGS)
@pytest.mark.parametrize("where", ["here", "workers", "batched", "shared"])
def test_a_curriculum_resumes_exactly(train, algo, where, caplog):
    def env():
        return {"batched": WALKERS, "shared": only_once(WALKERS)}.get(where, Walker)

    settings = SETTINGS[algo] | {"eval_every": 80}
    whole = train(algo, env(), callbacks=[unbroken := Curriculum()], **settings)
    settings |= {"env_workers": 2} if where == "workers" else {}
    for stop in (120,) if where == "workers" else (80, 120):
        cut = train(algo, env(), callbacks=[before := Curriculum(), StopAt(stop)], **settings)
        resumed = fastrl.resume(cut, env=env(), callbacks=[after := Curriculum()])
        assert after.first == before.levels
        assert after.levels == unbroken.levels == [unbroken.levels[0]] * 4
        assert_same_learner(whole, resumed)
        assert untimed_rows(whole) == untimed_rows(resumed)
    assert unbroken.levels[0] > 5
    assert "fresh episodes" not in caplog.text


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("a2c", {"collect": "async", "env_workers": 0}),
        ("dqn", {"collect": "async", "env_workers": 2}),
        ("a2c", {"workers": 2}),
        ("dqn", {"workers": 2, "sync_every": 2}),
        ("a3c", {}),
    ],
    ids=str,
)
def test_fresh_episodes_get_the_calls_too(train, algo, settings, monkeypatch):
    run_workers_inline(monkeypatch)
    settings = SETTINGS.get(algo, SETTINGS["a2c"]) | settings
    run = train(algo, Walker, callbacks=[before := Curriculum()], **settings)
    fastrl.resume(run, env=Walker, steps=400, callbacks=[after := Curriculum()])
    assert before.first == [0] * 4
    assert after.first == before.levels == [before.levels[0]] * 4
    assert after.levels[0] > before.levels[0] > 0


def test_a_worker_that_is_replaced_catches_up(train, monkeypatch):
    ray = run_workers_inline(monkeypatch)

    class Killing(Curriculum):
        def on_log(self, run, metrics):
            ray.actors[0].is_dead = True

    train("a2c", Walker, workers=2, callbacks=[seen := Killing()], **SETTINGS["a2c"])
    assert len(ray.actors) == 3
    assert seen.levels == [seen.levels[0]] * 4


def test_the_one_instance_gets_each_call_once_though_its_replay_diverges(train):
    run = train("a2c", WALKERS, callbacks=[before := Curriculum()], **SETTINGS["a2c"])
    other = only_once(lambda count: WALKERS(count, level=100.0))
    fastrl.resume(run, env=other, steps=241, callbacks=[after := Curriculum()])
    assert after.first == [100 + level for level in before.levels]


class Calling(fastrl.Callback):
    def __init__(self, *call):
        self.call = call

    def on_update(self, run):
        run.call_envs(*self.call)


@pytest.mark.parametrize(
    ("env", "call", "error", "message"),
    [
        (Walker, ["raise_levl", 1], UsageError, "did you mean raise_level"),
        (WALKERS, ["nothing"], UsageError, "unknown method of the env 'nothing'"),
        (Walker, ["__setattr__", "level", 1], UsageError, "the name of a public method"),
        (Walker, ["level", 1], UsageError, "level is no method"),
        (Walker, ["raise_level"], TrainingError, "env 0 of .* failed in raise_level:\n.*missing"),
        ("CartPole-v1", ["seed"], UsageError, "EnvPool's have no methods"),
    ],
)
def test_mistakes(train, env, call, error, message):
    with pytest.raises(error, match=message):
        train("a2c", env, steps=1, callbacks=[Calling(*call)])


def test_a_run_that_has_ended_has_no_envs(train):
    with pytest.raises(UsageError, match="its envs are closed"):
        train("a2c", Walker, steps=1).call_envs("level")


def test_an_argument_that_cannot_be_stored_is_named_once_and_on_resuming(train, caplog):
    run = train("a2c", Walker, callbacks=[Calling("raise_level", range(2))], **SETTINGS["a2c"])
    assert caplog.text.count("gave raise_level a range") == 1
    fastrl.resume(run, env=Walker, steps=260)
    assert "fresh episodes, and so not exactly as an unbroken run, because call_envs" in caplog.text


def repeated(calls):
    resumed, found = EnvCalls(), []
    resumed.restore(calls.mark(), exact=True)
    resumed.repeat_until(0, lambda *call: found.append(call))
    return found


def test_arguments_come_back_as_they_were():
    arguments = [(1, [2.5, None]), {(1, 2): "é", "tuple": True}, np.int8(3), np.zeros((0, 2))]
    arguments += [np.float32([[0.1]]), torch.ones(2, dtype=torch.int32), float("inf")]
    calls = EnvCalls()
    calls.add(0, "set", arguments)
    assert repr(repeated(calls)) == repr([("set", arguments)])


def test_past_the_limit_the_last_call_of_each_method_is_kept(monkeypatch):
    monkeypatch.setattr("fastrl.checkpoint.env_calls.MAX_CHARACTERS", 100)
    calls = EnvCalls()
    for method, number in ("a", 1), ("b", 2), ("a", 3), ("b", 4), ("a", 5):
        calls.add(0, method, [number])
    assert dict(repeated(calls)) == {"a": [5], "b": [4]}
    assert "too many" in calls.why_inexact


def test_each_env_and_the_log_have_their_own_arguments(train):
    class Taking(Walker):
        def take(self, levels):
            self.level = levels.pop()

    run = train("a2c", Taking, steps=1, num_envs=2, callbacks=[Calling("take", [1.0, 2.0])])
    fastrl.resume(run, env=Taking, steps=20, callbacks=[after := Curriculum()])
    assert after.first == [2, 2]
