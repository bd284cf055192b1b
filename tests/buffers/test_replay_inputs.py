"""What callers may pass, and what they are told when they may not."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from replay_model import as_dict, by_id, count_up, same, step

from fastrl.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer


def two_rows(**changes):
    return {
        "obs": {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "mask": np.array([True, False])},
        "action": np.uint8([7, 8]),
        "reward": np.float32([0.5, 1]),
        "next_obs": {"x": np.float32([[2, 3, 4], [5, 6, 7]]), "mask": np.array([True, True])},
        "terminated": np.array([False, True]),
        "truncated": np.array([False, False]),
        "extras": {"logp": np.float32([0.25, 0.75])},
    } | changes


def filled(**changes):
    buffer = PrioritizedReplayBuffer(8, num_envs=2, seed=0)
    buffer.add(**two_rows())
    buffer.add(**two_rows(**changes))
    return buffer


def with_x(x):
    return {"obs": {"mask": np.array([True, False]), "x": x}}


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": np.float64([0.5, 1])},
        {"reward": [[0.5], [1]]},
        {"reward": unaligned(np.float32([0.5, 1]))},
        {"terminated": [0, 1], "truncated": np.float32([0, 0])},
        {"action": [7, 8]},
        {"action": np.int64([7, 8])},
        {"env_ids": np.int32([0, 1]), "valid": [1, 1], "next_extras": {}},
        with_x([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
        with_x(np.float32([[1, 4], [2, 5], [3, 6]]).T),
        with_x(np.float16([[1, 2, 3], [4, 5, 6]])),
        with_x(np.array([[1, 2, 3], [4, 5, 6]], ">f4")),
    ],
)
def test_other_spellings_of_a_step_store_the_same(changes):
    assert same(by_id(filled(**changes)), by_id(filled()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_x(np.zeros((2, 4), np.float32)), r"obs\['x'\] has shape \(2, 4\); expected \(2, 3\)"),
        (with_x(np.zeros(3, np.float32)), r"obs\['x'\] has shape \(3,\)"),
        (with_x(np.zeros((2, 3))), r"obs\['x'\] has dtype float64; expected float32"),
        (with_x([np.zeros(3), np.zeros(3)]), "has dtype float64"),
        (with_x([[1, 2, 3], [4]]), r"obs\['x'\] is not one array"),
        (with_x(np.full((2, 3), 2**24 + 1)), "holds 16777217"),
        (with_x(None), r"obs\['x'\] is missing"),
        ({"next_obs": {"x": 0}}, r"next_obs has the keys \['x'\]; expected \['x', 'mask'\]"),
        ({"next_obs": np.zeros((2, 3))}, "next_obs is a ndarray; expected a dict"),
        ({"action": [7, 256]}, "action holds 256, which its dtype uint8 cannot"),
        ({"action": np.int8([7, -1])}, "action holds -1"),
        ({"action": [0.5, 1]}, "action has dtype float64; expected uint8"),
        ({"action": [object(), object()]}, "action is a list of objects"),
        ({"reward": 1}, r"reward has shape \(\); expected \(2,\)"),
        ({"reward": [1j, 1]}, "reward has dtype complex128"),
        ({"reward": np.float32([0, np.nan])}, r"reward\[1\] is nan; expected a finite"),
        ({"reward": np.float64([0, np.nan])}, r"reward\[1\] is nan"),
        ({"reward": [-np.inf, 0], "valid": [1, 0]}, r"reward\[0\] is -inf"),
        ({"reward": np.float64([0, -1e300])}, r"reward holds -1e\+300, which overflows"),
        (with_x([[np.inf, 1e39, 0.0]] * 2), r"obs\['x'\] holds 1e\+39, which overflows"),
        (with_x(tuple(np.zeros((2, 3), np.float32))), r"obs\['x'\] is a tuple of arrays"),
        ({"terminated": [0, 2]}, "terminated holds 2"),
        ({"truncated": [0, np.nan]}, "truncated holds nan"),
        ({"valid": [True]}, r"valid has shape \(1,\)"),
        ({"extras": None}, r"extras has the keys \[\]; expected \['logp'\]"),
        ({"next_extras": {"mask": [1, 1]}}, r"next_extras has the keys \['mask'\]"),
        ({"env_ids": [0, 2]}, r"env_ids\[1\] is 2; expected 0 to 1"),
        ({"env_ids": [-1, 0]}, r"env_ids\[0\] is -1"),
        ({"env_ids": [0]}, r"has shape \(2, 3\); expected \(1, 3\)"),
        ({"env_ids": [[0, 1]]}, "env_ids has shape"),
        ({"env_ids": [True, False]}, "env_ids has dtype bool"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(changes, message):
    buffer = filled()
    before = pickle.dumps(buffer)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.add(**two_rows(**changes))
    assert pickle.dumps(buffer) == before


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"reward": [1, 2, 3]}, "reward has shape"),
        ({}, {"action": [1, 2, 3]}, "action has shape .* a first axis of 2"),
        ({}, {"obs": {"inner": {"x": [1, 2]}}}, "one level"),
        ({}, {"obs": {}}, "obs is missing or empty"),
        ({}, {"extras": [1, 2]}, "extras is a list"),
        ({}, {"action": np.zeros(2, "i4,f8")}, "action has dtype"),
        ({"frame_stack": 3}, {}, r"obs\['mask'\] has rows of shape \(\); frame_stack=3"),
        ({"frame_stack": {"image": 3}}, {}, "frame_stack names 'image'"),
    ],
)
def test_a_refused_first_step_settles_nothing(options, changes, message):
    buffer = ReplayBuffer(8, num_envs=2, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.add(**two_rows(**changes))
    other = {"image": np.zeros((3, 5))}
    buffer.add(**step(other, other, env_ids=1))
    assert buffer.sample(1).obs["image"].shape == (1, 3, 5)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (5,), (17,), (2, 1, 33)])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "u8", "c16", "M8[s]", "U3"])
def test_any_dtype_and_shape_comes_back_unchanged(dtype, shape):
    values = np.random.default_rng(0).integers(99, size=(4, *shape)).astype(dtype)
    buffer = ReplayBuffer(3, seed=0)
    flags = np.zeros(3, bool)
    buffer.extend(
        **step(values[:3], values[1:], flags, action=values[:3], terminated=flags, truncated=flags)
    )
    batch = buffer.sample(20)
    assert_array_equal(batch.obs, values[batch.id], strict=True)
    assert_array_equal(batch.action, values[batch.id], strict=True)
    assert_array_equal(batch.next_obs, values[batch.id + 1], strict=True)
    assert batch.reward.dtype == batch.discount.dtype == batch.weight.dtype == np.float32


def test_a_schema_settles_dtypes_before_the_first_step():
    spaces = pytest.importorskip("gymnasium.spaces")
    schema = {
        "obs": spaces.Dict({"x": spaces.Box(0, 9, (2,)), "cell": spaces.Discrete(5)}),
        "action": ((), "uint8"),
        "extras": {"noise": (2, np.float16)},
    }
    buffer, obs = ReplayBuffer(4, schema=schema), {"x": [0.5, 1], "cell": 3}
    buffer.add(**step(obs, obs, extras={"noise": [1, 2]}))
    batch = buffer.sample(1)
    dtypes = batch.obs["x"].dtype, batch.action.dtype, batch.extras["noise"].dtype
    assert dtypes == (np.float32, np.uint8, np.float16)


@pytest.mark.parametrize("name", ["obs", "next_obs", "action"])
@pytest.mark.parametrize("is_first", [True, False])
def test_the_parts_of_a_tuple_space_are_not_taken_for_rows(name, is_first):
    parts, flags = (np.array([14, 15]), np.array([1, 2])), [False, False]
    rows, buffer = np.stack(parts, axis=1), ReplayBuffer(8, num_envs=2)
    good = step(rows, rows, [0, 0], action=rows, terminated=flags, truncated=flags)
    if not is_first:
        buffer.add(**good)
    with pytest.raises(TypeError, match=rf"^{name} is a tuple of arrays.*np.stack"):
        buffer.add(**good | {name: parts})
    buffer.add(**good | {name: ((14, 1), (15, 2))})
    assert by_id(buffer)[len(buffer) - 1][name].tolist() == [15, 2]


def test_a_single_reward_is_rounded_or_refused():
    buffer = ReplayBuffer(4)
    for reward in (np.nan, np.inf, 1e39):
        with pytest.raises(ValueError, match=r"^reward"):
            buffer.add(**step(0, 1, reward))
    buffer.add(**step(0, 1, np.nan, valid=False))
    buffer.add(**step(0, 1, 0.1))
    assert (len(buffer), buffer.sample(1).reward[0]) == (1, np.float32(0.1))


def test_a_first_step_of_no_rows_settles_nothing():
    buffer, nothing = ReplayBuffer(4), {name: [] for name in step(0, 0)}
    buffer.add(**nothing, env_ids=[])
    buffer.extend(**nothing)
    buffer.add(**step(np.uint8([1, 2]), np.uint8([3, 4])))
    assert_array_equal(buffer.sample(1).obs, np.uint8([[1, 2]]), strict=True)


def test_extend_says_that_it_takes_one_env():
    with pytest.raises(TypeError, match=r"extend takes env_id=.* not env_ids="):
        filled().extend(**two_rows(env_ids=[0, 0]))


def test_a_step_of_no_environments_adds_nothing():
    buffer = count_up(ReplayBuffer(4), 1)
    buffer.add(**dict.fromkeys(step(0, 0), np.zeros(0, int)), env_ids=[])
    assert len(buffer) == 1


@pytest.mark.parametrize(
    "option",
    [
        {"capacity": 0},
        {"capacity": 2**31},
        {"capacity": 2.5},
        {"num_envs": 9},
        {"n_step": 0},
        {"gamma": 1.5},
        {"gamma": np.nan},
        {"alpha": -1},
        {"eps": "small"},
        {"frame_stack": 0},
        {"autoreset": "same_step"},
        {"seed": -1},
        {"device": "tpu"},
        {"schema": {"obs": (3, "f4")}},
        {"schema": {"obs": (-3, "f4"), "action": (1, "f4")}},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        PrioritizedReplayBuffer(**{"capacity": 8} | option)


@pytest.mark.parametrize(
    "option", [{"batch_size": 0}, {"batch_size": 1.5}, {"batches": -1}, {"beta": 2}, {"out": {}}]
)
def test_a_bad_sample_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        filled().sample(**{"batch_size": 4} | option)


def test_sampling_too_early_says_why():
    buffer = ReplayBuffer(8, n_step=3)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(ValueError, match="none of the 2 transitions has a complete window"):
        count_up(buffer, 2).sample(1)


def test_several_batches_are_those_of_several_calls():
    together, buffer = as_dict(filled().sample(3, batches=4)), filled()
    apart = [buffer.sample(3) for _ in range(4)]
    assert_array_equal(together["id"], [batch.id for batch in apart])
    assert_array_equal(together["next_obs"]["x"], [batch.next_obs["x"] for batch in apart])
    assert_array_equal(together["extras"]["logp"], [batch.extras["logp"] for batch in apart])


def test_only_a_batch_passed_as_out_is_overwritten():
    buffer, twin = (count_up(ReplayBuffer(99, seed=0), 99) for _ in range(2))
    batch, first = buffer.sample(8), as_dict(twin.sample(8))
    buffer.sample(8), twin.sample(8)
    arrays = as_dict(batch)
    assert same(arrays, first)
    assert buffer.sample(8, out=batch) is batch
    assert same(arrays, as_dict(twin.sample(8)))


def test_out_may_be_the_callers_own_arrays():
    integers, floats = np.zeros((4, 2), np.int64), np.zeros((3, 2), np.float32)
    out = Batch(integers[0], integers[1], floats[0], integers[2], floats[1], floats[2], integers[3])
    count_up(ReplayBuffer(1, gamma=0.5), 1, start=6).sample(2, out=out)
    assert (integers[:, 1].tolist(), floats[:, 1].tolist()) == ([6, 0, 7, 0], [7, 0.5, 1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", np.zeros(3, np.float32), r"out.reward is float32 of shape \(3,\); .* \(4,\)"),
        ("reward", np.zeros(4), "out.reward is float64"),
        ("reward", np.zeros(8, np.float32)[::2], "out.reward is strided"),
        ("action", np.frombuffer(bytes(4), np.uint8), "out.action is read-only"),
        ("id", [0] * 4, "out.id is list"),
        ("obs", None, r"out.obs must be a dict with the keys \['x', 'mask'\]"),
        ("extras", {"other": 0}, r"out.extras\['logp'\] is NoneType"),
    ],
)
def test_an_unusable_out_is_named_and_draws_nothing(name, value, message):
    buffer, out = filled(), filled().sample(4)
    setattr(out, name, value)
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match=message):
        buffer.sample(4, out=out)
    assert pickle.dumps(buffer) == before
