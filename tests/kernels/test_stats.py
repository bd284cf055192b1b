"""The guards, running moments and episode tracker that run on every environment step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastrl._core import EpisodeTracker, first_non_finite, first_out_of_range, update_moments


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_first_non_finite_is_found_at_any_position(dtype, bad):
    values = np.full((5, 7), np.finfo(dtype).max, dtype)
    assert first_non_finite(values) == -1
    for index in reversed(range(values.size)):
        values.flat[index] = bad
        assert first_non_finite(values) == index


def test_integers_with_the_bits_of_a_nan_are_finite():
    assert first_non_finite(np.full(3, -1, np.int32)) == -1


def test_each_column_has_its_own_range(numeric_dtype):
    values = np.array([[0, 1], [1, 1], [1, 0]], numeric_dtype)
    assert first_out_of_range(values, np.zeros(2), np.ones(2)) == -1
    assert first_out_of_range(values, np.array([0.0, 1]), np.ones(2)) == 5
    assert first_out_of_range(values, np.zeros(2), np.array([0.0, 1])) == 2


def test_nan_is_outside_even_an_infinite_range():
    low, high = np.array([-np.inf]), np.array([np.inf])
    assert first_out_of_range(np.array([np.inf, np.nan]), low, high) == 1


def test_unsigned_values_do_not_wrap():
    assert first_out_of_range(np.array([2**64 - 1], np.uint64), -np.ones(1), np.ones(1)) == 0


def test_every_float16_is_read_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    exact = halves.astype(np.float64)
    assert first_out_of_range(halves[None], exact, exact) == -1


@pytest.mark.usefixtures("each_variant")
def test_moments_of_batches_are_those_of_their_valid_rows(numeric_dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-3, 100, (200, 3, 3)).clip(0).astype(numeric_dtype)
    valid = rng.random(200) < 0.7
    moments = np.zeros((3, 9))
    for rows in np.split(np.arange(200), [0, 1, 9, 40]):
        update_moments(moments, values[rows], valid[rows])
    kept = values[valid].reshape(-1, 9).astype(np.float64)
    assert_allclose(moments, [[len(kept)] * 9, kept.mean(0), kept.var(0)], rtol=1e-12)


def test_variance_survives_a_large_mean():
    moments = np.array([[0.0], [0], [1]])
    update_moments(moments, 1e9 + np.array([1.0, 3]))
    update_moments(moments, 1e9 + np.array([5.0, 7]))
    assert_array_equal(moments[:, 0], [4, 1e9 + 4, 5])


def test_masked_rows_leave_moments_alone():
    moments = np.array([[0.0], [0], [1]])
    update_moments(moments, np.array([np.nan]), np.array([False]))
    assert_array_equal(moments[:, 0], [0, 0, 1])
    update_moments(moments, np.array([np.nan, 2]), np.array([False, True]))
    assert_array_equal(moments[:, 0], [1, 2, 0])


def record(tracker, reward, terminated, truncated, score=None, game_over=None):
    """Gives (valid, valid rows, episodes finished, reward afterwards), as plain Python."""
    reward = np.float32(reward)
    extra = () if score is None else (np.float32(score), np.bool_(game_over))
    valid, *counts = tracker.record(reward, np.bool_(terminated), np.bool_(truncated), *extra)
    assert valid.dtype == bool
    return valid.tolist(), *counts, reward.tolist()


def test_reset_rows_count_for_nothing():
    tracker = EpisodeTracker(2)
    assert record(tracker, [1, 10], [0, 1], [0, 0]) == ([True, True], 2, 1, [1, 10])
    assert record(tracker, [1, np.nan], [0, 0], [1, 0]) == ([True, False], 1, 1, [1, 0])
    assert record(tracker, [5, 20], [0, 1], [0, 1]) == ([False, True], 1, 1, [0, 20])
    assert tracker.pop_finished() == [(1, 10, 1), (0, 2, 2), (1, 20, 1)]
    assert tracker.pop_finished() == []


@pytest.mark.parametrize(("truncated", "game_over"), [(0, 1), (1, 0)])
def test_a_game_spans_its_lives(truncated, game_over):
    tracker = EpisodeTracker(1)
    assert record(tracker, [1], [1], [0], [30], [0]) == ([True], 1, 0, [1])
    assert record(tracker, [1], [0], [0], [99], [0]) == ([False], 0, 0, [0])
    assert record(tracker, [1], [game_over], [truncated], [40], [game_over])[2] == 1
    assert tracker.pop_finished() == [(0, 70, 2)]


def test_restart_forgets_open_episodes_and_pending_resets():
    tracker = EpisodeTracker(2)
    record(tracker, [1, 2], [1, 0], [0, 0])
    tracker.restart()
    record(tracker, [3, 4], [1, 1], [0, 0])
    assert tracker.pop_finished() == [(0, 1, 1), (0, 3, 1), (1, 4, 1)]


ONES, FLAGS = np.ones(2), np.zeros(2, bool)
READ_ONLY = np.frombuffer(bytes(8), np.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (first_non_finite, [[1.0]], "values has type list; expected a NumPy array"),
        (first_non_finite, [np.array([None])], "values has dtype object"),
        (first_non_finite, [ONES.astype(ONES.dtype.newbyteorder())], "values has dtype .f8"),
        (first_non_finite, [np.ones(4)[::2]], "values is not C-contiguous"),
        (first_out_of_range, [np.array(1), ONES, ONES], "expected a batch axis"),
        (first_out_of_range, [np.ones((1, 3)), ONES, ONES], r"low has shape \[2\]; expected 3"),
        (first_out_of_range, [ONES[None], ONES, FLAGS], "high has dtype bool; expected float64"),
        (update_moments, [np.zeros((3, 2)), ONES], r"moments .* expected \[3, 1\]"),
        (update_moments, [np.zeros((3, 1)), ONES, FLAGS[:1]], r"valid has shape \[1\]"),
        (EpisodeTracker, [0], "num_envs is 0"),
        (EpisodeTracker(2).record, [ONES, FLAGS, FLAGS], "reward has dtype float64"),
        (EpisodeTracker(2).record, [READ_ONLY, FLAGS, FLAGS], "reward is read-only"),
        (EpisodeTracker(3).record, [np.ones(3, "f"), FLAGS, FLAGS], "terminated has shape"),
    ],
)
def test_bad_argument_is_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
