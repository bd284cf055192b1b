"""Noisy layers, and PQN with its epsilon-greedy policy."""

import numpy as np
import pytest
import torch
from learners import IMAGE, Rig, discrete, learn_from, learner_of, set_layer, spec_of, vector
from probe_envs import Match
from stored_runs import rows_of
from torch.testing import assert_close

import fastrl
from fastrl.nets.noisy import Dense, make_noisy, perturbed


@pytest.mark.parametrize("draws", [1, 4])
def test_a_noisy_layer_is_a_plain_one_with_factorised_noise_on_its_weights(draws):
    torch.manual_seed(0)
    first, layer = Dense(1, 2), Dense(3, 2)
    assert make_noisy([first, layer]) == 8
    torch.nn.init.normal_(layer.noise.weight_std)
    features, normal = torch.randn(4, 3), torch.randn(draws, 8)
    with perturbed(normal):
        found = layer(features)
    for row, draw in enumerate(normal.expand(4, 8)):
        of_inputs, of_outputs = (draw.sign() * draw.abs().sqrt())[3:].split([3, 2])
        weight = layer.weight + layer.noise.weight_std * of_outputs.outer(of_inputs)
        bias = layer.bias + layer.noise.bias_std * of_outputs
        assert_close(found[row], weight @ features[row] + bias)
    assert_close(layer(features), features @ layer.weight.T + layer.bias)


def test_noise_explores_among_the_legal_actions_and_evaluation_has_none():
    policy = Rig("dqn", spec_of(discrete(3, masked=True)), noisy=True).policy
    obs, mask = np.ones((200, 3)), np.tile([True, False, True], (200, 1))
    drawn = policy.act(obs, mask=mask, deterministic=False, rng=np.random.default_rng(0))
    assert set(drawn) == {0, 2}
    assert len(set(policy.act(obs, mask=mask))) == 1


def test_every_dense_layer_learns_its_noise_but_the_users_stay_as_they_are():
    def noisy_layers(spec, **more):
        rig = Rig("dqn", spec, noisy=True, batch_size=4, dueling=True, **more)
        stds = [each for name, each in rig.policy.named_parameters() if "weight_std" in name]
        rig.update()
        assert all(each.std() > 0 for each in stds)
        return len(stds)

    assert noisy_layers(spec_of(discrete(2), IMAGE)) == 5
    assert noisy_layers(spec_of(discrete(2)), encoder=torch.nn.Linear(3, 3)) == 4


def test_noisy_layers_alone_find_the_best_action(train):
    settings = {"steps": 600, "learning_starts": 8, "random_steps": 0, "lr": 0.01, "hidden": (16,)}
    run = train("dqn", Match, noisy=True, eval_episodes=20, **settings)
    assert run.summary["eval_return"] == 1
    assert "train/epsilon" not in rows_of(run)[-1]


def test_epsilon_greedy_chances():
    spec = spec_of(discrete(3, masked=True))
    policy = Rig("pqn", spec, hidden=(), epsilon_start=0.4).policy
    set_layer(policy.head.output, 0, [1, 9, 2])
    obs = {"obs": np.zeros((4, 3), np.float32), "action_mask": np.tile([True, False, True], (4, 1))}
    action, log_prob = policy.step(obs, np.float32([[0], [0.19], [0.21], [0.999]]))
    assert action.ravel().tolist() == [0, 0, 2, 2]
    assert np.exp(log_prob) == pytest.approx([0.2, 0.2, 0.8, 0.8])
    assert policy.step(obs, None)[0].ravel().tolist() == [2] * 4


def test_q_lambda_targets_bootstrap_from_the_best_legal_action():
    """Q is 1 or 5 times the observation. Step 1 meets a time limit, and step 2 is its reset."""
    more = {"num_envs": 1, "horizon": 5, "gamma": 0.5, "q_lambda": 0.25, "lr": 0, "epochs": 1}
    rig = Rig("pqn", spec_of(discrete(2, masked=True), vector(1)), hidden=(), **more)
    set_layer(rig.policy.head.output, [[1], [5]], 0)

    def seen(value, second_is_legal=True):
        return {"obs": np.float32([[value]]), "action_mask": np.array([[True, second_is_legal]])}

    for time, obs in enumerate([seen(1), seen(2, False), seen(4), seen(1), seen(2)]):
        flags = {"terminated": [time == 4], "truncated": [time == 1], "valid": [time != 2]}
        rig.data.add(obs=obs, action=[[0]], log_prob=[0], reward=[1], **flags)
    learn_from(rig.data, rig.learner, seen(9), 0)
    targets = np.array([1 + 0.5 * (0.75 * 2 + 0.25 * 11), 11, 1 + 0.5 * (0.75 * 10 + 0.25), 1])
    assert rig.learner.rollout.samples.target[[0, 1, 3, 4]].tolist() == targets.tolist()
    loss = np.square(targets - [1, 2, 1, 2]).mean() / 2
    assert rig.learner.pop_metrics()["critic_loss"] == pytest.approx(loss)


def test_epsilon_falls_from_rollout_to_rollout_and_starts_anew_with_taken_weights(train):
    settings = {"num_envs": 2, "horizon": 4, "steps": 32, "log_every": 8, "hidden": (4,)}
    settings |= {"epsilon_fraction": 0.5, "epsilon_end": 0.0, "env_workers": 0}
    run = train("pqn", "CartPole-v1", **settings)
    assert [float(row["train/epsilon"]) for row in rows_of(run)][:3] == [0.5, 0, 0]
    assert fastrl.load_policy(run.path).head.epsilon == 0
    again = learner_of(train, "pqn", "CartPole-v1", init_from=run, **settings | {"steps": 1})
    assert np.exp(again.rollout.source["log_prob"]) == pytest.approx(0.5)


def test_only_pqns_cnn_has_layer_norms():
    def norms(algo):
        policy = Rig(algo, spec_of(discrete(2), IMAGE), hidden=(), norm="layer").policy
        return [len(x.weight) for x in policy.modules() if isinstance(x, torch.nn.LayerNorm)]

    assert (norms("pqn"), norms("dqn")) == ([32, 64, 64, 512], [])
