"""A run that the user's own loop advances."""

import gc
import json
import os
import signal
import time
from functools import partial

import pytest
import torch
from jupyter_client.manager import KernelManager
from probe_envs import Match
from probe_games import Nim
from stored_runs import assert_same_learner, untimed_rows
from torch import nn

import fastrl
from fastrl import TrainingError, UsageError

QUICK = {"steps": 400, "num_envs": 2, "hidden": (8,), "preset": "none", "threads": 1}
QUICK |= {"eval_every": 150, "eval_episodes": 2, "log_every": 50, "lr_schedule": "linear"}
ON, OFF = QUICK | {"horizon": 8}, QUICK | {"learning_starts": 20, "batch_size": 8, "train_every": 4}


class DrawsFromTorch(Match):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + torch.rand(()).item(), *rest


def status_of(path):
    return json.loads((path / "summary.json").read_text())["status"]


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        (
            "ppo",
            DrawsFromTorch,
            ON | {"epochs": 1, "encoder": nn.Sequential(nn.Linear(2, 4), nn.Dropout())},
        ),
        ("sac", "Pendulum-v1", OFF),
        ("dqn", Nim, OFF | {"self_play": "on"}),
    ],
)
def test_any_steps_and_any_code_between_them_end_as_an_unbroken_run(tmp_path, algo, env, settings):
    unbroken = fastrl.train(algo, env, out=tmp_path / "whole", **settings)
    with fastrl.Trainer(algo, env, out=tmp_path / "parts", **settings) as trainer:
        asked = 0
        for steps in 0, 1, 1, 37, 1e2, 3:
            with torch.no_grad():
                trainer.advance(steps)
            asked += steps
            assert asked <= trainer.run.steps < asked + 16
            torch.rand(5)
            stored = fastrl.load_policy(trainer.run, encoder=settings.get("encoder")).state_dict()
            torch.testing.assert_close(stored, trainer.run.policy.state_dict(), rtol=0, atol=0)
        assert not trainer.finished
        metrics = trainer.advance()
        assert trainer.finished
    assert_same_learner(trainer.run, unbroken)
    assert untimed_rows(trainer.run) == untimed_rows(unbroken)
    assert trainer.run.summary["eval_return"] == unbroken.summary["eval_return"]
    assert metrics["gradient_steps"] == unbroken.gradient_steps


def test_between_calls_the_process_is_the_programs_own_and_the_clock_stands(tmp_path):
    def state():
        handler = signal.getsignal(signal.SIGINT)
        return (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            handler,
            torch.get_default_dtype(),
        )

    torch.set_default_dtype(torch.float64)
    try:
        before, began = state(), time.perf_counter()
        settings = ON | {"threads": torch.get_num_threads() + 1, "steps": 32}
        with fastrl.Trainer("a2c", DrawsFromTorch, out=tmp_path / "run", **settings) as trainer:
            assert state() == before
            trainer.advance(10)
            assert state() == before
            assert trainer.run.call_envs("bit")[0] in (0, 1)
            time.sleep(0.5)
            trainer.advance(10)
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert trainer.run.summary["train_seconds"] < time.perf_counter() - began - 0.5


def test_two_trainers_take_turns_in_one_thread(tmp_path):
    make = partial(fastrl.Trainer, "a2c", DrawsFromTorch, **ON)
    with make(out=tmp_path / "a") as first, make(out=tmp_path / "b") as second:
        while not first.finished:
            first.advance(50), second.advance(50)
    assert_same_learner(first.run, second.run)


def test_a_paused_run_shows_its_present_critic_and_keeps_its_folder(tmp_path):
    make = partial(fastrl.Trainer, "a2c", Match, out=tmp_path / "run", resume=True, **ON)
    with make(checkpoint_every=0) as trainer:
        values = set()
        for steps in 0, 20, 20:
            trainer.advance(steps)
            values.add(fastrl.load_critic(trainer.run).value([1, 0]).item())
        assert len(values) == 3
        with pytest.raises(UsageError, match=r"a Trainer still holds .* close\(\)"):
            make()
    assert fastrl.load_critic(trainer.run).value([1, 0]).item() in values


def close(trainer):
    assert trainer.close().stopped_by == "close"
    assert trainer.run.summary["eval_return"] is not None


