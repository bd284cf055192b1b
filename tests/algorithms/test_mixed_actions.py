"""Dict and Tuple actions: learning them, their masks, and their way out to act, Minari and ONNX."""

import gymnasium
import numpy as np
import pytest
import torch
from batched_envs import vector
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stored_runs import StopAt, assert_same_learner
from torch import distributions

import fastrl
from fastrl import UsageError
from fastrl.nets.distributions import Categorical, Gaussian, Mixed


class Trade(gymnasium.Env):
    """One step, which pays for the amount, side and flags that go with a bit."""

    def __init__(self, form="flat"):
        self.form = form
        self.observation_space = spaces.Box(0, 1, (1,))
        order = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict(amount=spaces.Box(10, 50, (1,)), order=order)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.banned = self.np_random.integers(2), self.np_random.integers(3)
        sides, flags = np.arange(3) != self.banned, np.ones(4, bool)
        nested = {"amount": None, "order": (sides, flags)}
        mask = nested if self.form == "nested" else np.concatenate([sides, flags])
        return np.float32([self.bit]), {"action_mask": mask}

    def step(self, action):
        assert self.action_space.contains(action), action
        (side, flags), amount = action["order"], action["amount"].item()
        assert side + 1 != self.banned
        reward = (
            side * (2 * self.bit - 1)
            + (flags == [self.bit, 1]).sum()
            - abs(amount - 20 - 20 * self.bit) / 10
        )
        return np.float32([0]), float(reward), True, False, {}


def assert_right(policy):
    action = policy.act([[0], [1], [1]], mask=[[1] * 7, [1] * 7, [1, 1, 0, 1, 1, 1, 1]])
    side, flags = action["order"]
    assert (side.tolist(), flags.tolist()) == ([-1, 1, 0], [[0, 1], [1, 1], [1, 1]])
    np.testing.assert_allclose(action["amount"][:, 0], [20, 40, 40], atol=4)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", Trade, {"lr": 0.003, "env_option": {"form": "nested"}}),
        ("ppo", vector(AutoresetMode.SAME_STEP, Trade), {"lr": 0.003, "minibatch_size": 64}),
        ("a2c", Trade, {"lr": 0.003}),
        ("vpg", Trade, {"lr": 0.02, "horizon": 16}),
        ("trpo", Trade, {"horizon": 64, "max_kl": 0.05}),
        ("reps", Trade, {"horizon": 128, "lr": 0.01}),
    ],
)
def test_each_on_policy_learner_finds_the_best(train, algo, env, settings, caplog):
    run = train(
        algo, env, steps=8000, compile="auto", hidden=[16], lr_schedule="linear", **settings
    )
    assert_right(run.policy)
    assert "eagerly" not in caplog.text


def test_the_distribution_is_the_product_of_torchs():
    logits, mean, log_std = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(0))

    def both(scale):
        theirs = (
            distributions.Categorical(logits=logits * scale),
            distributions.Normal(mean * scale, log_std.exp()),
        )
        return Mixed(Categorical(logits * scale, [2]), Gaussian(mean * scale, log_std)), *theirs

    (ours, choice, normal), (old, *old_parts) = both(1), both(2)
    action, log_prob = ours.sample(torch.full((5, 3), 0.5))
    expected = choice.log_prob(action[:, 0]) + normal.log_prob(action[:, 1:]).sum(1)
    torch.testing.assert_close([log_prob, ours.log_prob(action)], [expected] * 2)
    torch.testing.assert_close(ours.entropy(), choice.entropy() + normal.entropy().sum(1))
    kls = list(map(distributions.kl_divergence, old_parts, (choice, normal)))
    torch.testing.assert_close(ours.kl_from(old.statistics()), kls[0] + kls[1].sum(1))


def test_they_go_through_act_minari_cloning_and_onnx(train, tmp_path):
    import minari
    import onnxruntime

    run = train("ppo", Trade, steps=8000, compile="auto", hidden=[16], lr=0.003)
    policy, space = fastrl.load_policy(run), Trade().action_space
    obs, info = Trade("nested").reset(seed=0)
    drawn = [policy.act(obs, mask=info["action_mask"], deterministic=False) for _ in range(20)]
    assert all(map(space.contains, drawn))

    recorded = fastrl.record_dataset(run, tmp_path / "d", env=Trade, episodes=200, sample=True)
    stored = minari.MinariDataset(tmp_path / "d/data")
    assert stored.action_space["amount"] == space["amount"]
    assert stored[0].actions["order"][0].tolist() == recorded.action[:1, 0].tolist()
    np.testing.assert_allclose(fastrl.load_dataset(tmp_path / "d").action, recorded.action, 1e-6)
    for loss in "log_prob", "squared":
        settings = {
            "dataset": tmp_path / "d",
            "loss": loss,
            "steps": 300,
            "lr": 0.01,
            "hidden": [16],
        }
        assert_right(train("bc", Trade, compile="auto", **settings).policy)

    fastrl.export(run, tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    assert [each.name for each in session.get_outputs()] == [
        "action.amount",
        "action.order.0",
        "action.order.1",
    ]
    amount, side, flags = session.run(
        None, {"obs": np.float32([[1]]), "action_mask": np.ones((1, 7), bool)}
    )
    assert space.contains({"amount": amount[0], "order": (side[0], flags[0])})
    assert (side.tolist(), flags.tolist()) == ([1], [[1, 1]])


def test_such_a_run_resumes_exactly_in_workers_and_shows_callbacks_its_actions(train):
    class Check(fastrl.Callback):
        def on_transitions(self, run, batch):
            self.shapes = batch.action["amount"].shape, batch.action["order"][1].shape

    settings = {"steps": 120, "log_every": 20, "num_envs": 2}
    whole = train("a2c", Trade, callbacks=[check := Check()], **settings)
    cut = train("a2c", Trade, callbacks=[StopAt(60)], **settings)
    assert_same_learner(whole, fastrl.resume(cut, env=Trade, env_workers=1))
    assert check.shapes == ((2, 1), (2, 2))


def test_off_policy_learners_take_parts_of_one_kind_only(train):
    class Arms(Trade):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Tuple([spaces.Box(0, 1, (2, 2)), spaces.Box(-5, -4, ())])

        def step(self, action):
            assert self.action_space.contains((action[0], np.asarray(action[1])))
            return np.float32([0]), 0.0, True, False, {}

    assert train("sac", Arms, steps=20, learning_starts=10, hidden=[4]).gradient_steps
    with pytest.raises(UsageError, match=r"does not fit the mixed actions .* these do: ppo, a2c"):
        train("sac", Trade)
