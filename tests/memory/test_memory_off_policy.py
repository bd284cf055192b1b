"""DQN, TD3 and SAC learn from replayed sequences, which begin from stored states."""

import numpy as np
import pytest
import torch
from batched_envs import vector
from gymnasium.vector import AutoresetMode
from inline_ray import run_workers_inline
from learners import learner_of, weights_of
from memory_envs import Cue

from fastrl.buffers import PrioritizedReplayBuffer
from fastrl.nets.recall import Recall, Recalled
from fastrl.training.sequence_sampler import SequenceSampler, sequence_priorities

SMALL = {"memory": "gru", "memory_size": 8, "hidden": (8,), "num_envs": 2, "steps": 200}
SMALL |= {"sequence_length": 4, "burn_in": 2, "batch_size": 64, "learning_starts": 100}
SMALL |= {"train_every": 20}
LONG = {"lengths": (5, 9, 14)}


def options_for(algo, **more):
    return {"continuous": algo != "dqn", **more}


@pytest.fixture
def samplers(monkeypatch):
    made, begin = [], SequenceSampler.__init__
    monkeypatch.setattr(SequenceSampler, "__init__", lambda *a: made.append(a[0]) or begin(*a))
    return made


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("dqn", Cue, {"memory": "lstm"}),
        ("dqn", vector(AutoresetMode.SAME_STEP, Cue), {}),
        ("dqn", Cue, {"collect": "async", "env_batch": 1}),
        ("td3", Cue, {"workers": 2}),
        ("sac", Cue, {"compile": "native"}),
    ],
)
def test_stored_states_are_those_that_each_network_reaches(
    train, monkeypatch, samplers, algo, env, settings
):
    run_workers_inline(monkeypatch)
    settings = SMALL | {"lr": 0, "env_option": options_for(algo, **LONG)} | settings
    learner = learner_of(train, algo, env, **settings)
    drawn = samplers[0].buffer.sample_sequences(200, 3)
    whole, state = drawn.mask[:, -1], drawn.extras["state"].astype(np.float32)
    is_first = drawn.extras["is_first"]
    assert (is_first == (drawn.obs["obs"][..., 0] != 0)).all()
    assert not state[is_first].any()
    assert state[whole, 2].any(axis=2).all()

    obs = {"obs": torch.from_numpy(drawn.obs["obs"][whole, :2]).flatten(0, 1)}
    recall = Recall(torch.from_numpy(state[whole, 0]), torch.from_numpy(is_first[whole, :2]))
    learner.policy(obs := Recalled(obs, recall))
    if algo != "dqn":
        learner.critics(learner.critics.inputs(obs), torch.zeros(len(obs["obs"]), 1))
    assert len(recall.reached) == state.shape[2]
    np.testing.assert_allclose(recall.state_after().detach(), state[whole, 2], atol=2e-3)


def test_burn_in_and_padding_are_not_learned_from(train, samplers):
    settings = SMALL | {"batch_size": 400, "env_option": LONG}
    learner = learner_of(train, "dqn", Cue, **settings)
    batch = learner.batch
    begins_episode = batch.obs["obs"].view(-1, 6, 2)[:, 0, 0] != 0
    assert 0 < begins_episode.sum() < len(begins_episode)
    assert not batch.is_real.all()
    expected = batch.is_real & (begins_episode[:, None] | (torch.arange(6) >= 2))
    assert torch.equal(batch.is_learned, expected)

    estimate = torch.randn(len(batch.reward), requires_grad=True)
    learner.td.loss([estimate], torch.zeros_like(estimate)).backward()
    assert torch.equal(estimate.grad != 0, expected.flatten())


def test_the_next_value_of_a_step_is_the_value_of_the_step_after(train):
    learner = learner_of(train, "dqn", Cue, **SMALL, env_option=LONG)
    batch = learner.batch
    now, after = (learner.policy(obs).values.view(-1, 6, 2) for obs in (batch.obs, batch.next_obs))
    goes_on = batch.is_real[:, 1:]
    torch.testing.assert_close(after[:, :-1][goes_on], now[:, 1:][goes_on])


def test_a_priority_is_mostly_the_largest_error_of_those_learned_from():
    errors = np.array([[9.0, 1, 3], [5, 5, 5]])
    is_learned = np.array([[False, True, True], [False] * 3])
    assert sequence_priorities(errors, is_learned) == pytest.approx([0.9 * 3 + 0.1 * 2, 0])


def test_priorities_go_to_the_steps_that_sequences_begin_at(train, samplers, monkeypatch):
    updates, update = [], PrioritizedReplayBuffer.update_priorities
    monkeypatch.setattr(
        PrioritizedReplayBuffer,
        "update_priorities",
        lambda buffer, ids, values: updates.append(ids.copy()) or update(buffer, ids, values),
    )
    settings = SMALL | {"num_envs": 1, "env_option": {"lengths": (9,)}}
    train("dqn", Cue, replay="prioritized", **settings)
    assert {ids.shape for ids in updates} == {(16,)}
    assert set(np.ravel(updates) % 9) == {0, 2, 4, 6, 8}
    assert np.ptp(samplers[0].buffer.sample_sequences(64, 2).weight[:, 0]) > 0


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"dueling": True, "n_step": 3, "env_option": {"rich": True}}),
        ("td3", {"memory": "lstm", "normalize_obs": True, "normalize_reward": True}),
        ("sac", {"value_network": True, "hidden": ()}),
        ("dqn", {"atoms": 11, "noisy": True, "n_step": 2}),
        ("sac", {"quantiles": 5, "n_step": 2}),
    ],
)
def test_the_executor_learns_what_eager_torch_does(train, algo, settings):
    usual = {"env_option": options_for(algo), "optimizer": "sgd", "lr": 0.05, "batch_size": 16}
    settings = SMALL | usual | settings
    runs = (train(algo, Cue, compile=mode, **settings) for mode in ("off", "native"))
    torch.testing.assert_close(*(weights_of(run.policy) for run in runs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"target_every": 20, "replay": "prioritized"}),
        ("dqn", {"target_every": 20, "atoms": 21, "noisy": True, "n_step": 2}),
        ("td3", {"tau": 0.1, "gaussian_noise": 0.5}),
        ("sac", {"tau": 0.1, "temperature": 0.1, "memory": "lstm"}),
    ],
)
def test_memory_solves_what_cannot_be_solved_without(train, algo, settings):
    usual = {"steps": 4000, "memory_size": 16, "hidden": (32,), "lr": 3e-3, "train_every": 4}
    usual |= {"compile": "native", "eval_episodes": 60, "env_option": options_for(algo)}
    usual |= {"learning_starts": 1000, "gamma": 0.8}
    assert train(algo, Cue, **SMALL | usual | settings).summary["eval_return"] > 0.95
