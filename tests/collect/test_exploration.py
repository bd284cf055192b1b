import numpy as np
import pytest
import torch
from learners import Rig, continuous, discrete, random_obs, spec_of, weights_of

from fastrl.collect.exploration import (
    ActContext,
    ExploringActor,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    ParameterNoise,
    PerEpisodeChance,
    RandomActions,
    exploration_strategies,
)
from fastrl.config import DQNConfig

ROWS = 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def context(rows=ROWS, obs=None, env_steps=0):
    return ActContext(np.arange(rows), obs or {}, None, env_steps)


def zeros(rows=ROWS):
    return np.zeros((rows, 1), np.float32)


def test_schedules_depend_only_on_the_step_count():
    config = DQNConfig(steps=20_000, epsilon_start=1, epsilon_end=0.1, epsilon_fraction=0.5)
    assert [config.epsilon_at(at) for at in (0, 5000, 15_000)] == pytest.approx([1, 0.55, 0.1])
    assert [config.beta_at(at) for at in (0, 10_000, 30_000)] == pytest.approx([0.4, 0.7, 1])


def test_random_actions_are_uniform_over_the_legal_ones(rng):
    part = RandomActions(discrete(4, masked=True), lambda _: 0.6, rng)
    obs = {"action_mask": np.tile([True, False, True, True], (ROWS, 1))}
    actions = part(np.zeros((ROWS, 1), np.int64), context(obs=obs))
    assert np.bincount(actions[:, 0]) / ROWS == pytest.approx([0.6, 0, 0.2, 0.2], abs=0.02)


def test_epsilon_differs_by_environment_after_a_random_warm_up(rng):
    settings = {"epsilon_start": 0.5, "epsilon_end": 0.5, "epsilon_spread": 2, "gaussian_noise": 0}
    rig = Rig("td3", spec_of(continuous(1)), num_envs=3, learning_starts=10, **settings)
    parts = exploration_strategies(rig.config, rig.policy, rng)

    def share_of_random_actions(env_steps):
        rows = ActContext(np.tile(np.arange(3), ROWS), {}, None, env_steps)
        action = zeros(3 * ROWS)
        for part in parts:
            action = part(action, rows)
        assert action.dtype == np.float32
        assert (action.min(), action.max()) == pytest.approx((-1, 1), abs=0.01)
        return (action != 0).reshape(ROWS, 3).mean(0)

    assert share_of_random_actions(9).tolist() == [1, 1, 1]
    assert share_of_random_actions(10) == pytest.approx([0.5, 0.25, 0.125], abs=0.02)


def test_gaussian_noise_has_its_deviation_and_stays_in_range(rng):
    assert GaussianNoise(0.1, rng)(zeros(), context()).std() == pytest.approx(0.1, rel=0.05)
    assert np.abs(GaussianNoise(9, rng)(zeros(), context())).max() == 1


def test_ornstein_uhlenbeck_noise_is_correlated_within_an_episode(rng):
    part = OrnsteinUhlenbeckNoise(0.1, 0.2, (ROWS, 1), rng)
    for _ in range(30):
        before = part(zeros(), context())[:, 0]
    part.reset(np.arange(ROWS // 2))
    after = part(zeros(), context())[:, 0]
    restarted, continued = np.split(np.stack([before, after]), 2, axis=1)
    assert before.std() == pytest.approx(0.1 / np.sqrt(1 - 0.8**2), rel=0.05)
    assert np.corrcoef(continued)[0, 1] == pytest.approx(0.8, abs=0.03)
    assert np.corrcoef(restarted)[0, 1] == pytest.approx(0, abs=0.06)


def test_a_part_is_on_or_off_for_a_whole_episode(rng):
    part = PerEpisodeChance(GaussianNoise(0.1, rng), 0.3, ROWS, rng)
    first = part(zeros(), context()) != 0
    assert first.mean() == pytest.approx(0.3, abs=0.03)
    part.reset(np.arange(100))
    changed = (part(zeros(), context()) != 0) != first
    assert changed[:100].any()
    assert not changed[100:].any()


@pytest.mark.parametrize(("algo", "actions"), [("ddpg", continuous(2)), ("dqn", discrete(5))])
def test_parameter_noise_adapts_to_its_distance_and_leaves_the_policy_alone(rng, algo, actions):
    policy = Rig(algo, spec_of(actions)).policy
    before = weights_of(policy)
    obs = random_obs(policy.spec, rng, 200)
    action = policy.step(obs, None)[0]
    part = ParameterNoise(policy, 0.3, 1, rng)
    for _ in range(4000):
        moved = part(action, context(200, obs))
    distance = (
        (moved != action).mean() if algo == "dqn" else np.sqrt(np.square(moved - action).mean())
    )
    assert distance == pytest.approx(0.3, abs=0.1)
    assert torch.equal(weights_of(policy), before)
    part.reset(np.array([0]))
    assert not np.array_equal(part(action, context(200, obs)), moved)


@pytest.mark.parametrize(
    ("algo", "actions", "settings"),
    [
        ("dqn", discrete(5, masked=True), {"epsilon_start": 0.3}),
        ("td3", continuous(2), {"ou_noise": 0.2}),
        ("sac", continuous(2), {}),
    ],
)
def test_the_warm_up_skips_the_network_and_changes_no_action(algo, actions, settings):
    rig = Rig(algo, spec_of(actions), random_steps=5, **settings)

    def play(*, may_skip):
        rng, steps, passes = np.random.default_rng(0), [], []
        actor = ExploringActor(rig.policy, rng, rig.config, lambda: len(steps))
        forward = actor.forward
        actor.forward = lambda *given: passes.append(len(steps)) or forward(*given)
        actor._needs_policy_from *= may_skip
        for _ in range(8):
            steps.append(actor.act(np.arange(1), random_obs(rig.spec, rng, 1))[0])
        return np.array(steps), passes

    (skipping, passes), (plain, all_passes) = play(may_skip=True), play(may_skip=False)
    assert (passes, all_passes) == ([5, 6, 7], list(range(8)))
    np.testing.assert_array_equal(skipping, plain, strict=True)
