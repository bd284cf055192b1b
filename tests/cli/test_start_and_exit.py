"""What a run imports, and that the shortcuts at its start and exit change nothing for the user."""

import gc
import importlib.util
import json
import subprocess
import sys

import pytest

from fastrl.cli import main

FLAGS = "--compile off --preset none --steps 16 --eval-every 0 --eval-episodes 1"
TRAIN = """
import fastrl, json, sys
fastrl.train("a2c", "CartPole-v1", preset="none", steps=16, eval_episodes=1)
"""
SCRIPT = """
import atexit, gc, sys
from fastrl.__main__ import script
n = gc.get_freeze_count()  # Python 3.12 starts with a few.
atexit.register(lambda: print("frozen:", gc.get_freeze_count() > n, "collecting:", gc.isenabled()))
sys.exit(script())
"""
# It never closes its file, which only the last collection at exit flushes.
LOGGING_ENV = """
import atexit, pathlib, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

plain = open("plain.txt", "w")
atexit.register(pathlib.Path("at-exit").touch)

class Logs(CartPoleEnv):
    def __init__(self):
        super().__init__()
        plain.write("made")

gymnasium.register("Logs-v0", Logs)

def make():
    return gymnasium.make("Logs-v0")
"""
# What a program can see of EnvPool's packages, and a first step in each family.
DESCRIBE_ENVPOOL = """
import importlib, json, envpool
from envpool.registration import registry
from envpool.toy_text import *

first_ids = {}
for env_id, (package, *_) in registry.specs.items():
    first_ids.setdefault(package, env_id)
facts = {"ids": envpool.list_all_envs(), "star": TaxiEnvSpec.__name__}
facts["attribute"] = envpool.mujoco.gym.GymAntEnvSpec.__name__
for package, env_id in reversed(first_ids.items()):
    names = dir(importlib.import_module(package))
    try:
        first = envpool.make_dm(env_id, seed=0).reset()
        facts[package] = sorted(names), first.step_type.tolist()
    except ImportError as error:  # Procgen needs Qt.
        facts[package] = sorted(names), str(error)
print(json.dumps(facts))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1]

    return run


def test_a_run_imports_only_what_it_uses(python):
    modules = set(json.loads(python("-c", f"{TRAIN}print(json.dumps(list(sys.modules)))")))
    unused = {"matplotlib", "jax", "tensorboard", "google.protobuf", "rich", "tyro", "ray"}
    assert not modules & (unused | {"sympy", "torch._dynamo", "torch._inductor"})
    libraries = {name for name in modules if name.endswith("_envpool") and ".python." not in name}
    assert libraries == {"envpool.classic_control.classic_control_envpool"}


def test_all_of_envpool_is_there_after_a_run(python):
    after_a_run = json.loads(python("-c", TRAIN + DESCRIBE_ENVPOOL))
    assert after_a_run == json.loads(python("-c", DESCRIBE_ENVPOOL))


def test_a_pool_imports_jax_when_xla_is_first_called(python, tmp_path):
    """With a JAX that fails on import, so that the test needs none installed."""
    (tmp_path / "jax.py").write_text("raise RuntimeError('JAX was imported')")
    program = """
import envpool
pool = envpool.make_gymnasium("CartPole-v1")
try:
    pool.xla()
except RuntimeError as error:
    print(error)
"""
    assert python("-c", TRAIN + program) == "JAX was imported"


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_a_pool_steps_under_jax_after_a_run(python):
    program = """
import envpool, jax
for count in 2, 3:
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=count)
    handle, _, _, step = pool.xla()
    pool.reset()
    _, (obs, *_) = jax.jit(step)(handle, jax.numpy.zeros(count, "int32"))
    print(obs.block_until_ready().shape)
"""
    assert python("-c", TRAIN + program) == "(3, 4)"


def test_the_script_skips_the_last_collection_but_not_exit_handlers(python):
    arguments = f"train a2c gym:CartPole-v1 {FLAGS}".split()
    assert python("-c", SCRIPT, *arguments) == "frozen: True collecting: True"


def test_the_users_code_is_finalized_as_usual(python, tmp_path):
    (tmp_path / "logs.py").write_text(LOGGING_ENV)
    arguments = f"train a2c py:logs:make {FLAGS}".split()
    assert python("-c", SCRIPT, *arguments) == "frozen: False collecting: True"
    assert (tmp_path / "at-exit").exists()
    assert (tmp_path / "plain.txt").read_text().startswith("made")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_main_leaves_the_collector_as_it_was(is_enabled, tmp_path):
    frozen = gc.get_freeze_count()
    if not is_enabled:
        gc.disable()
    try:
        assert main([*f"train a2c gym:CartPole-v1 {FLAGS} --out".split(), str(tmp_path)]) == 0
        assert (gc.isenabled(), gc.get_freeze_count()) == (is_enabled, frozen)
    finally:
        gc.enable()


def test_workers_start_beside_a_file_with_the_name_of_a_standard_module(tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("STRENGTH = 3\n")
    monkeypatch.chdir(tmp_path)
    assert main(f"train a2c gym:CartPole-v1 {FLAGS} --env-workers 1".split()) == 0
