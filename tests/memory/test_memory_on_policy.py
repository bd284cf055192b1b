"""PPO and A2C learn from the very states that they acted with, wherever the envs step."""

import numpy as np
import pytest
import torch
from batched_envs import vector
from gymnasium.vector import AutoresetMode
from inline_ray import run_workers_inline
from learners import learner_of, weights_of
from memory_envs import Cue, CutCue, plain_loop
from stored_runs import rows_of

from fastrl.algorithms.common.samples import cut_into_sequences
from fastrl.engine.native import assembly

SMALL = {"num_envs": 4, "horizon": 12, "sequence_length": 5, "memory_size": 8, "hidden": (8,)}
WAYS = {
    "copies": (lambda make: make, {}),
    **{mode.name: (lambda make, mode=mode: vector(mode, make), {}) for mode in AutoresetMode},
    "async": (lambda make: make, {"collect": "async", "env_batch": 2}),
    "workers": (lambda make: make, {"workers": 2}),
}


def still_learner(train, monkeypatch, way, make, **settings):
    """After three rollouts that changed no weight."""
    run_workers_inline(monkeypatch)
    wrap, extra = WAYS[way]
    settings = SMALL | extra | {"steps": 130, "lr": 0, "epochs": 1, "memory": "lstm"} | settings
    return learner_of(train, "ppo", wrap(make), **settings)


def assert_ratio_is_one(learner):
    batch = learner.rollout.whole()
    within = batch.extras["is_first"].view(-1, learner.rollout.sequences.shape[1])[:, 1:]
    assert within.any(), "no episode begins inside a sequence"
    distribution, value = learner.network(batch.obs)
    assert batch.log_ratio(distribution)[batch.valid].abs().max() < 1e-5
    assert (value - batch.value)[batch.valid].abs().max() < 1e-5
    assert batch.extras["log_prob"][batch.valid].std() > 1e-4


@pytest.mark.parametrize("way", WAYS)
def test_the_first_ratio_is_one_across_episode_boundaries(train, monkeypatch, way):
    assert_ratio_is_one(still_learner(train, monkeypatch, way, Cue))


@pytest.mark.parametrize(
    "settings",
    [
        {"env_option": {"rich": True}},
        {"env_option": {"rich": True}, "actor_keys": ["signs"], "compile": "native"},
        {"env_option": {"continuous": True}, "memory": "gru", "compile": "native"},
        {"shared_trunk": True, "hidden": (8, 8), "norm": "layer", "residual": True},
        {"history": 2, "hidden": ()},
    ],
)
def test_and_with_masks_images_dicts_and_other_networks(train, monkeypatch, settings):
    assert_ratio_is_one(still_learner(train, monkeypatch, "copies", Cue, **settings))


def test_and_on_envpool_as_the_logged_kl_shows(train):
    settings = SMALL | {"steps": 500, "epochs": 1, "log_every": 48, "max_episode_steps": 7}
    run = train("ppo", "CartPole-v1", memory="gru", lr=0.05, compile="native", **settings)
    assert max(abs(float(row["train/kl"])) for row in rows_of(run)) < 1e-6


@pytest.mark.parametrize("shared_trunk", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_time_limit_bootstraps_from_the_state_of_its_episode(
    train, monkeypatch, way, shared_trunk
):
    settings = {"gamma": 0.5, "gae_lambda": 0, "shared_trunk": shared_trunk}
    learner = still_learner(train, monkeypatch, way, CutCue, **settings)
    critic = learner.network.critic
    trunk = critic.trunks[0]
    episodes = torch.tensor([[[sign, 0.0], [0, 0], [0, 1], [0, 0]] for sign in (-1, 1)])
    never, blank = torch.zeros(2, 4, dtype=bool), torch.zeros(2, 16)
    remembered = plain_loop(trunk.memory, episodes, never, blank)[:, -1]
    final_values = critic.outputs[0](trunk.layers[0](remembered)).squeeze(1)
    assert (final_values[0] - final_values[1]).abs() > 1e-3

    rows = learner.rollout.by_time
    cut = np.asarray(rows["truncated"] & rows["valid"])
    cue = np.asarray(rows["reward"])[cut]
    assert set(cue) == {0, 1}
    expected = cue + 0.5 * final_values.detach().numpy()[cue.astype(int)]
    np.testing.assert_allclose(np.asarray(rows["target"])[cut], expected, atol=1e-5)


@pytest.mark.parametrize(("horizon", "length"), [(12, 4), (12, 5), (3, 8), (7, 1)])
def test_sequences_follow_one_env_and_leave_out_no_row(horizon, length):
    rows = cut_into_sequences(horizon, 3, length)
    assert set(rows.ravel()) == set(range(3 * horizon))
    assert (np.diff(rows) == 3).all()
    assert len(rows) == 3 * -(-horizon // length)


@pytest.mark.parametrize(("algo", "memory"), [("ppo", "lstm"), ("a2c", "gru")])
def test_the_executor_learns_what_eager_torch_does(train, algo, memory):
    settings = SMALL | {"steps": 100, "memory": memory, "optimizer": "sgd", "lr": 0.1}
    eager, native = (train(algo, Cue, compile=mode, **settings) for mode in ("off", "native"))
    torch.testing.assert_close(*(weights_of(run.policy) for run in (eager, native)))


# No seed fixes an async run, and at the others' rate a few continuous runs in a hundred end badly.
GENTLY = {"lr": 0.003, "steps": 12_000}


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"memory": "lstm"}),
        ("ppo", {"memory": "gru", "collect": "async", "env_option": {"continuous": True}} | GENTLY),
        ("a2c", {"memory": "gru", "horizon": 8, "optimizer": "adam"}),
        ("a3c", {"memory": "gru", "horizon": 8, "optimizer": "adam"}),
        ("pqn", {"memory": "gru"}),
    ],
)
def test_memory_solves_what_cannot_be_solved_without(train, monkeypatch, algo, settings):
    run_workers_inline(monkeypatch)
    usual = {"steps": 6000, "num_envs": 8, "horizon": 16, "lr": 0.01, "hidden": (16,)}
    usual |= {"memory_size": 16, "compile": "native", "eval_episodes": 60}
    assert train(algo, Cue, **usual | settings).summary["eval_return"] > 0.95
    assert train(algo, Cue, **usual | settings | {"memory": "none"}).summary["eval_return"] < 0.75


def test_a_plan_does_not_grow_with_the_length_of_a_sequence(train, monkeypatch):
    sizes, lower = [], assembly.lower
    monkeypatch.setattr(assembly, "lower", lambda *a: sizes.append(len(a[0])) or lower(*a))
    largest = []
    for length in 8, 128:
        sizes.clear()
        settings = SMALL | {"horizon": length, "sequence_length": length, "minibatch_size": 512}
        train("ppo", Cue, memory="lstm", steps=1, compile="native", **settings)
        largest.append(sum(sizes))
    assert largest[0] == largest[1] > 0
