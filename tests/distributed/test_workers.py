"""What workers deliver and what the learner makes of it, with the workers in this process."""

import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from learners import learner_of, weights_of
from numpy.testing import assert_allclose
from placed_learners import emulate_gpu
from probe_envs import Drift
from toy_envs import Faulty, Odometer, Scripted

import fastrl
from fastrl.algorithms.common.advantages import AdvantageEstimator
from fastrl.checkpoint.state import parts_of
from fastrl.config import A3CConfig, DQNConfig, PPOConfig, TD3Config
from fastrl.config.layers import layer_config
from fastrl.errors import TrainingError, UsageError
from fastrl.nets.normalizer import Normalizer, TensorNormalizer
from fastrl.training.loops.online import OffPolicyLoop

ON_POLICY = {"workers": 2, "num_envs": 4, "horizon": 7, "steps": 150, "hidden": (8,)}
OFF_POLICY = {"workers": 2, "num_envs": 4, "steps": 200, "hidden": (8,), "sync_every": 5}
OFF_POLICY |= {"learning_starts": 20, "batch_size": 8, "train_every": 4}
NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "normalize_value": True}


class Watch(fastrl.Callback):
    def __init__(self, after_update=lambda run: None):
        self.on_update, self.rows, self.episodes = after_update, [], []

    def on_log(self, run, metrics):
        self.rows.append(metrics)

    def on_episode(self, run, episode):
        self.episodes.append(episode)


@pytest.fixture
def buffers(monkeypatch):
    """The replay buffer of each run."""
    made, advance = {}, OffPolicyLoop.advance
    monkeypatch.setattr(
        OffPolicyLoop, "advance", lambda s: (made.update({s.buffer: 0}), advance(s))
    )
    return made


def once(action, at_step):
    done = []
    return lambda run: run.steps >= at_step and not done and done.append(action())


def moments_of(rows):
    rows = np.concatenate(rows).astype(float).reshape(-1, np.prod(rows[0].shape[1:], dtype=int))
    return [np.full(rows.shape[1], len(rows)), rows.mean(0), rows.var(0)]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, ON_POLICY) for algo in ("ppo", "a2c", "a3c", "vpg", "trpo", "reps")),
        *((algo, ON_POLICY | {"collect": "async"}) for algo in ("ppo", "a2c")),
        ("dqn", OFF_POLICY | {"target": "sarsa", "replay": "prioritized", "history": 2}),
        ("sac", OFF_POLICY | {"her": "future"}),
        ("td3", OFF_POLICY | {"parameter_noise": 0.1, "ou_noise": 0.1}),
        ("pqn", ON_POLICY),
        ("dqn", OFF_POLICY | {"atoms": 11, "noisy": True}),
        ("xqc", OFF_POLICY),
    ],
)
def test_each_algorithm_trains_and_logs_all_workers(train, ray, algo, settings):
    first = []
    watch, env = Watch(), partial(Drift, continuous=algo not in ("dqn", "pqn"))
    watch.on_start = lambda run: first.append(weights_of(run.policy))
    run = train(algo, env, log_info=["time"], log_every=100, callbacks=[watch], **settings)
    assert not torch.equal(weights_of(run.policy), first[0])
    assert {episode.env for episode in watch.episodes} == {0, 1, 2, 3}
    assert watch.rows[0]["episode/length"] == 6
    assert 3 < watch.rows[0]["info/time"] <= 3.5
    assert all(actor.is_dead for actor in ray.actors)


def test_sync_workers_act_with_the_latest_weights_and_their_own_seeds(train, ray):
    learner = learner_of(train, "ppo", Odometer, epochs=1, **ON_POLICY)
    assert learner.gradient_steps > 3
    marks = [part.arrays[0][0, :, 0] for part in ray.taken[:2]]
    assert len(set(np.concatenate(marks))) == 4
    watch = Watch()
    train("ppo", Odometer, epochs=1, lr=0.1, callbacks=[watch], **ON_POLICY)
    assert max(row["train/kl"] for row in watch.rows) < 1e-6  # Before each rollout's only step.


