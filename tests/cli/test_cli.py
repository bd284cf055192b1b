import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
import tomllib

import pytest

import fastrl
from fastrl.cli import main
from fastrl.config.registry import ALGORITHMS
from fastrl.config.settings import settings_of
from fastrl.config.topics import MOST_USED, OTHER, TOPICS, by_topic

FASTRL = [sys.executable, "-P", "-m", "fastrl"]
QUICK = ["--compile", "off", "--eval-every", "0", "--eval-episodes", "2"]

USER_CODE = """
import gymnasium, torch

def make(g, label):
    assert label == "[red]x"
    return gymnasium.make("Pendulum-v1", g=g, max_episode_steps=5)

def encoder(spec):
    return torch.nn.Linear(spec.size_of("obs"), 4)
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        try:
            exit_code = main(arguments)
        except SystemExit as stop:
            exit_code = stop.code
        output = capsys.readouterr()
        assert exit_code == code, output.err
        return output.err if code else output.out

    return run


@pytest.mark.parametrize("command", ["", "train", "train sac", "eval"])
def test_help_does_not_import_torch(command):
    python = [sys.executable, "-X", "importtime", *FASTRL[1:]]
    result = subprocess.run([*python, *command.split(), "--help"], capture_output=True, text=True)
    assert (result.returncode, "usage: fastrl" in result.stdout) == (0, True)
    assert not {"torch", "envpool"} & set(result.stderr.split())


def test_train_then_eval(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fastrl.cli.display._SECONDS_PER_PLAIN_LINE", 0.001)
    flags = "--steps 1e3 --hidden 8, 4 --no-normalize-value --lr=7e-4 --max-grad-norm none"
    output = cli("train", "a2c", "CartPole-v1", "--out", "[bold] é", *flags.split(), *QUICK)
    assert "in [bold] é\n" in output
    assert "steps/s" in output
    assert "left" in output
    assert "\x1b" not in output
    stored = tomllib.loads((tmp_path / "[bold] é/config.toml").read_text())
    typed = {"steps": 1000, "hidden": [8, 4], "normalize_value": False, "max_grad_norm": "none"}
    assert stored | typed == stored
    assert (stored["lr"], stored["lr_schedule"]) == (7e-4, "linear")  # The default; the preset's.

    result = json.loads(cli("eval", "[bold] é", "--episodes", "3", "--json"))
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 3)
    cli("train", "--config", "[bold] é/config.toml", "--out", "again")
    assert cli("eval", "again") == cli("eval", "[bold] é")


def test_the_users_own_env_and_encoder(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_task.py").write_text(USER_CODE)
    options = ["--env-option", "g=3.5", "--steps", "1", "--env-option=label=[red]x"]
    encoder = ["--encoder", "my_task:encoder"]
    cli("train", "a2c", "py:my_task:make", "--out", "run", *options, *encoder, *QUICK)
    assert "fastrl eval run --env py:my_task:make" in cli("eval", "run", code=2)
    assert "train a2c py:my_task:make" in cli("train", "--config", "run/config.toml", code=2)
    assert "over 2 episodes" in cli("eval", "run", "--env", "py:my_task:make", *encoder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean train"),
        ("train", "name an algorithm"),
        ("train ppo --steps 1", "name an environment"),
        ("train pp0 CartPole-v1", "did you mean ppo"),
        ("train ppo CartPol-v1", "did you mean CartPole-v1"),
        ("train ppo CartPole-v1 --horizn 3", "did you mean --horizon"),
        ("train ppo CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("train ppo CartPole-v1 --lr -1", "lr must be at least 0"),
        ("train ppo CartPole-v1 --env-option g", "key=value"),
        ("train ppo CartPole-v1 --config missing.toml", "cannot read missing.toml"),
        ("train ppo CartPole-v1 --encoder nowhere:net", "cannot import 'nowhere'"),
        ("train ppo CartPole-v1 --learning-rate 1", "did you mean --lr?"),
        ("train ppo CartPole-v1 --normalize-obs=False", "or --no-normalize-obs"),
        ("train ppo CartPole-v1 --lr 1e39", "lr must be at most"),
        ("eval nowhere --rum", "choose from --episodes"),
        ("eval nowhere", "not a run folder"),
        ("envs Pendolum-v1", "did you mean Pendulum-v1"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(cli, arguments, message):
    error = cli(*arguments.split(), code=2)
    assert message in error
    assert error.count("\n") == 1


def test_a_failed_run_gets_exit_code_1(cli):
    exploding = "a2c Pendulum-v1 --optimizer sgd --lr 1e30 --max-grad-norm none"
    assert "non-finite" in cli("train", *exploding.split(), *QUICK, code=1)


def test_envs_and_info(cli):
    assert {"LunarLander-v3", "gym:LunarLander-v3"} <= set(cli("envs", "lunar").split())
    facts = dict(line.split(maxsplit=1) for line in cli("info").splitlines())
    assert {"fastrl", "torch", "envpool", "simd", "cuda"} <= facts.keys()
    assert facts["cache"].startswith(os.environ["FASTRL_CACHE_DIR"])


def test_a_terminal_gets_a_live_bar_and_ctrl_c_saves(tmp_path):
    ours, theirs = pty.openpty()
    command = f"train a2c gym:CartPole-v1 --steps 1e9 --log-every 100 --out {tmp_path}".split()
    process = subprocess.Popen(
        [*FASTRL, *command, "--checkpoint-every", "0", *QUICK],
        stdout=theirs,
        stderr=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        start_new_session=True,
    )
    os.close(theirs)
    try:
        screen, deadline = b"", time.monotonic() + 120
        while b"left" not in screen and time.monotonic() < deadline:
            screen += os.read(ours, 4096)
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate(timeout=30)[1]
    finally:
        process.kill()
        os.close(ours)
    assert b"\x1b[" in screen
    assert (process.returncode, error) == (130, b"fastrl: interrupted\n")
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert fastrl.load_policy(tmp_path).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    "algo",
    [name for name, each in ALGORITHMS.items() if each.config.__module__.startswith("fastrl.")],
)
def test_help_lists_every_flag_once_under_a_topic(cli, algo):
    shown = cli("train", algo, "--help")
    flags = re.findall(r"^. --([\w-]+)", shown, re.MULTILINE)
    own = {"seeds", "out", "config", "preset", "resume", "encoder", "goal_reward"}
    expected = {*settings_of(ALGORITHMS[algo].config), *own}
    assert sorted(flag.replace("-", "_") for flag in flags) == sorted(expected)
    assert [flag.replace("-", "_") for flag in flags[:12]] == TOPICS[MOST_USED].split()
    assert f"{OTHER} options" not in shown


def test_help_lists_a_users_own_settings_last():
    assert by_topic(["bonus", "memory", "lr"]) == {
        MOST_USED: ["lr"],
        "Memory": ["memory"],
        OTHER: ["bonus"],
    }
