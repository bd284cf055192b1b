import numpy as np
import pytest
from numpy.testing import assert_array_equal
from replay_model import assert_frequencies, by_id, step

from fastrl.buffers import HindsightReplayBuffer


def sparse(achieved, desired):
    return -(achieved != desired).astype(np.float32)


def make(capacity=20, **options):
    defaults = {"reward_fn": sparse, "relabel_probability": 1, "gamma": 0.5, "seed": 0}
    return HindsightReplayBuffer(capacity, **defaults | options)


def play(buffer, path, goal=99, end="truncated"):
    """An episode that passes through the goals of `path`."""
    observations = [{"achieved_goal": reached, "desired_goal": goal} for reached in path]
    for t in range(len(path) - 1):
        flags = {end: t == len(path) - 2} if end else {}
        buffer.add(**step(*observations[t : t + 2], -float(path[t + 1] != goal), **flags))
    return buffer


def goals_of(batch, id_):
    return batch.obs["desired_goal"][batch.id == id_]


def in_order(buffer, name):
    return [transition[name] for _, transition in sorted(by_id(buffer).items())]


@pytest.mark.parametrize(
    ("strategy", "of_second_episode", "of_first"),
    [("future", [12, 13, 14], [3, 4]), ("episode", [11, 12, 13, 14], [3, 4]), ("final", [14], [4])],
)
def test_goals_stay_in_their_episode_when_the_ring_wraps(strategy, of_second_episode, of_first):
    batch = play(play(make(6, strategy=strategy), range(5)), range(10, 15)).sample(20_000)
    for id_, goals in ((5, of_second_episode), (2, of_first)):
        assert set(goals_of(batch, id_)) == set(goals)
        if len(goals) > 1:
            assert_frequencies(goals_of(batch, id_), np.isin(np.arange(15), goals))
    assert_array_equal(batch.obs["desired_goal"], batch.next_obs["desired_goal"])


def test_the_last_state_reached_is_a_goal():
    buffer = play(make(strategy="final"), [0, 1, 2, 3])
    assert [obs["desired_goal"] for obs in in_order(buffer, "obs")] == [3, 3, 3]
    assert in_order(buffer, "reward") == [-1, -1, 0]


def test_an_open_episode_offers_the_goals_reached_so_far():
    assert set(goals_of(play(make(), [0, 1, 2], end=None).sample(100), 0)) == {1, 2}


