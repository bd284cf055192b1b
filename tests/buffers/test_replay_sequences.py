"""`sample_sequences` by hand. test_replay_model.py holds it against the model."""

import numpy as np
import pytest
import torch
from replay_model import as_dict, assert_frequencies, count_up, same, step

from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer


def two_episodes(kind=ReplayBuffer, **options):
    """Steps 0 to 2 terminate, and 10 and 11 are still open."""
    buffer = count_up(kind(8, gamma=0.5, seed=0, **options), 2)
    buffer.add(**step(2, 3, 3, terminated=True))
    return count_up(buffer, 2, start=10)


def test_a_sequence_stops_at_an_episodes_end_and_at_the_newest_step():
    batch = two_episodes().sample_sequences(64, 3)
    row = {int(obs): index for index, obs in enumerate(batch.obs[:, 0])}
    assert batch.obs[[row[0], row[1], row[10]]].tolist() == [[0, 1, 2], [1, 2, 0], [10, 11, 0]]
    assert batch.id[row[1]].tolist() == [1, 2, -1]
    assert batch.mask[row[1]].tolist() == [True, True, False]
    assert batch.discount[row[1]].tolist() == [0.5, 0, 0]
    assert batch.terminated[row[1]].tolist() == [False, True, False]
    assert not batch.truncated.any()


def test_first_steps_are_drawn_evenly_or_by_priority():
    assert_frequencies(two_episodes().sample_sequences(5000, 2).id[:, 0], np.ones(5))
    buffer = two_episodes(PrioritizedReplayBuffer, alpha=1, eps=0)
    buffer.update_priorities(np.arange(5), priorities := np.arange(1.0, 6))
    batch = buffer.sample_sequences(5000, 2, beta=1)
    assert_frequencies(batch.id[:, 0], priorities)
    np.testing.assert_allclose(batch.weight, batch.mask / (1 + batch.id[:, :1]), rtol=1e-6)


def test_out_is_refilled_whole_as_arrays_or_tensors():
    first, second, third = (two_episodes() for _ in range(3))
    arrays, tensors = second.sample_sequences(16, 4), third.sample_sequences(16, 4, to="cpu")
    first.sample_sequences(16, 4)
    expected = as_dict(first.sample_sequences(16, 4))
    assert second.sample_sequences(16, 4, out=arrays) is arrays
    assert third.sample_sequences(16, 4, out=tensors) is tensors
    assert tensors.mask.dtype == torch.bool
    assert same(as_dict(arrays), expected)
    assert same(as_dict(tensors), expected)


def test_bad_calls_name_the_cause():
    buffer = two_episodes()
    for call, error, message in [
        (lambda: ReplayBuffer(4).sample_sequences(1, 1), ValueError, "empty"),
        (lambda: buffer.sample_sequences(0, 2), ValueError, "batch_size"),
        (lambda: buffer.sample_sequences(2, -1), ValueError, "length"),
        (lambda: buffer.sample_sequences(2, 1.5), TypeError, "length"),
        (lambda: buffer.sample_sequences(2**30, 2**30), MemoryError, "GB"),
        (lambda: buffer.sample_sequences(2, 2, out=buffer.sample(2)), TypeError, "SequenceBatch"),
        (
            lambda: buffer.sample_sequences(2, 2, out=buffer.sample_sequences(2, 3)),
            ValueError,
            "shape",
        ),
        (
            lambda: buffer.sample(2, batches=2, out=buffer.sample_sequences(2, 2)),
            TypeError,
            "sample_sequences",
        ),
        (
            lambda: HindsightReplayBuffer(4, reward_fn=max).sample_sequences(1, 1),
            TypeError,
            "single transitions",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