def test_async_a2c_goes_on_without_a_slow_worker_and_corrects_the_lag(train, ray, monkeypatch):
    ratios, log_ratio = [], AdvantageEstimator._log_ratio
    monkeypatch.setattr(
        AdvantageEstimator, "_log_ratio", lambda s: ratios.append(log_ratio(s)) or ratios[-1]
    )
    watch = Watch(lambda run: setattr(ray.actors[0], "is_slow", run.steps < 100))
    train("a2c", Odometer, collect="async", callbacks=[watch], **ON_POLICY)
    assert len(ray.actors[1].results) > len(ray.actors[0].results) + 3
    assert max(row["workers/lag"] for row in watch.rows) > 1
    assert np.abs(ratios[0]).max() < 1e-5 < np.abs(ratios[1]).max()


def assert_saw_all(learner, rollouts_by_worker):
    """The slow twin: one pass over every worker's rows, in the order in which it made them."""
    seen, sums = [], []
    for rollouts in rollouts_by_worker:
        running = 0
        for rollout in rollouts:
            seen.append(rollout["obs"][rollout["valid"]])
            for reward, ended, valid in zip(*map(rollout.get, STEP), strict=True):
                running = running + reward
                sums.append(running[valid])
                running = running * 0.99 * ~ended
    observations, rewards, returns = parts_of(learner, Normalizer)
    assert_allclose(observations.moments, moments_of(seen), rtol=1e-9)
    assert_allclose(rewards.moments, moments_of(sums), rtol=1e-5)
    assert returns.moments[0] == sum(map(len, seen))


STEP = "reward", "terminated", "valid"


def fields_of(part):
    names = "obs", "action", "log_prob", "reward", "terminated", "truncated", "valid"
    return dict(zip(names, part.arrays, strict=True))


def test_gathered_statistics_are_those_of_one_process_even_when_a_worker_dies(train, ray):
    watch = Watch(once(lambda: ray.kill(ray.actors[0]), at_step=60))
    learner = learner_of(train, "ppo", Odometer, callbacks=[watch], **ON_POLICY, **NORMALIZED)
    assert watch.rows[-1]["workers/replaced"] == 1
    taken = set(map(id, ray.taken))
    parts = ([part for part in actor.results if id(part) in taken] for actor in ray.actors)
    assert_saw_all(learner, [[fields_of(part) for part in each] for each in parts])


@contextmanager
def recording_rollouts():
    """By the estimator that took them in."""
    rollouts, refresh = {}, AdvantageEstimator.refresh

    def record(self, last_obs):
        fields = {name: self._rollout.source[name] for name in STEP} | self._rollout.source["obs"]
        rollouts.setdefault(self, []).append({name: a.copy() for name, a in fields.items()})
        refresh(self, last_obs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AdvantageEstimator, "refresh", record)
        yield rollouts


def test_a3c_merges_the_statistics_of_all_workers(train, ray):
    with recording_rollouts() as rollouts:
        learner = learner_of(train, "a3c", Odometer, **ON_POLICY, **NORMALIZED)
    taken = set(map(id, ray.taken))
    counts = [sum(id(part) in taken for part in actor.results) for actor in ray.actors]
    assert min(counts) > 3
    assert_saw_all(learner, [each[:n] for each, n in zip(rollouts.values(), counts, strict=True)])


class GoalNorm(torch.nn.BatchNorm1d):
    def forward(self, obs):
        return super().forward(obs["achieved_goal"])


@pytest.mark.parametrize("more", [{}, {"critic_lr": 0.003}, {"encoder": GoalNorm(2)}])
def test_a3c_with_one_worker_is_a2c(train, ray, monkeypatch, more):
    monkeypatch.setattr("fastrl.distributed.ray.launcher.seed_of_process", lambda seed, *_: seed)
    settings = ON_POLICY | NORMALIZED | more | {"gae_lambda": 0.9, "lr_schedule": "linear"}
    split = train("a3c", Drift, **settings | {"workers": 1})
    whole = train("a2c", Drift, **settings | {"workers": 0})
    assert split.gradient_steps == whole.gradient_steps
    ours, theirs = split.policy.state_dict(), whole.policy.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [Normalizer, TensorNormalizer])
def test_merged_moments_are_those_of_all_rows(kind):
    rng, merged = np.random.default_rng(0), kind(3)
    batches = [rng.normal(1e4 * size, size + 1, (size, 3)) for size in (0, 1, 0, 70, 5)]
    as_operand = np.asarray if kind is Normalizer else torch.from_numpy
    for batch in batches:
        apart = kind(3)
        apart.exchange = lambda moments: merged.merge(moments) or []
        apart.update(as_operand(batch), as_operand(np.ones(len(batch), bool)))
    assert_allclose(merged.moments, moments_of(batches), rtol=1e-10)
    assert_allclose(merged.scale, np.concatenate(batches).std(0) ** -1, rtol=1e-6)


