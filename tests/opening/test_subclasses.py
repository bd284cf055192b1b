"""A subclass adds a loss, a network or a reward to a built-in learner. Schedules are functions."""

import runpy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from learners import learner_of
from numpy.testing import assert_allclose
from probe_envs import Chain, Match
from stored_runs import StopAt, assert_same_learner, rows_of
from torch import nn

import fastrl
from fastrl import TrainingError, UsageError, extend
from fastrl.cli import main
from fastrl.config import SACConfig
from fastrl.config.registry import ALGORITHMS
from fastrl.extend import SAC, Algorithm, register

ON = {"steps": 1600, "num_envs": 4, "horizon": 8, "lr": 0.02, "lr_schedule": "linear"}
OFF = {"steps": 1400, "num_envs": 4, "learning_starts": 200, "train_every": 4, "batch_size": 32}
OFF |= {"lr": 0.02, "lr_schedule": "linear"}
SOFT = OFF | {"tau": 0.2, "temperature": 1e-3, "learn_temperature": False}
BASES = {
    "PPO": ("ppo", ON | {"epochs": 2}),
    "A2C": ("a2c", ON),
    "PQN": ("pqn", ON | {"epochs": 2}),
    "DQN": ("dqn", OFF | {"target_every": 20}),
    "TD3": ("td3", OFF | {"tau": 0.2}),
    "SAC": ("sac", SOFT),
    "TQC": ("sac", SOFT | {"quantiles": 5, "drop_quantiles": 0}),
    "XQC": ("xqc", SOFT | {"normalize_reward": False}),
}
CONTINUOUS = "TD3", "SAC", "TQC", "XQC"
STATES = torch.arange(3)


@pytest.fixture
def registered():
    """Registers a subclass with these methods, under the name `own`."""

    def add(base, config=None, **methods):
        ALGORITHMS.pop("own", None)
        learner = type("Own", (getattr(extend, base),), methods)
        register(Algorithm("own", config or ALGORITHMS[BASES[base][0]].config, learner))
        return "own"

    yield add
    ALGORITHMS.pop("own", None)


def add_guesser(self, setup):
    self.guesser = setup.make_network(self.policy, 1)


def guess_the_state(self, batch, output=None):
    return (self.guesser(batch.obs).squeeze(1) - batch.obs["obs"][-len(batch.action) :]).square()


@pytest.mark.parametrize("base", BASES)
def test_each_learner_takes_a_reward_and_trains_a_network(train, registered, caplog, base):
    def for_reaching_state_one(self, obs, action, next_obs):
        return ((obs["obs"] == 0) & (next_obs["obs"] == 1)).float()

    methods = {"add_networks": add_guesser, "intrinsic_reward": for_reaching_state_one}
    loss = "extra_critic_loss" if base in ("TQC", "TD3", "A2C") else "extra_loss"
    algo = registered(base, **methods, **{loss: guess_the_state})
    env, continuous = partial(Chain, base in CONTINUOUS), base in CONTINUOUS
    settings = BASES[base][1] | {"gamma": 0.5, "hidden": (16,), "compile": "native"}
    out = Path(train("a2c", Chain, steps=1).path).with_name("own")
    learner = learner_of(train, algo, env, out=out, **settings)

    assert_allclose(learner.guesser({"obs": STATES}).detach().ravel(), [0, 1, 2], atol=0.05)
    critic = fastrl.load_critic(out)
    action = None if critic.kind == "V" else learner.policy.act(STATES)
    assert_allclose(critic.value(STATES, action), [2.75, 1.5, 1], atol=0.15 if continuous else 0.06)
    last = rows_of(out)[-1]
    assert float(last["episode/return"]) == 3
    assert float(last["train/intrinsic_reward"]) == pytest.approx(1 / 3, abs=0.12)
    assert 0 <= float(last[f"train/{loss}"]) < 0.01
    assert not caplog.text


@pytest.mark.parametrize("base", ["PPO", "DQN", "SAC", "TD3"])
def test_an_extra_loss_moves_the_policy(train, registered, base):
    def prefer_the_wrong_action(self, batch, output):
        if base in CONTINUOUS:
            return 100 * (output.sample(None)[0] + 0.9).square().sum(1)
        return 100 * (
            -output.log_probs[0][:, 1] if base == "PPO" else (output.values[:, 1] - 5) ** 2
        )

    env = partial(Match, action="box" if base in CONTINUOUS else "discrete")
    algo = registered(base, extra_loss=prefer_the_wrong_action)
    run = train(algo, env, **BASES[base][1] | {"hidden": (16,), "compile": "auto"})
    assert_allclose(
        run.policy.act([[1, 0], [0, 1]]).ravel(), 2.4 if base in CONTINUOUS else 0, atol=0.2
    )


