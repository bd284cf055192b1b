import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from replay_model import assert_frequencies, count_up

from fastrl.buffers import PrioritizedReplayBuffer


def buffer_of(priorities, capacity=None, alpha=1, eps=0):
    buffer = PrioritizedReplayBuffer(capacity or len(priorities), alpha=alpha, eps=eps, seed=0)
    count_up(buffer, len(priorities)).update_priorities(np.arange(len(priorities)), priorities)
    return buffer


def counts(buffer, total):
    """With as many strata as units of priority, each id is drawn once per unit."""
    return np.bincount(buffer.sample(total).id).tolist()


def test_a_priority_of_zero_is_never_drawn():
    batch = buffer_of([0, 2, 3, 0]).sample(5, beta=1)
    assert_array_equal(batch.id, [1, 1, 2, 2, 2])
    assert_allclose(batch.weight, [1, 1, 2 / 3, 2 / 3, 2 / 3])
    with pytest.raises(ValueError, match="every priority is zero"):
        buffer_of([0, 0]).sample(1)


def test_unfilled_rows_are_never_drawn():
    assert counts(buffer_of([1, 2, 3], capacity=1000), 6) == [1, 2, 3]


@pytest.mark.parametrize("batch_size", [1, 7, 256])
def test_draws_follow_priority_plus_eps_to_the_alpha(batch_size):
    priorities = np.random.default_rng(0).exponential(size=300) * (np.arange(300) % 4)
    batch = buffer_of(priorities, alpha=0.6, eps=0.1).sample(
        batch_size, batches=99_999 // batch_size
    )
    assert_frequencies(batch.id, (priorities + 0.1) ** 0.6)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e-3, 1, 1e8, 1e30])
@pytest.mark.parametrize(("alpha", "beta"), [(0, 1), (1, 0), (0.6, 0.4), (0.99, 1), (1.2, 0.9)])
def test_weights_match_the_formula(alpha, beta, scale):
    priorities = np.geomspace(1, 20, 101) * scale
    batch = buffer_of(priorities, alpha=alpha).sample(999, beta=beta)
    weights = (priorities**alpha)[batch.id] ** -beta
    assert_allclose(batch.weight, weights / weights.max(), rtol=5e-6)
    assert batch.weight.max() == 1


def test_weights_are_flat_and_divided_by_the_largest_of_their_own_batch():
    batch = buffer_of([1, 2, 4, 8]).sample(2, beta=1, batches=50)
    assert batch.weight.shape == batch.reward.shape == (50, 2)
    weights = dict(zip(map(tuple, batch.id.tolist()), batch.weight.tolist(), strict=True))
    assert (weights[2, 3], weights[0, 3]) == ([1, 0.5], [1, 0.125])


def test_new_rows_get_the_largest_priority_seen_which_starts_at_one():
    buffer = count_up(buffer_of([0.5], capacity=9), 1, start=1)
    assert counts(buffer, 3) == [1, 2]
    buffer.update_priorities([0], [5])
    buffer.update_priorities([0], [2])
    assert counts(count_up(buffer, 1, start=2), 8) == [2, 1, 5]


def test_the_last_duplicate_wins():
    buffer = buffer_of([1, 1, 1, 1])
    buffer.update_priorities([2, 2], [5, 3])
    assert counts(buffer, 6) == [1, 1, 3, 1]


def test_a_late_priority_does_not_land_on_a_newer_transition():
    buffer = count_up(buffer_of([1, 4]), 1, start=2)
    buffer.update_priorities([0, 1], [0.01, 2])
    assert counts(buffer, 6) == [0, 2, 4]


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        *(([0, 1], [5, bad], r"priorities\[1\] is") for bad in (np.nan, np.inf, -1, 1e39)),
        ([0, 4], [5, 5], r"ids\[1\] is 4; expected .* 0 to 3"),
        ([0, -1], [5, 5], r"ids\[1\] is -1"),
        ([0, 1], [5], r"priorities has shape \(1,\); expected \(2,\)"),
        ([0, 1], [[5, 5], [5, 5]], r"priorities has shape \(2, 2\)"),
        ([0.0, 1.0], [5, 5], "ids has dtype float64"),
        ([0, 1], ["5", "5"], "priorities has dtype"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(ids, priorities, message):
    buffer = buffer_of([1, 2, 3, 4], capacity=5)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.update_priorities(ids, priorities)
    assert counts(count_up(buffer, 1, start=4), 14) == [1, 2, 3, 4, 4]


def test_a_priority_that_overflows_at_this_alpha_is_refused():
    with pytest.raises(ValueError, match="overflows at alpha=2"):
        buffer_of([1e30], alpha=2)


def test_an_incomplete_window_cannot_be_given_a_priority():
    buffer = count_up(PrioritizedReplayBuffer(8, n_step=2), 2)
    with pytest.raises(ValueError, match="window is not complete"):
        buffer.update_priorities([1], [1])


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1), (4,), (4, 1)])
def test_the_priorities_of_several_batches_may_be_flat_or_columns(shape):
    buffer = buffer_of([1, 1, 1, 1])
    buffer.update_priorities([[0, 1], [2, 3]], np.reshape([4, 3, 2, 1], shape))
    assert counts(buffer, 10) == [4, 3, 2, 1]
