"""n-step windows and reset rows, on cases worked by hand."""

import copy
import warnings

import numpy as np
import pytest
from replay_model import assert_frequencies, by_id, count_up, step

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer


@pytest.fixture(params=[ReplayBuffer, PrioritizedReplayBuffer])
def make(request):
    return lambda capacity=8, **options: request.param(capacity, gamma=0.5, seed=0, **options)


def summary(transition):
    return transition["reward"], transition["discount"], transition["next_obs"]


@pytest.mark.parametrize(("flag", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_a_window_stops_where_its_episode_does(make, flag, discount):
    buffer = make(n_step=3)
    buffer.add(**step(0, 1, 1))
    buffer.add(**step(1, 8, 2, **{flag: True}))
    buffer.add(**step(20, 21, 100))
    assert summary(by_id(buffer)[0]) == (2, discount, 8)


def test_a_window_may_wrap_but_never_crosses_the_write_head(make):
    transitions = by_id(count_up(make(4, n_step=3), 6))
    assert transitions.keys() == {2, 3}
    assert summary(transitions[3]) == (8, 0.125, 6)


def test_the_final_observation_survives_the_reset(make):
    buffer = make()
    buffer.add(**step(5, 6, 1, truncated=True))
    buffer.add(**step(0, 1))
    assert summary(by_id(buffer)[0]) == (1, 0.5, 6)


def test_an_unexpected_observation_cuts_the_window(make):
    buffer = count_up(make(n_step=3), 2)
    assert buffer.num_drawable == 0
    buffer.add(**step(50, 51, 100))
    assert buffer.num_drawable == 2
    assert summary(by_id(buffer)[0]) == (2, 0.25, 2)


def test_end_episodes_cuts_the_window_even_if_observations_go_on(make):
    buffer = count_up(make(n_step=3), 2)
    buffer.end_episodes()
    assert summary(by_id(count_up(buffer, 3, start=2))[1]) == (2, 0.5, 2)


def test_nan_in_an_observation_does_not_cut_the_window(make):
    buffer = make(n_step=2)
    buffer.add(**step(0.0, np.nan, 1))
    buffer.add(**step(np.nan, 2.0, 2))
    assert summary(by_id(buffer)[0]) == (2, 0.25, 2)


def test_extras_come_from_the_start_and_next_extras_from_the_end(make):
    buffer = make(n_step=3)
    for t in range(3):
        buffer.add(**step(t, t + 1, extras={"x": 10 + t}, next_extras={"x": 20 + t}))
    transition = by_id(buffer)[0]
    assert (transition["extras"], transition["next_extras"]) == ({"x": 10}, {"x": 22})


def play_with_reset_row(buffer, **reset_row):
    buffer.add(**step(0, 1, 1, terminated=True))
    buffer.add(**step(1, 0, 99, **reset_row))
    buffer.add(**step(0, 1, 2))
    return sorted(transition["reward"] for transition in by_id(buffer).values())


def test_reset_rows_are_dropped_on_request_without_a_warning(make):
    with warnings.catch_warnings(action="error"):
        assert play_with_reset_row(make(autoreset="next_step")) == [1, 2]
        assert play_with_reset_row(make(), valid=False) == [1, 2]
        assert play_with_reset_row(make(autoreset="next_step"), valid=False) == [1, 2]


def test_a_stored_reset_row_is_warned_of_once(make):
    buffer = make()
    with pytest.warns(UserWarning, match="autoreset='next_step'.*SAME_STEP.*final_obs") as caught:
        assert play_with_reset_row(buffer) == [1, 2, 99]
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        play_with_reset_row(buffer)


@pytest.mark.parametrize("valid", [None, True])
def test_a_dropped_row_that_starts_elsewhere_is_warned_of_once(make, valid):
    buffer = make(autoreset="next_step")
    buffer.add(**step(0, 1, terminated=True))
    with pytest.warns(UserWarning, match="probably an episode's first transition") as caught:
        buffer.add(**step(5, 6, valid=valid))
    assert (caught[0].filename, len(buffer)) == (__file__, 1)
    with warnings.catch_warnings(action="error"):
        buffer.add(**step(6, 7, terminated=True))
        buffer.add(**step(5, 6))


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_the_reset_row_after_a_masked_end_is_dropped_without_a_warning(make, flag):
    buffer = count_up(make(autoreset="next_step"), 1)
    buffer.add(**step(1, 2, 50, valid=False, **{flag: True}))
    for each in (copy.deepcopy(buffer), buffer):
        with warnings.catch_warnings(action="error"):
            each.add(**step(2, 0, 99))
            each.add(**step(0, 1, 3))
        assert sorted(transition["reward"] for transition in by_id(each).values()) == [1, 3]


def test_autoreset_may_be_gymnasiums_mode(make):
    modes = pytest.importorskip("gymnasium.vector").AutoresetMode
    assert play_with_reset_row(copy.deepcopy(make(autoreset=modes.NEXT_STEP))) == [1, 2]
    with pytest.raises(ValueError, match=r"SAME_STEP.*final observation"):
        make(autoreset=modes.SAME_STEP)


def test_n_step_and_gamma_can_be_read_but_not_set(make):
    buffer = make(n_step=3)
    assert (buffer.n_step, buffer.gamma) == (3, 0.5)
    for name in ("n_step", "gamma"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, 1)


def test_no_reset_row_is_expected_after_end_episodes(make):
    buffer = make(autoreset="next_step")
    buffer.add(**step(0, 1, terminated=True))
    buffer.end_episodes()
    assert len(count_up(buffer, 1)) == 2


def test_complete_windows_are_drawn_evenly(make):
    batch = count_up(make(50, n_step=3), 70).sample(1, batches=20_000)
    assert_frequencies(batch.id, [0] * 20 + [1] * 48 + [0] * 2)
    assert (batch.weight == 1).all()
