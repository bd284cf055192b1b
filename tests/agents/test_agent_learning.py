"""Probe games, in which the values and the best moves are known."""

import numpy as np
import pytest
import torch
from learners import learner_of
from numpy.testing import assert_allclose
from probe_games import Neighbours, Nim, Recall, Roles, Secret
from stored_runs import rows_of

import fastrl

PPO = {"compile": "auto", "hidden": (16,), "horizon": 16, "epochs": 4, "lr": 0.01}
PPO |= {"lr_schedule": "linear", "steps": 4000}


@pytest.mark.parametrize(
    ("game", "key"), [(Neighbours, "global_state.obs"), (Secret, "global_state")]
)
@pytest.mark.parametrize("is_central", [True, False])
def test_only_a_central_critic_knows_what_an_agent_does_not_see(train, game, key, is_central):
    learner = learner_of(train, "ppo", game, central_critic=is_central, **PPO)
    assert list(learner.policy.spec.fields) == ["obs"]
    assert list(learner.network.critic.inputs.spec.fields) == ["obs", key][: 1 + is_central]
    samples = learner.rollout.samples
    assert samples.target.std() > 0.4
    expected = samples.target if is_central else torch.full_like(samples.target, 0.5)
    assert_allclose(samples.value, expected, atol=0.1)


@pytest.mark.parametrize("has_index", [True, False])
def test_agents_that_see_the_same_need_the_index_to_act_apart(train, has_index):
    run = train("ppo", Roles, agent_index=has_index, **PPO)
    assert run.summary["eval_return"] == (1 if has_index else 0.5)
    if has_index:
        obs = {"obs": np.zeros((2, 2)), "agent_index": [0, 1]}
        assert fastrl.load_policy(run).act(obs).tolist() == [0, 1]


def test_memory_lasts_over_the_other_agents_turns(train):
    settings = PPO | {"memory": "gru", "memory_size": 16, "steps": 20_000, "eval_episodes": 50}
    assert train("ppo", Recall, **settings).summary["eval_return"] == 1


def test_dqn_finds_the_values_of_nim_where_a_loss_comes_on_the_opponents_move(train):
    settings = {"compile": "auto", "hidden": (32,), "steps": 12_000, "num_envs": 8, "gamma": 0.5}
    settings |= {"lr": 0.005, "lr_schedule": "linear", "target_every": 50, "batch_size": 64}
    settings |= {"epsilon_start": 1, "epsilon_end": 0, "epsilon_fraction": 0.5, "opponents": 0}
    run = train("dqn", Nim, buffer_size=2000, learning_starts=100, train_every=2, **settings)
    assert run.config.self_play == "on"
    stones = torch.tensor([1, 2, 3, 4, 5, 6, 7])
    values = run.policy({"stones": stones, "action_mask": torch.arange(1, 4) <= stones[:, None]})
    best = values.of(values.best()).detach()
    assert_allclose(best, [1, 1, 1, -1, 0.5, 0.5, 0.5], atol=0.15)


def test_ppo_plays_nim_perfectly_and_reports_its_games(train):
    run = train("ppo", Nim, **PPO | {"steps": 20_000, "eval_episodes": 100, "eval_every": 10_000})
    stones = np.array([1, 2, 3, 5, 6, 7])
    moves = run.policy.act({"stones": stones}, mask=np.arange(1, 4) <= stones[:, None])
    assert (moves + 1).tolist() == (stones % 4).tolist()

    match = fastrl.evaluate(run, env=Nim)
    assert (match.wins + match.losses, match.draws) == (100, 0)
    assert match.wins == match.returns.count(1) == round(100 * run.summary["eval_win_rate"]) > 70
    assert match.mean_return == run.summary["eval_return"]
    # Perfect players each win the games that they begin from a won position.
    assert 35 < fastrl.evaluate(run, env=Nim, against=run).wins < 65
    row = rows_of(run)[-1]
    assert float(row["eval/snapshots_win_rate"]) + float(row["eval/snapshots_loss_rate"]) == 1
    assert "episode/return" not in row