def raise_within(trainer):
    with pytest.raises(ZeroDivisionError), trainer:
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("leave", "status"), [(close, "stopped"), (raise_within, "failed"), (id, "interrupted")]
)
def test_a_run_that_is_left_midway_resumes_exactly(tmp_path, leave, status):
    make = partial(fastrl.Trainer, "dqn", "CartPole-v1", out=tmp_path / "run", resume=True, **OFF)
    trainer = make()
    trainer.advance(130)
    leave(trainer)
    del trainer
    gc.collect()
    assert status_of(tmp_path / "run") == status
    with make() as trainer:
        assert 130 <= trainer.run.steps < 135
        trainer.advance(1000)
    assert_same_learner(trainer.run, fastrl.train("dqn", "CartPole-v1", out=tmp_path / "b", **OFF))
    assert make().finished


def test_ctrl_c_ends_the_call_and_not_the_run(tmp_path):
    class Pressing(fastrl.Callback):
        def on_update(self, run):
            if run.gradient_steps == 3:
                os.kill(os.getpid(), signal.SIGINT)

    with fastrl.Trainer("a2c", Match, out=tmp_path / "a", callbacks=[Pressing()], **ON) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.advance(300)
        assert (trainer.run.gradient_steps, trainer.finished) == (3, False)
        trainer.advance(1)
        assert trainer.run.gradient_steps == 4
        trainer.advance()
    assert_same_learner(trainer.run, fastrl.train("a2c", Match, out=tmp_path / "b", **ON))


def test_an_async_run_rests_between_calls(tmp_path):
    settings = ON | {"collect": "async", "out": tmp_path / "run"}
    with fastrl.Trainer("a2c", "CartPole-v1", **settings) as trainer:
        while not trainer.finished:
            trainer.advance(60)
    assert trainer.run.summary["status"] == "finished"


def test_mistakes_are_named(tmp_path, caplog):
    class Reentering(fastrl.Callback):
        def on_update(self, run):
            if run.gradient_steps == 2:
                trainer.advance(1)

    class Failing(Match):
        def step(self, action):
            raise ZeroDivisionError

    trainer = fastrl.Trainer("a2c", Match, out=tmp_path / "a", callbacks=[Reentering()], **ON)
    for steps in -1, 1.5, "10", True, float("nan"), float("inf"):
        with pytest.raises(UsageError, match="a whole number of steps"):
            trainer.advance(steps)
    with pytest.raises(UsageError, match="already advancing"):
        trainer.advance()
    assert trainer.finished
    trainer.advance(1)
    assert "so advance does nothing" in caplog.text
    with (
        pytest.raises(TrainingError),
        fastrl.Trainer("a2c", Failing, out=tmp_path / "b") as trainer,
    ):
        trainer.advance(1)
    assert status_of(tmp_path / "b") == "failed"


@pytest.fixture
def notebook(tmp_path):
    """Runs a cell in a real kernel, and gives its messages. `react` sees each as it comes."""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)

    def run(cell, react=lambda manager, message: None):
        messages = []

        def keep(message):
            messages.append(message)
            react(manager, message)

        client.execute_interactive(cell, output_hook=keep, timeout=120, stop_on_error=False)
        kinds = "display_data", "update_display_data", "error", "stream"
        return {kind: [m["content"] for m in messages if m["msg_type"] == kind] for kind in kinds}

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_gets_a_live_bar_in_each_cell_and_can_interrupt(notebook):
    def interrupt(manager, message):
        updates.extend([message] * (message["msg_type"] == "update_display_data"))
        if len(updates) == 3 and updates[-1] is message:
            manager.interrupt_kernel()

    updates = []
    made = notebook("import fastrl\ntrainer = fastrl.Trainer('a2c', 'CartPole-v1', steps=1e9)")
    assert not made["error"]

    looped = notebook("for _ in range(20): trainer.advance(100)\nprint(f'{trainer.run.steps:,}')")
    (bar,), last = looped["display_data"], looped["update_display_data"][-1]
    assert last["transient"] == bar["transient"]
    assert last["data"]["text/plain"].startswith(looped["stream"][0]["text"].strip() + " steps")
    assert '<progress value="2' in last["data"]["text/html"]

    stopped = notebook("trainer.advance()", interrupt)
    assert len(stopped["display_data"]) == 1
    assert len({each["data"]["text/plain"] for each in stopped["update_display_data"]}) >= 3
    assert stopped["error"][0]["ename"] == "KeyboardInterrupt"

    ended = notebook("trainer.advance(100); print(trainer.close().summary['status'])")
    assert ended["stream"][0]["text"].strip() == "stopped"
