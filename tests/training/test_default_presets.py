"""Which preset an env gets, that the default copes with any units, and the hints."""

import copy
import json
import tomllib
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stored_runs import assert_same_learner, rows_of
from toy_envs import Counter

import fastrl
from fastrl import UsageError
from fastrl.api.experiments import read_sweep
from fastrl.cli import main
from fastrl.config.layers import layer_config, presets_of
from fastrl.nets.normalizer import BatchRewardScaler, Normalizer


class Aim(gymnasium.Env):
    """One step, which pays for an action on the side of a mark. Its units are as asked."""

    def __init__(self, unit=1.0, pay=1.0, continuous=False):
        self.unit, self.pay, self.continuous = unit, pay, continuous
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.float32([self.unit * (20 + self.side)]), {}

    def step(self, action):
        aimed = action.item() if self.continuous else 2 * action - 1
        return np.float32([20 * self.unit]), self.pay * self.side * aimed, True, False, {}


@pytest.mark.parametrize(("unit", "pay"), [(1e-7, 1e-8), (1e5, 1e7)])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "pqn", "dqn", "td3", "sac", "xqc"])
def test_the_default_learns_in_any_units(train, algo, unit, pay, caplog):
    has_replay = algo not in ("ppo", "a2c", "pqn")
    settings = {"steps": 500, "learning_starts": 50} if has_replay else {"steps": 8000}
    env = partial(Aim, unit, pay, continuous=algo in ("td3", "sac", "xqc"))
    run = train(algo, env, preset="auto", compile="auto", hidden=[32], eval_episodes=20, **settings)
    assert run.summary["preset"] == "default"
    assert run.summary["eval_return"] > 0.5 * pay
    assert "Hint" not in caplog.text


def grid():
    """A wrapped env of a class from the minigrid package."""
    base = type("MiniGridEnv", (Counter,), {"__module__": "minigrid.minigrid_env"})
    return gymnasium.Wrapper(type("Own", (base,), {})())


def pong(**options):
    env = gymnasium.make("ale_py:ALE/Pong-v5", max_episode_steps=3, **options)
    if options:
        return env
    return TransformObservation(
        env, lambda x: x[:40, :40], spaces.Box(0, 255, (40, 40, 3), np.uint8)
    )


@pytest.mark.parametrize(
    ("env", "settings", "preset"),
    [
        ("gym:Ant-v5", {}, "mujoco.gym"),
        ("gym:Hopper-v5", {}, "Hopper-v5"),
        ("vec:CartPole-v1", {}, "CartPole-v1"),
        ("Taxi-v3", {}, "default"),
        (lambda: gymnasium.make("MountainCar-v0"), {"env_workers": 1}, "classic_control"),
        (
            lambda: gymnasium.make_vec("MountainCar-v0", 2),
            {"max_episode_steps": None},
            "classic_control",
        ),
        (grid, {}, "minigrid"),
        (pong, {}, "atari"),
        (partial(pong, obs_type="ram"), {}, "default"),
        (grid, {"preset": "none"}, "none"),
        (Counter, {"preset": "Box2D"}, "box2d"),
    ],
)
def test_an_env_gets_its_familys_preset_and_the_run_says_so(train, env, settings, preset):
    small = {"preset": "auto", "steps": 1, "num_envs": 2, "horizon": 2, "max_episode_steps": 3}
    run = train("ppo", env, **small | settings)
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert run.preset == run.summary["preset"] == stored["preset_used"] == preset
    table = presets_of("ppo").get(preset, {})
    assert run.config.lr == stored["lr"] == table.get("lr", 3e-4)
    assert run.config.normalize_obs == table.get("normalize_obs", False)


def test_the_command_line_says_it_and_takes_any_table(tmp_path, capsys):
    line = ["train", "a2c", "gym:Acrobot-v1", "--steps", "1", "--max-episode-steps", "2", "--out"]
    main([*line, str(tmp_path / "a"), "--preset", "CartPole-v1"])
    main(["resume", str(tmp_path / "a"), "--steps", "300"])
    assert capsys.readouterr().out.count("begin from the preset CartPole-v1.") == 2
    assert main([*line, str(tmp_path / "b"), "--preset", "atary"]) == 2
    assert "did you mean atari" in capsys.readouterr().err


def test_a_group_stores_the_preset_that_its_env_calls_for(tmp_path):
    line = partial(
        fastrl.train_seeds, "ppo", "gym:MountainCar-v0", seeds=[0], out=tmp_path, resume=True
    )
    small = {"horizon": 2, "num_envs": 2, "max_episode_steps": 2, "compile": "off"}
    for steps in 1, 8:
        summary = line(steps=steps, **small).summaries[0]
        assert (summary["preset"], summary["steps"] >= steps) == ("classic_control", True)


@pytest.mark.parametrize("env", [Counter, grid])
def test_finding_the_preset_makes_no_more_envs(train, env):
    made = []
    train("ppo", lambda: made.append(1) or env(), preset="auto", steps=1, num_envs=3, horizon=2)
    assert len(made) == 3 + 1


