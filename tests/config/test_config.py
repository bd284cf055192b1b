import fnmatch
import tomllib
from importlib import resources

import numpy as np
import pytest

from fastrl import UsageError
from fastrl.config import A2CConfig, DQNConfig, PPOConfig
from fastrl.config.layers import Layers, layer_config, preset_for, presets_of
from fastrl.config.registry import ALGORITHMS, find_algorithm
from fastrl.config.run_spec import RunSpec, read_config_file
from fastrl.config.settings import settings_of


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "my config.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config_file(path)

    return read


@pytest.mark.parametrize("steps", [1e6, "1e6", "1_000_000", np.int64(10**6)])
def test_step_counts_become_integers(steps):
    converted = PPOConfig(steps=steps).steps
    assert (converted, type(converted)) == (10**6, int)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 1.5}, "steps must be a whole number, not 1.5"),
        ({"steps": True}, "steps must be a whole number"),
        ({"steps": 10**400}, "steps must be a whole number"),
        ({"num_envs": 10**9}, "num_envs must be at most 65,536"),
        ({"lr": "nan"}, "lr must be a finite number"),
        ({"gamma": 1.5}, "gamma must be at most 1"),
        ({"clip": 0}, "clip must be above 0"),
        ({"hidden": [64, 0]}, "hidden must be at least 1"),
        ({"hidden": [1] * 65}, "hidden has 65 layers"),
        ({"normalize_obs": "no"}, "normalize_obs must be true or false"),
        ({"optimizer": "Adan"}, "did you mean adam"),
        ({"env_option": ["g=1"]}, "env_option must be a table"),
    ],
)
def test_bad_values_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        PPOConfig(**settings)


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(UsageError, match="only ppo"):
        A2CConfig(critic_lr_schedule="adaptive")
    with pytest.raises(UsageError, match="new goal at each draw"):
        DQNConfig(her="future", replay="prioritized")
    with pytest.raises(UsageError, match="min_return"):
        DQNConfig(min_return=1, max_return=0)


def test_precedence(read):
    file = read("epochs = 3\nlr = 0.5\n[env_option]\na = 1\nb = 1")
    keywords = {"lr": 0.25, "env_option": {"b": 2}}
    config = layer_config("ppo", "CartPole-v1", file=file, keywords=keywords)
    assert (config.clip, config.gamma, config.epochs, config.lr) == (0.2, 0.98, 3, 0.25)
    assert config.env_option == {"a": 1, "b": 2}
    assert layer_config("ppo", "gym:CartPole-v1", keywords={}).gamma == 0.98
    assert layer_config("ppo", "CartPole-v1", preset="none", keywords={}) == PPOConfig()
    assert layer_config("ppo", "Pong-v5", family="atari", keywords={}).shared_trunk