def test_replay_holds_true_transitions_and_no_window_spans_a_death(train, ray, buffers):
    watch = Watch(once(lambda: ray.kill(ray.actors[1]), at_step=60))
    settings = OFF_POLICY | {"target": "sarsa", "n_step": 2, "gamma": 1, "normalize_obs": True}
    run = train("dqn", Odometer, callbacks=[watch], **settings | {"sync_every": 4})
    assert watch.rows[-1]["workers/replaced"] == 1
    batch = next(iter(buffers)).sample(4000)
    (mark, time, _), (next_mark, next_time, led_by) = batch.obs["obs"].T, batch.next_obs["obs"].T
    assert (mark == next_mark).all()
    assert_allclose(batch.reward, mark * (next_time - time), rtol=1e-6)
    is_single = next_time - time == 1
    assert (led_by == batch.action[:, 0])[is_single].all()
    assert (is_single & (next_time < 5)).any()  # Where the death cut an episode off.
    seen = [part.obs["obs"][:-2][part.fields["valid"]] for part in ray.taken]
    assert_allclose(run.policy.inputs.normalizer.moments, moments_of(seen), rtol=1e-9)


def test_back_pressure_holds_the_ratio_and_bounds_what_is_under_way(train, ray):
    def check(run):
        assert run.gradient_steps == run.config.updates_due(run.steps)
        ahead.append(sum(len(actor.results) for actor in ray.actors) - len(ray.taken))

    ahead = []
    train("dqn", Odometer, callbacks=[Watch(check)], **OFF_POLICY | {"steps": 600})
    assert set(ahead) == {4}  # Two batches for each worker.


def test_workers_explore_in_their_own_ways(train, ray):
    settings = OFF_POLICY | {"random_steps": 0, "lr": 0, "steps": 400}
    env = partial(Scripted, observe=lambda time: np.zeros(1, np.float32))

    def strays(**exploration):
        ray.actors.clear()
        greedy = train("dqn", env, **settings, **exploration).policy.act(np.zeros(1))
        actions = (np.concatenate([part.action for part in a.results]) for a in ray.actors)
        return [(each != greedy).mean() for each in actions]

    own = strays(worker_exploration=["epsilon_start=0,1", "epsilon_end=0, 1"])
    assert own[0] == 0
    assert 0.35 < own[1] < 0.65
    spread = strays(epsilon_start=0.8, epsilon_end=0.8, epsilon_spread=150)
    assert spread[0] > 0.1
    assert spread[1] == 0


def test_an_episode_limit_outlasts_deaths_and_resumes_and_ends_the_run(train, ray):
    watch = Watch(once(lambda: ray.kill(ray.actors[0]), at_step=30))
    settings = OFF_POLICY | {"num_envs": 2, "worker_episodes": 9, "steps": 60}
    first = train("dqn", Odometer, callbacks=[watch], **settings)
    assert not first.stopped
    run = fastrl.resume(first, env=Odometer, steps=10**6, callbacks=[watch])
    assert run.stopped_by == "episode_limit"
    assert np.bincount([episode.env for episode in watch.episodes]).tolist() == [9, 9]


def test_evaluation_workers_play_fixed_seeds_without_noise(train, ray):
    evaluations, watch = [], Watch(once(lambda: ray.kill(ray.actors[-1]), at_step=90))
    watch.on_evaluation = lambda run, evaluation: evaluations.append(evaluation.returns)
    settings = {"eval_workers": 2, "eval_episodes": 5, "eval_every": 60, "gaussian_noise": 1}
    env = partial(Drift, continuous=True)
    train("td3", env, lr=0, callbacks=[watch], **OFF_POLICY, **settings)
    assert len(ray.actors) == 5
    assert len(set(evaluations[0])) == 5
    assert evaluations == [evaluations[0]] * 3


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("ppo", ON_POLICY | NORMALIZED), ("a3c", ON_POLICY | NORMALIZED), ("dqn", OFF_POLICY)],
)
def test_a_learner_on_an_emulated_gpu_ends_as_on_the_host(train, ray, monkeypatch, algo, settings):
    emulate_gpu(monkeypatch)
    here, there = (train(algo, Drift, device=each, **settings) for each in ("cpu", "cuda"))
    assert_allclose(weights_of(there.policy), weights_of(here.policy), atol=1e-4)