@pytest.mark.parametrize("base", ["PPO", "DQN"])
def test_a_subclass_has_memory_and_resumes_exactly(train, registered, base):
    def fading(self, obs, action, next_obs):
        return (1 - self.progress) * self.guesser(next_obs).squeeze(1)

    methods = {"add_networks": add_guesser, "intrinsic_reward": fading}
    algo = registered(
        base, **methods, extra_loss=lambda self, batch, _: self.guesser(batch.obs).mean()
    )
    settings = BASES[base][1] | {"steps": 400, "memory": "gru", "memory_size": 4, "hidden": (4,)}
    settings |= {"compile": "auto", "sequence_length": 4} | (
        {"burn_in": 2} if base == "DQN" else {}
    )
    stopped = train(algo, Chain, callbacks=[StopAt(300)], **settings)
    unbroken = train(algo, Chain, **settings)
    assert_same_learner(fastrl.resume(stopped, env=Chain), unbroken)
    assert abs(float(rows_of(unbroken)[-1]["train/intrinsic_reward"])) < 0.5


def sets(**values):
    return lambda self, setup: vars(self).update(values)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            {"extra_loss": lambda self, batch, out: out.entropy()[:, None]},
            r"for each row, \[8\], not \[8, 1\]",
        ),
        ({"extra_loss": lambda self, batch, out: batch.advantage}, "depends on no weight"),
        (
            {"add_networks": add_guesser, "extra_loss": lambda self, batch, out: out.entropy()},
            "no extra loss of Own depends on guesser",
        ),
        ({"intrinsic_reward": lambda *_: 1.0}, "intrinsic_reward of Own must give a tensor"),
        ({"add_networks": sets(layer=nn.Linear(1, 1))}, "adds weights that no loss trains"),
        ({"add_networks": sets(layers=[nn.Linear(1, 1)])}, "nn.ModuleList"),
        ({"add_networks": sets(network=nn.Linear(1, 1))}, "sets network, which the learner has"),
    ],
)
def test_a_subclass_that_would_learn_wrongly_is_refused(train, registered, methods, message):
    with pytest.raises(UsageError, match=message):
        train(registered("PPO", **methods), Chain, steps=8, num_envs=1, horizon=8, compile="auto")


def test_a_loss_for_the_other_step_is_refused(train, registered):
    def of_the_policy(self, batch):
        return self.policy(batch.obs).sample(None)[0].square().sum(1)

    with pytest.raises(UsageError, match="extra_critic_loss of Own depends on no weight"):
        train(registered("SAC", extra_critic_loss=of_the_policy), partial(Chain, True), **SOFT)


def test_each_of_n_steps_gets_its_intrinsic_reward_or_the_run_is_refused(train, registered):
    algo = registered("DQN", intrinsic_reward=lambda self, obs, action, _: torch.ones(len(action)))
    settings = BASES["DQN"][1] | {"n_step": 3, "gamma": 0.5, "hidden": (16,), "compile": "native"}
    with pytest.raises(UsageError, match="needs n_step=1"):
        train(algo, Chain, **settings)
    critic = fastrl.load_critic(train(algo, Chain, memory="gru", memory_size=4, **settings))
    assert critic.value(0, state=critic.initial_state())[0].max() == pytest.approx(3.5, abs=0.1)


def test_added_networks_adapt_their_rate_and_start_anew_beside_a_taken_critic(
    train, registered, tmp_path, caplog
):
    source = train("ppo", Chain, **ON)
    algo = registered("PPO", add_networks=add_guesser, extra_loss=guess_the_state)
    settings = ON | {"steps": 64, "lr": 1e-5, "lr_schedule": "adaptive", "init_from": source.path}
    learner = learner_of(train, algo, Chain, out=tmp_path / "own", **settings)
    (added,), main = learner.extension.optimizers, learner.network.optimizers[0]
    assert added.knobs.get("lr") == main.knobs.get("lr") > 1e-5
    assert fastrl.load_critic(tmp_path / "own").value(0) == pytest.approx(2.97, abs=0.2)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "widths", "guesser_is_taken", "critic_is_taken"),
    [
        ("guesser", (4, 3), True, True),
        ("guesser", (4, 5), False, False),
        ("guesser", (4, 3, 3), False, False),
        ("guess", (4, 3), False, True),
    ],
)
def test_an_added_network_is_taken_whole_or_not_at_all(
    train, registered, tmp_path, caplog, name, widths, guesser_is_taken, critic_is_taken
):
    def start(name, widths, **settings):
        def add_networks(self, setup):
            setattr(self, name, nn.Sequential(*map(nn.Linear, (1, *widths), widths)))

        def extra_loss(self, batch, output):
            return getattr(self, name)(batch.value[:, None]).mean()

        algo = registered("PPO", add_networks=add_networks, extra_loss=extra_loss)
        return learner_of(train, algo, Chain, steps=8, num_envs=1, horizon=8, lr=0, **settings)

    def are_same(*networks):
        return next(networks[0].parameters()).equal(next(networks[1].parameters()))

    source = start("guesser", (4, 3), out=tmp_path / "source")
    learner = start(name, widths, out=tmp_path / "own", init_from=tmp_path / "source", seed=5)
    assert are_same(learner.policy, source.policy)
    assert are_same(getattr(learner, name), source.guesser) == guesser_is_taken
    assert are_same(learner.network.critic, source.network.critic) == critic_is_taken
    assert ("only its policy is taken" not in caplog.text) == critic_is_taken