def test_every_reward_of_a_window_is_recomputed():
    buffer = play(make(strategy="final", n_step=3), [0, 7, 2, 3, 7])
    assert in_order(buffer, "reward") == [-0.75, -1.5, -1, 0]
    assert in_order(buffer, "discount") == [0.125, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("probability", [0, 0.3])
def test_only_a_share_is_relabelled_and_the_rest_is_as_recorded(probability):
    batch = play(make(relabel_probability=probability), [0, 1]).sample(100, batches=100)
    relabelled = batch.obs["desired_goal"] == 1
    assert relabelled.mean() == pytest.approx(probability, abs=0.02)
    assert_array_equal(batch.reward, np.where(relabelled, 0, -1))


def test_without_terminated_fn_terminations_stay_where_they_were():
    buffer = play(make(strategy="final"), [0, 2, 1, 2], end="terminated")
    assert in_order(buffer, "discount") == [0.5, 0.5, 0]


def test_reaching_the_new_goal_ends_the_window():
    def dense(achieved, desired):
        return 1 + np.abs(achieved - desired)

    buffer = make(strategy="final", n_step=2, reward_fn=dense, terminated_fn=np.equal)
    play(buffer, [0, 7, 2, 3, 7])
    assert in_order(buffer, "reward") == [1, 8.5, 5.5, 1]
    assert in_order(buffer, "discount") == [0, 0.25, 0, 0]


@pytest.mark.parametrize(("pursued", "discount"), [(2, 0.5), (99, 0)], ids=["success", "failure"])
def test_only_a_termination_by_success_goes_with_the_old_goal(pursued, discount):
    buffer = make(strategy="episode", terminated_fn=np.equal)
    batch = play(buffer, [0, 1, 2], goal=pursued, end="terminated").sample(100)
    assert set(batch.discount[(batch.id == 1) & (batch.obs["desired_goal"] == 1)]) == {discount}


def play_with_history(buffer):
    reached = np.array([[0, 0], [0, 0], [1, -1], [2, -2]], np.float32)
    obs = [{"at": reached[t : t + 2], "to": np.full((2, 2), 9, np.float32)} for t in range(3)]
    buffer.add(**step(obs[0], obs[1]))
    buffer.add(**step(obs[1], obs[2], truncated=True))
    return buffer


HISTORY = {
    "reward_fn": lambda achieved, desired: -np.abs(achieved - desired).sum(-1),
    "strategy": "final",
    "achieved_key": "at",
    "desired_key": "to",
}


def test_with_history_the_newest_goal_counts_and_fills_the_stack():
    buffer = play_with_history(make(frame_stack=2, **HISTORY))
    batch = buffer.sample(8, batches=2)
    assert buffer.sample(8, batches=2, out=batch) is batch
    assert (batch.obs["to"] == [2, -2]).all()
    assert (batch.next_obs["to"] == [2, -2]).all()
    assert_array_equal(batch.reward, np.where(batch.id == 0, -2, 0))


def test_an_undeclared_history_is_refused():
    with pytest.raises(ValueError, match=r"reward_fn returned shape \(4, 2\).*frame_stack"):
        play_with_history(make(**HISTORY)).sample(4)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (0, "obs is an array; expected a dict"),
        ({"achieved_goal": 0}, r"obs has \['achieved_goal'\]; expected"),
        ({"achieved_goal": 0, "desired_goal": 0.0}, "expected the same"),
        ({"achieved_goal": [0], "desired_goal": [0, 0]}, "expected the same"),
    ],
)
def test_observations_without_matching_goals_are_refused(obs, message):
    with pytest.raises(ValueError, match=message):
        make().add(**step(obs, obs))


@pytest.mark.parametrize(
    "option",
    [
        {"strategy": "random"},
        {"relabel_probability": 4},
        {"reward_fn": None},
        {"terminated_fn": True},
        {"achieved_key": "desired_goal"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        make(**option)


def test_a_fresh_env_after_loading_starts_a_new_episode(tmp_path):
    play(make(strategy="final"), [0, 1, 2], end=None).save(tmp_path / "buffer")
    with pytest.raises(TypeError, match="reward_fn is None"):
        HindsightReplayBuffer.load(tmp_path / "buffer")
    buffer = play(HindsightReplayBuffer.load(tmp_path / "buffer", reward_fn=sparse), range(10, 16))
    assert [obs["desired_goal"] for obs in in_order(buffer, "obs")] == [2] * 2 + [15] * 5
    assert in_order(buffer, "discount") == [0.5] * 7


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1e300])
def test_a_reward_that_is_not_finite_in_float32_is_refused(reward):
    buffer = play(make(reward_fn=lambda achieved, _: np.full(len(achieved), reward)), range(4))
    with pytest.raises(ValueError, match=r"reward_fn returned .* finite"):
        buffer.sample(4)


@pytest.mark.parametrize(("saved", "other"), [(np.equal, None), (None, np.equal)])
def test_a_file_remembers_whether_there_was_a_terminated_fn(tmp_path, saved, other):
    buffer, path = play(make(terminated_fn=saved), range(4)), tmp_path / "buffer"
    buffer.save(path)
    with pytest.raises(ValueError, match=f"saved {'with' if saved else 'without'} a terminated_fn"):
        HindsightReplayBuffer.load(path, reward_fn=sparse, terminated_fn=other)
    loaded = HindsightReplayBuffer.load(path, reward_fn=sparse, terminated_fn=saved)
    assert_array_equal(loaded.sample(32).discount, buffer.sample(32).discount)