def test_a_worker_that_always_dies_ends_the_run(train, ray):
    ray.is_deadly = True
    with pytest.raises(TrainingError, match="died 3 times in a row"):
        train("ppo", Odometer, **ON_POLICY)


def test_an_error_in_a_workers_env_reaches_the_user(train, ray):
    with pytest.raises(TrainingError, match=r"(?s)worker \d.*the wheels came off"):
        train("ppo", partial(Faulty, "raise"), **ON_POLICY)


class Jammed(torch.nn.Module):
    def forward(self, rows):
        if len(rows) == 3:  # A worker's environments.
            raise RuntimeError("it jammed", threading.Lock())
        return rows


def test_an_error_that_cannot_be_pickled_is_not_taken_for_a_death(train, ray):
    with pytest.raises(TrainingError, match=r"(?s)worker 0 failed.*in forward.*it jammed"):
        train("ppo", Odometer, encoder=Jammed(), **ON_POLICY | {"num_envs": 6})


@pytest.mark.parametrize(
    ("algo", "env", "workers", "num_envs"),
    [
        ("sac", "Pendulum-v1", 0, 1),
        ("sac", "Pendulum-v1", 2, 2),
        ("ppo", "CartPole-v1", 4, 16),
        ("ppo", "CartPole-v1", 3, 18),
        ("maml", "Pendulum-v1", 2, 1),
    ],
)
def test_any_number_of_workers_fits_unless_num_envs_is_given(algo, env, workers, num_envs):
    assert layer_config(algo, env, keywords={"workers": workers}).num_envs == num_envs
    with pytest.raises(UsageError, match="multiple of workers"):
        layer_config("ppo", env, keywords={"workers": 3, "num_envs": 16})


def test_a_batch_may_be_larger_than_the_replay(train, ray, buffers):
    run = train("dqn", Odometer, **OFF_POLICY | {"buffer_size": 12, "sync_every": 20, "n_step": 2})
    assert run.gradient_steps == run.config.updates_due(run.steps)
    batch = next(iter(buffers)).sample(100)
    assert (batch.obs["obs"][:, 0] == batch.next_obs["obs"][:, 0]).all()


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (PPOConfig, {"workers": 3}, "multiple of workers"),
        (PPOConfig, {"ray_address": "head:6379"}, "give --workers too"),
        (PPOConfig, {"workers": 1, "ray_address": "ray://head:10001"}, "HOST:PORT"),
        (PPOConfig, {"workers": 1, "ray_address": "head:99999"}, "HOST:PORT"),
        (A3CConfig, {"workers": 0}, "at least one worker"),
        (A3CConfig, {"collect": "async"}, "leave out collect"),
        (DQNConfig, {"worker_episodes": 5}, "give --workers too"),
        (DQNConfig, {"workers": 1, "worker_exploration": "lr=1"}, "unknown exploration setting"),
        (TD3Config, {"workers": 1, "worker_exploration": "ou_noise=1,2"}, "1 to 1 values"),
        (TD3Config, {"workers": 1, "worker_exploration": "ou_noise=-1"}, "at least 0"),
    ],
)
def test_settings_that_do_not_fit_are_refused(config, settings, message):
    with pytest.raises(UsageError, match=message):
        config(**settings)


class Pushes(fastrl.Tasks):
    def sample(self, rng):
        return int(rng.integers(3, 7))

    def make_env(self, task):
        return TimeLimit(Drift(continuous=True), task)


def test_maml_on_workers_is_the_same_run_even_when_one_dies(train, ray):
    settings = {"tasks": 3, "episodes": 2, "steps": 150, "hidden": (8,), "epochs": 1}
    settings |= {"max_episode_steps": 6, "normalize_obs": True}
    here, there = Watch(), Watch(once(lambda: ray.kill(ray.actors[0]), at_step=1))
    alone = train("maml", Pushes, callbacks=[here], **settings)
    shared = train("maml", Pushes, callbacks=[there], workers=2, **settings)
    assert there.rows[-1]["workers/replaced"] == 1
    assert there.episodes == here.episodes
    assert torch.equal(weights_of(shared.policy), weights_of(alone.policy))