@pytest.mark.parametrize("env", [Counter, grid])
def test_the_line_that_began_a_run_continues_it_whatever_the_presets_are_now(
    train, tmp_path, monkeypatch, env
):
    line = partial(train, "ppo", env, horizon=4, num_envs=2, resume=True, preset="auto")
    whole = line(steps=16, lr_schedule="constant")
    line(steps=8, lr_schedule="constant", out=tmp_path / "a")
    # As fastrl 0.1.0 left a run on an env that had no preset.
    old = line(steps=8, out=tmp_path / "old", preset="none").path / "config.toml"
    old.write_text(old.read_text().replace('preset_used = "none"\n', ""))
    assert not line(steps=16, out=tmp_path / "old").config.normalize_obs
    assert json.loads((tmp_path / "old/summary.json").read_text())["preset"] is None

    changed = {name: table | {"lr": 0.5} for name, table in presets_of("ppo").items()}
    monkeypatch.setattr("fastrl.config.layers.presets_of", lambda _: changed)
    assert_same_learner(whole, line(steps=16, lr_schedule="constant", out=tmp_path / "a"))
    with pytest.raises(UsageError, match="was trained with lr"):
        line(steps=24, lr=0.1, lr_schedule="constant", out=tmp_path / "a")


def test_first_weights_keep_their_network_under_a_preset(train):
    old = train("ppo", Counter, steps=1, horizon=4)
    new = train("ppo", Counter, steps=1, horizon=4, preset="auto", init_from=old)
    assert (new.config.normalize_obs, new.config.normalize_reward) == (False, False)
    standardised = train("ppo", Counter, steps=1, horizon=4, preset="auto")
    assert train("ppo", Counter, steps=1, horizon=4, init_from=standardised).config.normalize_obs


def test_an_encoder_gets_raw_inputs_unless_that_is_asked_for(train):
    run = partial(train, "a2c", Counter, steps=1, encoder=torch.nn.Linear(1, 2))
    assert not run(preset="auto").config.normalize_obs
    assert run(preset="default").config.normalize_obs


def test_a_preset_gives_way_to_a_short_run_and_is_named_in_a_clash():
    short, long = (
        layer_config("sac", "", preset="box2d", keywords={"steps": n}) for n in ("5e3", 1e5)
    )
    assert (short.learning_starts, long.learning_starts) == (1000, 10_000)
    with pytest.raises(UsageError, match="from the preset default, which --preset none"):
        layer_config("dqn", "", keywords={"num_envs": 64, "buffer_size": 100})


@pytest.mark.parametrize(("inner_steps", "learned"), [(0, False), ("0", False), (2, True)])
def test_a_preset_learns_no_inner_rate_without_inner_steps(inner_steps, learned):
    config = layer_config("maml", "HalfCheetahVelocity-v0", keywords={"inner_steps": inner_steps})
    assert config.learn_inner_lr == learned


def test_a_sweep_over_the_rewards_scale_keeps_their_units(tmp_path):
    (file := tmp_path / "s.toml").write_text('algo = "dqn"\n[space]\nreward_scale = [0.1, 1.0]')
    job, _ = read_sweep(file, tmp_path / "out", Counter, None, None, {})
    assert (job.run_spec.preset, job.config.normalize_reward) == ("default", False)


def test_settings_in_the_rewards_units_keep_those():
    def scales(**keywords):
        return layer_config("sac", "py:a:b", keywords=keywords).normalize_reward

    assert [scales(), scales(max_return=0), scales(reward_scale=5)] == [True, False, False]
    with pytest.raises(UsageError, match="leave out reward_scale, min_return and max_return"):
        scales(max_return=0, normalize_reward=True)


def test_batches_are_divided_by_the_root_mean_square_of_what_was_paid():
    reward = torch.zeros(4)
    step = BatchRewardScaler(reward).rescale
    for given, scale in (
        ([0, 0, 0, 0], 1),
        ([0, 0, 0, -7], 7),
        ([0, 0, 0, 0], 7),
        ([1, 0, -1, 1], 5),
    ):
        reward.copy_(torch.tensor(given))
        step()
        assert reward.tolist() == pytest.approx([each / scale for each in given])


def test_a_copy_of_a_normalizer_has_statistics_of_its_own():
    original = Normalizer(1)
    original.update(np.float32([[1], [3]]))
    twin = copy.deepcopy(original)
    twin.update(np.float32([[8]]))
    assert (original.mean.item(), original.scale.item(), twin.mean.item()) == (2, 1, 4)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "flag"),
    [
        ("ppo", partial(Aim, unit=1e3), {}, "--normalize-obs"),
        ("dqn", partial(Aim, unit=1e-7), {}, "--normalize-obs"),
        ("dqn", partial(Aim, pay=1e4), {"max_return": 1e5}, "--reward-scale"),
        ("a2c", partial(Aim, pay=1e4), {}, "--normalize-reward"),
        ("dqn", partial(Aim, pay=1e-6), {}, "--normalize-reward"),
        (
            "dqn",
            "CartPole-v1",
            {"lr": 3, "target": "max", "target_every": 4, "gamma": 0.9},
            "Lower --lr",
        ),
        ("a2c", "CartPole-v1", {"lr": 1, "steps": 8000}, "--entropy-coef"),
        ("ppo", "CartPole-v1", {"steps": 8000}, None),
        ("dqn", "CartPole-v1", {}, None),
        ("a2c", Aim, {"normalize_obs": True, "steps": 8000}, None),
    ],
)
def test_a_doomed_run_gets_one_hint_and_a_sound_one_none(train, algo, env, settings, flag, caplog):
    run = train(algo, env, compile="auto", log_every=200, **{"steps": 3000} | settings)
    hints = [message for message in caplog.messages if message.startswith("Hint")]
    assert len(rows_of(run)) > 2
    assert [flag in hint for hint in hints] == [True] * bool(flag)
