import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from replay_model import assert_frequencies

from fastrl.buffers import SumTree


def tree_of(values):
    tree = SumTree(len(values))
    tree.update(np.arange(len(values)), values)
    return tree


def test_a_huge_value_leaves_no_trace():
    tree = tree_of([1, 1])
    for huge in (1e8, 1e30):
        tree.update([0], [huge])
        tree.update([0], [1])
        assert tree.total == 2


def test_millions_of_updates_give_the_sums_of_a_fresh_tree():
    """Sums depend on the leaves alone, so no number of updates can make them drift."""
    rng, tree = np.random.default_rng(0), SumTree(5000)
    for count in (100_000, 100) * 20:
        tree.update(rng.integers(5000, size=count), rng.lognormal(sigma=8, size=count))
    assert tree.total == tree_of(tree[np.arange(5000)]).total


def test_a_mass_at_or_past_the_total_finds_the_last_positive_value():
    assert_array_equal(tree_of([1, 2, 3, 0]).find([np.float32(5.9999999), 6, 1e9]), [2, 2, 2])
    assert tree_of([1] * 70 + [0] * 600).find(70) == 69


def test_a_value_of_zero_is_never_found():
    assert_array_equal(tree_of([0, 2, 3, 0]).find([0, 2, 5]), [1, 2, 2])
    with pytest.raises(ValueError, match="all zero"):
        SumTree(4).find([0])


def test_the_last_value_counts():
    assert_array_equal(np.bincount(tree_of([1, 1, 8]).sample(1000, 0)), [100, 100, 800])


@pytest.mark.parametrize("count", [1, 9, 100, 3000])
@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 63, 64, 65, 513, 4097, 40_000])
def test_find_agrees_with_a_running_sum(capacity, count):
    rng = np.random.default_rng(capacity)
    values = rng.integers(5, size=capacity) * (rng.random(capacity) < 0.3)
    values[rng.integers(capacity)] = 1
    masses = rng.integers(2 * values.sum(), size=count) / 2  # Half of them lie on a boundary.
    expected = np.searchsorted(np.cumsum(values), masses, side="right")
    assert_array_equal(tree_of(values).find(masses), expected)


def test_a_value_far_below_float32_resolution_keeps_its_share():
    values = np.full(2**18, 1e4)
    values[-7] = 1e-3
    before = values[:-7].sum()
    assert_array_equal(
        tree_of(values).find(before + np.array([-1e-4, 5e-4, 2e-3])) - 2**18, [-8, -7, -6]
    )


def test_single_draws_are_proportional():
    rng, values = np.random.default_rng(0), np.arange(20) % 5
    tree = tree_of(values)
    assert_frequencies([tree.sample(1, rng) for _ in range(5000)], values)


def test_the_last_duplicate_wins():
    tree = tree_of([1, 1, 1, 1])
    tree.update([2, 2], [5, 3])
    assert (list(tree), tree.total) == ([1, 1, 3, 1], 6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e308])
def test_a_bad_value_is_named_and_nothing_is_written(bad):
    tree = tree_of([1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"values\[1\]"):
        tree.update([0, 1], [5, bad])
    with pytest.raises(ValueError, match=r"masses\[0\]"):
        tree.find([bad])
    assert tree.total == 10


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_an_index_out_of_range_is_named_and_nothing_is_written(bad):
    tree = tree_of([1, 2, 3, 4])
    with pytest.raises(IndexError, match=rf"indices\[1\] is {bad}; expected 0 to 3"):
        tree.update([0, bad], [5, 5])
    assert tree.total == 10


def test_a_copy_is_independent():
    tree = tree_of([1, 2, 3])
    twin = copy.deepcopy(tree)
    tree.update(0, 9)
    assert (list(twin), tree.total) == ([1, 2, 3], 14)
