import functools
import subprocess
import sys

import gymnasium
import pytest
from env_play import idle
from toy_envs import Counter, make_counter

from fastrl.envs import canonical_name, list_envs, make_envs, runs_user_code
from fastrl.envs.make import env_seeds
from fastrl.errors import UsageError

USER_MODULE = """
import gymnasium
from toy_envs import Counter

def make(length=3):
    return Counter(length)

gymnasium.register("Mine-v0", make, max_episode_steps=50)
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """A module that only the working directory holds."""
    (tmp_path / "my_world.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_world", None)
    gymnasium.registry.pop("Mine-v0", None)


@pytest.mark.usefixtures("user_module")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["py:my_world:make", "gym:my_world:Mine-v0", "my_world:Mine-v0"])
def test_module_in_the_working_directory_is_found_and_gets_its_options(name, workers):
    assert runs_user_code(name)
    assert canonical_name(name) == name
    assert "my_world" not in sys.modules
    with make_envs(name, num_envs=1, seed=0, workers=workers, options={"length": 1}) as envs:
        envs.reset()
        assert idle(envs).terminated.all()


@pytest.mark.parametrize("name", ["CartPole-v1", "gym:CartPole-v1", "MetaWorld/Reach-v3"])
def test_plain_ids_run_no_user_code(name):
    assert not runs_user_code(name)


def test_callables_are_named_after_their_function():
    assert canonical_name(Counter) == "py:toy_envs:Counter"
    assert canonical_name(functools.partial(make_counter, 2)) == "py:toy_envs:make_counter"


def test_both_libraries_are_listed():
    ids = list_envs()
    assert "Pong-v5" in ids["envpool"]
    assert "Taxi-v4" in ids["gymnasium"]


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("CartPol-v1", {}, "did you mean CartPole-v1"),
        ("PONG-V5", {}, "did you mean Pong-v5"),
        ("gym:cartpole-v1", {}, "did you mean CartPole-v1"),
        ("gym:toy_envs:CartPole", {}, "did you mean CartPole-v"),
        ("py:toy_envs:make_conter", {}, "did you mean make_counter"),
        ("py:toy_envs", {}, "py:module:factory"),
        ("a:b:c:d", {}, "py:module:factory"),
        ("py:no_such_module:make", {}, "No module named 'no_such_module'"),
        ("py:toy_envs.py:make_counter", {}, "is a file"),
        (Counter(), {}, "an instance of Counter"),
        (lambda: None, {}, "a PettingZoo env or a batched env, not NoneType"),
        (lambda: gymnasium.make_vec("CartPole-v1"), {"workers": 1}, "is a batched env"),
        ("vec:Pendulum-v1", {}, "no vector entry point; for copies of it, write gym:Pendulum-v1"),
        ("vec:CartPole-v1", {"options": {"num_envs": 3}}, "use --num-envs"),
        ("vec:CartPole-v1", {"retry_seeds": 0.5}, "seeds its own resets"),
        (gymnasium.make_vec("CartPole-v1"), {"max_episode_steps": 5}, "keeps its own time limit"),
        (gymnasium.make_vec("CartPole-v1"), {"options": {"a": 1}}, "is made already"),
        (lambda: 1 / 0, {}, r"(?s)test_env_names.py.*ZeroDivisionError"),
        (lambda env=Counter(): env, {}, "a new environment on every call"),  # noqa: B008
        ("Pong-v5", {"options": {"frameskip": 2}}, "did you mean frame_skip"),
        ("Pong-v5", {"options": {"frame_skip": "2"}}, "frame_skip takes a value of type int"),
        ("Pong-v5", {"options": {"stack_num": 2}, "history": 3}, "contradicts"),
        ("gym:FrozenLake-v1", {"options": {"is_slipery": False}}, "did you mean is_slippery"),
        (make_counter, {"options": {"lenght": 2}}, "did you mean length"),
        ("CartPole-v1", {"options": {"seed": 1}}, "use --seed"),
        ("CartPole-v1", {"options": {"batch_size": 1}}, "use --num-envs"),
        ("gym:CartPole-v1", {"options": {"max_episode_steps": 1}}, "use --max-episode-steps"),
        ("FetchReach-v4", {"info_keys": ["distanse"]}, "did you mean distance"),
        ("CartPole-v1", {"workers": 2}, "gym:CartPole-v1"),
        ("TicTacToe-v1", {}, "has several agents"),
        ("Tetris-v0", {}, "to mask combinations"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs must be"),
        ("CartPole-v1", {"history": 1.5}, "history must be"),
        ("CartPole-v1", {"max_episode_steps": 2**40}, "max_episode_steps must be"),
        ("CartPole-v1", {"seed": -1}, "seed must be"),
    ],
)
def test_mistakes_are_refused_with_a_remedy(source, keywords, message):
    with pytest.raises(UsageError, match=message):
        make_envs(source, **{"num_envs": 2, "seed": 0} | keywords)


def test_missing_package_is_named(monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Absent-v0", "absent_physics:Env")
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    with pytest.raises(UsageError, match="cannot load Absent-v0: No module named 'absent_physics'"):
        make_envs("Absent-v0", num_envs=1, seed=0)


def test_missing_system_library_is_named(monkeypatch):
    def lacks_qt(env_id):
        raise ImportError("requires Qt 5")

    monkeypatch.setattr("envpool.make_spec", lacks_qt)
    with pytest.raises(UsageError, match="cannot run on this machine: requires Qt 5"):
        make_envs("CoinrunEasy-v0", num_envs=1, seed=0)


def test_neighbouring_run_seeds_share_no_environment_seed():
    seeds = [seed for run in (0, 1, 2, 2**80) for seed in env_seeds(run, 1000)]
    assert len(set(seeds)) == len(seeds)
    assert 0 <= min(seeds) < max(seeds) < 2**31
    assert env_seeds(5, 3) == env_seeds(5, 8)[:3]


def test_gymnasium_runs_import_neither_envpool_nor_torch():
    program = (
        "import sys, fastrl.envs\n"
        "fastrl.envs.make_envs('gym:CartPole-v1', num_envs=1, seed=0).reset()\n"
        "assert not {'envpool', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
