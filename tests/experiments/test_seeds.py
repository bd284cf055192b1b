import json
import signal
import subprocess
import sys
import threading

import pytest
import torch

import fastrl
from fastrl.config import PPOConfig
from fastrl.experiments.run_pool import runs_at_once

ENV = "gym:CartPole-v1"
QUICK = {"compile": "off", "preset": "none", "eval_every": 0, "eval_episodes": 1, "hidden": 8}
FLAGS = [word for name, x in QUICK.items() for word in (f"--{name.replace('_', '-')}", x)]

SCRIPT = """
import os, gymnasium, fastrl
from gymnasium.envs.classic_control import CartPoleEnv

print("the script ran", flush=True)

class Mine(CartPoleEnv):
    pass

class Breaks(fastrl.Callback):
    def on_start(self, run):
        if run.config.seed == 1:
            os._exit(7)

gymnasium.register("Mine-v0", Mine, max_episode_steps=20)
group = fastrl.train_seeds(
    "a2c", "gym:Mine-v0", seeds=range(1, 3), out="group", steps=50, callbacks=[Breaks()], **{}
)
print(group.failures, list(group.eval_returns), group.eval_return.iqm == group.eval_returns[2])
"""


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_signals_and_neighbours_change_no_weight(cli, interrupt, train, tmp_path, monkeypatch):
    group = tmp_path / "[red] é"
    line = ["train", "a2c", ENV, *FLAGS, "--resume", "--out", group, "--checkpoint-every", 1000]
    endless = [*line, "--steps", 1e9, "--seeds", 0]

    def require_locked():
        assert "another process" in cli(*endless, code=2)

    def has_checkpoint():
        return (group / "seed-0/checkpoints/last.safetensors").exists()

    code, output = interrupt(endless, has_checkpoint, signal.SIGINT, meanwhile=require_locked)
    assert (code, f"fastrl resume '{group}'" in output, "Traceback" in output) == (130, True, False)
    assert summary_of(group / "seed-0")["status"] == "interrupted"

    def is_running():  # A resumed run removes its summary.
        return not (group / "seed-0/summary.json").exists()

    assert interrupt(["resume", group], is_running, signal.SIGTERM)[0] == 143

    monkeypatch.setattr("fastrl.experiments.run_pool.usable_cores", lambda: 2)
    steps = summary_of(group / "seed-0")["steps"] + 200
    (group / "seed-7").write_text("in the way")
    output = cli(*line, "--steps", steps, "--seeds", "5,7", code=1)
    assert f"Seed 7 failed: {group}/seed-7 already exists" in output
    assert "  seed 7  failed\n" in output
    assert "over 2 of the 3 seeds (95% bootstrap interval" in output
    assert f"in {group}\n" in output
    for seed in 0, 5:
        alone = train("a2c", ENV, steps=steps, seed=seed, hidden=8)
        weights = fastrl.load_policy(group / f"seed-{seed}").state_dict()
        torch.testing.assert_close(weights, alone.policy.state_dict(), rtol=0, atol=0)

    monkeypatch.setattr(subprocess, "Popen", None)  # Finished seeds need no process.
    shared = group / "group.toml"
    shared.write_text(shared.read_text().replace("[0, 5, 7]", "[0, 5]"))
    assert cli("resume", group).splitlines()[:3] == output.splitlines()[-6:-3]
    assert "trained with lr" in cli(*line, "--seeds", 0, "--lr", 0.5, code=2)
    assert "--seeds and --resume" in cli(*line, code=2)
    assert "group of seeds" in cli("export", group, "--out", "policy.onnx", code=2)


def test_a_script_runs_once_and_a_dead_seed_spares_the_rest(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(QUICK))
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    expected = "the script ran\n{1: 'its process exited with status 7'} [2] True\n"
    assert result.stdout == expected, result.stderr
    assert "Seed 1 failed" in result.stderr


def test_the_time_limit_is_for_the_whole_group_and_so_is_a_mistake_in_resuming(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastrl.experiments.run_pool.usable_cores", lambda: 1)
    output = cli("train", "a2c", ENV, *FLAGS, "--steps", 1e9, "--seeds", 0, 1, "--time-limit", 2)
    assert output.endswith("at the time limit\n  seed 1  had no turn within the time limit\n")
    [group] = tmp_path.glob("runs/*")
    output = cli("resume", group, "--device", "cuda:9999", "--time-limit", "none", code=2)
    assert len(output.partition("fastrl: ")[2].splitlines()) == 1
    assert "failed" not in output


def test_a_mistake_that_all_seeds_share_leaves_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fastrl.experiments.run_pool.usable_cores", lambda: 1)
    output = cli("train", "sac", ENV, "--out", "group", "--seeds", *range(1000), code=2)
    assert output.count("does not fit") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 5}, "must be a list"),
        ({"seeds": []}, "from 1 to 1,000"),
        ({"seeds": range(10**15)}, "from 1 to 1,000"),
        ({"seeds": [1, "1"]}, "1 is given twice"),
        ({"seeds": [-1]}, "at least 0"),
        ({"seeds": [1], "seed": 2}, "not both"),
        ({"seeds": [1], "resume": True}, "needs the folder"),
        ({"seeds": [1], "env_option": {"lock": threading.Lock()}}, "must be picklable"),
    ],
)
def test_refusals(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fastrl.UsageError, match=message):
        fastrl.train_seeds("a2c", ENV, **arguments)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 8),
        ({"threads": 3}, 2),
        ({"threads": 9}, 1),
        ({"env_workers": 4}, 2),
        ({"collect": "async"}, 4),
    ],
)
def test_runs_at_once_on_eight_cores(settings, expected):
    assert runs_at_once(PPOConfig(**settings), 8) == expected