def test_a_learner_must_suit_its_settings(train, registered):
    with pytest.raises(UsageError, match="call for TQC"):
        train(registered("SAC"), "Pendulum-v1", quantiles=5)
    with pytest.raises(UsageError, match="call for PPO"):
        train(registered("A2C", ALGORITHMS["ppo"].config), Chain)
    with pytest.raises(UsageError, match="must derive from PPOConfig"):
        register(Algorithm("other", SACConfig, SAC, presets="ppo"))


def test_the_example_of_distillation_is_native_takes_ppos_presets_and_exports(
    train, tmp_path, caplog
):
    runpy.run_path(Path(__file__).parents[2] / "examples/rnd.py")
    try:
        settings = {"preset": None, "compile": "native", "steps": 8000}
        learner = learner_of(train, "rnd", "MiniGrid-Empty-5x5-v0", out=tmp_path / "a", **settings)
        fastrl.export(tmp_path / "a", tmp_path / "policy.h")
    finally:
        del ALGORITHMS["rnd"]
    assert not learner._compiled_step.fallbacks
    assert learner.config.entropy_coef == 0.01
    first, *_, last = (float(row["train/extra_loss"]) for row in rows_of(tmp_path / "a"))
    assert last < first / 3
    assert not caplog.text


def test_the_on_policy_parts_make_a_whole_learner(train):
    @dataclass(frozen=True, kw_only=True)
    class Config(extend.OnPolicyConfig):
        pass

    class Reinforce:
        saved, gradient_steps = ("network", "estimator"), 0

        def __init__(self, config, setup, rollout):
            self.network = extend.ActorCritic(config, setup)
            self.policy, placed = self.network.policy, extend.DeviceRollout(rollout, setup.place)
            self.estimator = extend.AdvantageEstimator(config, self.network, placed, lam=1)
            self.sampler = extend.RowSampler(placed, 32, setup.rng, setup.place)
            self.step = setup.compile(self.descend)

        def descend(self):
            batch = self.sampler.minibatch()
            distribution, value = self.network(batch.obs)
            log_prob = distribution.log_prob(batch.action)
            loss = extend.policy_gradient_loss(log_prob, batch.advantage)
            loss += extend.value_loss(value, batch.value, batch.target, clip=None)
            extend.minimize(batch.mean(loss), *self.network.optimizers)

        def update(self, last_obs, progress):
            self.estimator.refresh(last_obs)
            self.gradient_steps += self.sampler.run(self.step, epochs=1)

        def pop_metrics(self):
            return {}

    register(Algorithm("own", Config, Reinforce))
    try:
        run = train("own", Match, **ON | {"eval_episodes": 10, "compile": "native"})
    finally:
        del ALGORITHMS["own"]
    assert run.summary["eval_return"] == 1


def warm_up(progress):
    return min(1, 2 * progress)


def test_schedules_may_be_functions_and_are_named_again_to_resume(train):
    own = {
        "lr_schedule": warm_up,
        "critic_lr_schedule": lambda progress: 3,
        "clip_schedule": warm_up,
    }
    settings = {"steps": 80, "num_envs": 1, "horizon": 20, "lr": 0.01, "log_every": 1} | own
    unbroken = train("ppo", "Pendulum-v1", **settings)
    rows = rows_of(unbroken)
    assert_allclose([float(row["train/lr"]) for row in rows], [0, 0.005, 0.01, 0.01], rtol=1e-6)
    assert float(rows[0]["train/critic_lr"]) == pytest.approx(0.03)

    stopped = train("ppo", "Pendulum-v1", callbacks=[StopAt(40)], **settings)
    assert fastrl.evaluate(stopped).returns
    with pytest.raises(UsageError, match=r"uses the lr_schedule .*warm_up, and stored runs never"):
        fastrl.resume(stopped)
    with pytest.raises(UsageError, match="was trained with lr_schedule"):
        fastrl.resume(stopped, **own | {"lr_schedule": "linear"})
    assert_same_learner(fastrl.resume(stopped, **own), unbroken)


def test_the_command_line_imports_a_schedule(tmp_path):
    flags = ["--steps", "40", "--lr-schedule", "math:cos", "--eval-episodes", "1"]
    out = str(tmp_path / "run")
    assert main(["train", "a2c", "CartPole-v1", "--preset", "none", "--out", out, *flags]) == 0
    assert main(["resume", out, "--steps", "80"]) == 2
    assert main(["resume", out, "--steps", "80", "--lr-schedule", "math:cos"]) == 0
    assert float(rows_of(out)[-1]["train/lr"]) == pytest.approx(7e-4 * np.cos(0.5), rel=0.2)


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        (lambda: 1, UsageError, "takes 0 positional arguments"),
        (lambda progress: None, UsageError, "must map the run's progress"),
        (lambda progress: 0.7 - progress, TrainingError, r"at 0\.75 it gave -0\.05"),
    ],
)
def test_a_schedule_that_gives_no_factor_is_named(train, schedule, error, message):
    with pytest.raises(error, match=message):
        train("a2c", "Pendulum-v1", steps=80, num_envs=1, horizon=20, lr_schedule=schedule)
