import copy
import pickle

import numpy as np
import pytest
import torch

from fastrl.buffers import RolloutBuffer


def step(time, **changes):
    obs = {"pixels": np.full((2, 3), time, np.uint8)}
    return {"obs": obs, "reward": np.float32([time, -time]), "done": np.zeros(2, bool)} | changes


def test_steps_come_back_time_major_and_flat_in_arrays_that_stay():
    rollout = RolloutBuffer(3, 2, example=step(0))
    rewards = rollout.flat("reward")
    for offset in 0, 10:
        rollout.clear()
        for time in range(3):
            assert not rollout.full
            rollout.add(**step(offset + time))
    assert rollout.full
    assert rewards.tolist() == [10, -10, 11, -11, 12, -12]
    assert rollout["obs"]["pixels"].shape == (3, 2, 3)
    assert rollout.flat("obs")["pixels"][:, 0].tolist() == [10, 10, 11, 11, 12, 12]
    with pytest.raises(ValueError, match="call clear"):
        rollout.add(**step(0))


def test_takes_lists_tensors_flags_and_scalars():
    rollout = RolloutBuffer(2, 2)
    rollout.add(**step(0))
    rollout.add(**step(1, reward=torch.ones(2, requires_grad=True).double(), done=[0, 1]))
    assert (rollout["reward"][1].tolist(), rollout["done"][1].tolist()) == ([1, 1], [False, True])

    single = RolloutBuffer(2)
    single.add(obs=[1.0, 2.0], reward=3)
    single.add(obs=[[4.0, 5.0]], reward=[0.5])
    assert single["obs"].tolist() == [[[1, 2]], [[4, 5]]]
    assert single["reward"].tolist() == [[3], [0.5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": 1.0}, r"reward has shape \(\); expected \(2,\)"),
        ({"obs": {"pixels": np.full((2, 3), 0.5)}}, "obs.pixels holds float64"),
        ({"obs": np.zeros((2, 3))}, "obs needs the fields"),
        ({"value": [0, 0]}, "add needs the fields"),
        ({"done": ["yes", "no"]}, "done has dtype"),
    ],
)
def test_a_bad_step_is_named_and_not_added(changes, message):
    rollout = RolloutBuffer(3, 2)
    rollout.add(**step(0))
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.add(**step(1, **changes))
    assert len(rollout) == 1


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="horizon"):
        RolloutBuffer(0)
    with pytest.raises(MemoryError, match="GB"):
        RolloutBuffer(10**9).add(obs=np.zeros(10**5))


@pytest.mark.parametrize(("size", "shape"), [(2, (5, 2)), (4, (3, 4)), (9, (2, 5)), (99, (1, 10))])
def test_minibatches_cover_every_row_held(size, shape):
    rollout = RolloutBuffer(8, 2)
    for time in range(5):
        rollout.add(**step(time))
    rows = rollout.minibatches(size, np.random.default_rng(0))
    assert rows.shape == shape
    assert np.unique(rows).tolist() == list(range(10))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(clone):
    rollout = RolloutBuffer(2, 2)
    rollout.add(**step(1))
    other = clone(rollout)
    other.add(**step(2))
    assert (len(rollout), other["reward"][:, 0].tolist()) == (1, [1, 2])


def test_tuples_of_arrays_overflows_and_seeds_are_refused_by_name():
    rollout, rows = RolloutBuffer(4, 2), np.zeros((2, 2), np.float32)
    for _ in range(2):  # Before and after the first step.
        with pytest.raises(TypeError, match="obs is a tuple of arrays"):
            rollout.add(obs=tuple(rows))
        rollout.add(obs=rows)
    with pytest.raises(ValueError, match=r"obs holds 1e\+300, which overflows its dtype float32"):
        rollout.add(obs=np.full((2, 2), 1e300))
    with pytest.raises(TypeError, match="rng is 0"):
        rollout.minibatches(2, 0)
    assert len(rollout) == 2
