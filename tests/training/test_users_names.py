"""Names and files as people have them: other spellings, other programs' files, Latin-1 paths."""

import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from probe_envs import Drift

import fastrl
from fastrl.api.training import make_job
from fastrl.buffers import ReplayBuffer
from fastrl.cli import main
from fastrl.config import PPOConfig, run_spec
from fastrl.config.layers import layer_config
from fastrl.config.registry import find_algorithm
from fastrl.config.run_spec import read_config_file
from fastrl.config.settings import respelt

TINY = {"steps": 8, "num_envs": 2, "horizon": 4, "hidden": (4,)}
LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("typed", "algo"), [("PPO", "ppo"), ("Sac", "sac"), ("TD3+BC", "td3bc"), ("td3_bc", "td3bc")]
)
def test_an_algorithm_may_be_spelt_as_in_its_paper(tmp_path, typed, algo):
    (path := tmp_path / "config.toml").write_text(f'algo = "{typed}"')
    file = read_config_file(path)
    assert file.algo == find_algorithm(typed).name == algo
    with_preset = layer_config(algo, "Pendulum-v1", keywords={})
    assert layer_config(typed, "Pendulum-v1", file=file, keywords={}) == with_preset


def test_names_that_differ_only_in_case_are_not_guessed_between():
    assert [respelt(name, ["ab", "AB"]) for name in ("ab", "AB", "Ab")] == ["ab", "AB", "Ab"]


def test_choices_may_be_spelt_as_in_torch():
    typed = {"optimizer": "RMSprop", "activation": "ReLU", "device": "CPU", "precision": "BF16"}
    config = layer_config("ppo", "CartPole-v1", preset="None", keywords=typed)
    assert config == PPOConfig(**{name: value.lower() for name, value in typed.items()})


def test_the_command_trains_and_continues_a_config_for_upper_case_ppo(tmp_path):
    settings = 'env = "CartPole-v1"\nsteps = 8\nhorizon = 4\nepochs = 1\neval_episodes = 1'
    (path := tmp_path / "config.toml").write_text(f'algo = "PPO"\n{settings}')
    flags = ["--config", str(path), "--out", str(tmp_path / "run"), "--resume"]
    assert main(["train", *flags]) == main(["train", "Ppo", *flags]) == 0
    assert 'algo = "ppo"' in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize("preset", [None, "auto"])
def test_a_config_object_takes_no_env_option_from_a_preset(preset):
    def options(config):
        return make_job("ppo", "Pong-v5", config, preset, None, None, {}).run_spec.config.env_option

    assert options(None)["img_height"] == 44
    assert options(PPOConfig()) == {}
    assert options(PPOConfig(env_option={"frame_skip": 2})) == {"frame_skip": 2}


def test_a_stored_run_takes_nothing_from_a_later_preset(train, monkeypatch):
    run = train("a2c", "CartPole-v1", preset="auto", **TINY)
    tables = {"default": {"env_option": {"new": 1}, "lr": 0.5}}
    monkeypatch.setattr("fastrl.config.layers.presets_of", lambda _: tables)
    assert fastrl.evaluate(run).mean_return == run.summary["eval_return"]
    assert fastrl.resume(run, steps=16).config.env_option == {}


def zip_of(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "")

    return write


@pytest.mark.parametrize(
    ("name", "write", "kind"),
    [
        ("a.zip", zip_of("data", "policy.pth", "policy.optimizer.pth"), "Stable-Baselines3"),
        ("a.zip", zip_of("run/config.toml"), "must be unpacked"),
        ("a.pt", lambda path: torch.save({}, path), "torch.save"),
        ("a.pt", lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "torch"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps({"a": [1, 2]})), "pickle"),
        ("a.npz", lambda path: np.savez(path, a=[1]), "NumPy arrays"),
        (
            "a.safetensors",
            lambda p: safetensors.torch.save_file({"a": torch.ones(1)}, p),
            "another",
        ),
        ("a.safetensors", lambda p: p.write_text("version https://git-lfs.github.com"), "Git LFS"),
        ("resume-1.replay", lambda path: ReplayBuffer(4).save(path), "a replay buffer"),
        ("config.toml", lambda path: path.write_text('algo = "a2c"'), "a config file"),
    ],
)
def test_init_from_says_what_another_programs_file_is(train, tmp_path, name, write, kind):
    write(tmp_path / name)
    with pytest.raises(fastrl.UsageError, match=f"is no fastrl checkpoint, but.*{kind}.*init_from"):
        train("a2c", Drift, init_from=tmp_path / name, **TINY)


@pytest.fixture
def latin_1(tmp_path):
    try:
        (tmp_path / LATIN_1).mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    return tmp_path / LATIN_1


def test_a_run_in_a_latin_1_folder_opens_resumes_and_starts_others(train, latin_1, caplog):
    run = train("a2c", "CartPole-v1", out=latin_1, **TINY)
    assert fastrl.evaluate(latin_1).mean_return == run.summary["eval_return"]
    assert fastrl.resume(latin_1, steps=16).steps >= 16
    started = train("a2c", "CartPole-v1", init_from=latin_1, **TINY)
    assert Path(fastrl.resume(started, steps=16).config.init_from) == latin_1
    assert not caplog.text


def test_the_command_draws_and_prints_a_latin_1_path_in_a_utf_8_locale(train, latin_1):
    """Runs with one seed are told apart by their folders' names."""
    runs = [train("a2c", Drift, out=latin_1 / name, **TINY | {"steps": 40}) for name in "ab"]
    command = [sys.executable, "-m", "fastrl", "plot", *runs, "--out", latin_1 / "plot.png"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8"}
    ended = subprocess.run(command, env=strict, capture_output=True)
    assert (ended.returncode, rb"caf\udce9" in ended.stdout) == (0, True), ended.stderr


def test_an_env_option_that_is_not_unicode_is_asked_for_again():
    config = PPOConfig(env_option={"file": LATIN_1})
    stored = run_spec.RunSpec(find_algorithm("ppo"), "Maze", config).to_toml().encode()
    assert b'unsaved_env_options = [\n    "file",' in stored