@pytest.mark.parametrize(
    "content",
    [
        "steps = 1e6\nnum_envs = 2",
        "steps = 1_000_000\r\nnum-envs = 2\r\n",
        b'\xef\xbb\xbfsteps = "1e6"  # caf\xc3\xa9\nnum_envs = 2.0',
    ],
)
def test_files_as_people_save_them(read, content):
    config = layer_config("ppo", "", file=read(content), preset="none", keywords={})
    assert config == PPOConfig(steps=10**6, num_envs=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 3", "my config.toml: unknown ppo setting 'epoch'; did you mean epochs"),
        ("steps = 1.5", "my config.toml: steps must be a whole number"),
        ("steps = ", "not valid TOML"),
        ("steps = 1".encode("utf-16"), "not UTF-8"),
        ("num_envs = 1\nnum-envs = 2", "twice"),
        ("n_steps = 3", "did you mean horizon"),
        ('algo = "a2c"', "is for a2c, not ppo"),
        ("format = 2", "has format 2"),
        ("env = 3", "env in .* must be text"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(10),
)
def test_bad_files_are_explained(read, content, message):
    with pytest.raises(UsageError, match=message):
        layer_config("ppo", "", file=read(content), keywords={})


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_written_recipe_is_complete_and_reads_back_the_same(read, algo):
    algorithm = find_algorithm(algo)
    config = algorithm.config(max_grad_norm=None, env_option={"name": 'a "b" [c]', "g": 1.5})
    for _ in range(2):
        file = read(RunSpec(algorithm, "CartPole-v1", config).to_toml())
        assert file.settings.keys() == settings_of(algorithm.config).keys()
        assert layer_config(file.algo, file.env, file=file, keywords={}) == config


@pytest.mark.parametrize("value", [len, None, (1, 2), np.zeros(2)])
def test_an_option_that_toml_cannot_hold_is_asked_for_again(read, value):
    config = PPOConfig(env_option={"reward": value})
    file = read(RunSpec(find_algorithm("ppo"), "Maze", config).to_toml())
    with pytest.raises(UsageError, match="env option reward"):
        layer_config("ppo", "Maze", file=file, keywords={})
    again = layer_config("ppo", "Maze", file=file, keywords={"env_option": config.env_option})
    assert again.env_option["reward"] is value


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_preset_is_valid_and_names_something_real(algo):
    from fastrl.envs import env_family, list_envs

    ids = list_envs()
    known = {*ids["envpool"], *ids["tasks"], *map(env_family, ids["envpool"])}
    known |= {"CartPoleNoVel-v1", "PendulumNoVel-v1"}  # In examples/.
    known |= {f"popgym-{name}Easy-v0" for name in ("RepeatPrevious", "PositionOnlyCartPole")}
    presets = tomllib.loads((resources.files("fastrl.config") / f"presets/{algo}.toml").read_text())
    assert "default" in presets
    for name in presets:
        options = {"memory": {"memory": "gru"}, "rainbow": {"atoms": 51}}
        option = options.get(name.partition(".")[0], {})
        env = name.partition(".")[2] if option else name
        assert fnmatch.filter({*known, "default", "many_envs"}, env)
        layers = Layers(algo=algo, keywords=option)
        assert layers.choose_preset(env, None) == name, "an earlier pattern hides it"
        assert layers.config(name) != find_algorithm(algo).config(**option)
        assert "memory" not in presets[name], "programs that call act(obs) would break"


@pytest.mark.parametrize("preset", sorted(presets_of("bc").keys() & presets_of("ppo").keys()))
def test_a_clone_has_the_network_of_ppos_preset_so_that_ppo_can_go_on_from_it(preset):
    clone, ppo = (Layers(algo=algo, keywords={}).config(preset) for algo in ("bc", "ppo"))
    for name in "hidden", "activation", "normalize_obs":
        assert getattr(clone, name) == getattr(ppo, name)


@pytest.mark.parametrize("none", [0, "0", 0.0, "0.0"])
def test_a_preset_learns_no_inner_rate_without_inner_steps(none):
    presets = [name for name, table in presets_of("maml").items() if table.get("learn_inner_lr")]
    config = Layers(algo="maml", keywords={"inner_steps": none}).config(presets[0])
    assert not config.learn_inner_lr


def test_an_env_gets_its_own_preset_or_a_patterns_or_its_familys_and_no_mixture():
    def steps(algo, env, family=None):
        return presets_of(algo).get(preset_for(algo, env, family), {}).get("steps")

    assert steps("sac", "FetchReach-v4", "mujoco.robotics") == 20_000
    assert steps("sac", "FetchPush-v4", "mujoco.robotics") == 1_000_000
    assert steps("sac", "AdroitHandDoor-v1", "mujoco.robotics") is None  # It has no goals.
    assert preset_for("ppo", "MountainCar-v0", "classic_control") == "classic_control"
    assert preset_for("ppo", "CartPole-v1", "classic_control") == "CartPole-v1"
    assert preset_for("ppo", "gym:Hopper-v5", None) == preset_for("ppo", "Hopper-v5", "mujoco.gym")


def test_ppo_has_the_policy_network_of_a_clone():
    from fastrl.envs import env_family, list_envs

    def network(algo, env):
        config = layer_config(algo, env, family=env_family(env), keywords={})
        names = "hidden", "activation", "normalize_obs", "history", "env_option"
        return [getattr(config, name) for name in names]

    by_preset = {str(preset_for("ppo", e, env_family(e))): e for e in list_envs()["envpool"]}
    for with_agents in "team", "self_play", "TicTacToe-v1", "ConnectFour-v1":  # bc refuses them.
        del by_preset[with_agents]
    assert len(by_preset) > 10
    assert [e for e in by_preset.values() if network("ppo", e) != network("bc", e)] == []
