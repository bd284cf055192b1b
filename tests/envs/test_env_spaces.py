import numpy as np
import pytest
from env_play import assert_matches_spec, idle, play
from gymnasium import spaces
from numpy.testing import assert_array_equal
from toy_envs import Sampler, Scripted

from fastrl.envs import make_envs
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import MASK_KEY, SOLE_KEY


def batch_of(env, **keywords):
    return make_envs(lambda: env, num_envs=1, seed=0, **keywords)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("history", [1, 2])
@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 1, (), np.float64), {"kind": "vector", "shape": (), "dtype": "float64"}),
        (spaces.Box(0, 1, (2, 3), np.float16), {"kind": "vector", "dtype": "float16"}),
        (spaces.Box(-5, 5, (2,), np.int16), {"kind": "vector", "dtype": "int16"}),
        (spaces.Box(0, 1, (2,), np.bool_), {"kind": "vector", "dtype": "bool"}),
        (spaces.MultiBinary((2, 2)), {"kind": "vector", "shape": (2, 2)}),
        (spaces.Discrete(3, start=-1), {"kind": "category", "sizes": (3,), "starts": (-1,)}),
        (spaces.MultiDiscrete([[2, 3]], start=[[0, 4]]), {"sizes": (2, 3), "starts": (0, 4)}),
        (pixels(36, 40), {"kind": "image", "channels_last": False}),
        (pixels(3, 36, 40), {"kind": "image", "channels_last": False}),
        (pixels(40, 36, 3), {"kind": "image", "channels_last": True}),
        (pixels(40, 35, 3), {"kind": "vector", "channels_last": False}),
        (pixels(7, 7, 3), {"kind": "vector"}),
        (pixels(128), {"kind": "vector"}),
        (spaces.Box(0, 1, (3, 36, 36)), {"kind": "vector"}),
    ],
)
def test_observations_arrive_as_they_were_shown(space, expected, history):
    env = Sampler(space)
    envs = batch_of(env, history=history)
    field = envs.spec.fields[SOLE_KEY]
    assert {name: getattr(field, name) for name in expected} == expected
    assert not envs.spec.is_dict
    assert_matches_spec(envs, envs.reset())
    obs = idle(envs).obs
    assert_matches_spec(envs, obs)
    assert_array_equal(obs[SOLE_KEY][0, -1] if history > 1 else obs[SOLE_KEY][0], env.shown)


def test_extended_precision_arrives_as_float64():
    envs = batch_of(Scripted(observation_space=spaces.Box(0, 9, (1,), np.longdouble)))
    assert_array_equal(play(envs, 1)[2][0].obs[SOLE_KEY], [[1.0]], strict=True)


def test_nested_keys_are_joined_with_dots():
    arm = spaces.Dict(angle=spaces.Box(0, 1, (2,)))
    env = Sampler(spaces.Dict(arm=arm, pair=spaces.Tuple([spaces.Discrete(9), pixels(2)])))
    envs = batch_of(env)
    obs = envs.reset()
    assert envs.spec.is_dict
    assert list(obs) == ["arm.angle", "pair.0", "pair.1"]
    assert_array_equal(obs["arm.angle"][0], env.shown["arm"]["angle"])
    assert_array_equal(obs["pair.1"][0], env.shown["pair"][1])


@pytest.mark.parametrize(
    ("space", "given", "received"),
    [
        (spaces.Discrete(3, start=-1), [0], -1),
        (spaces.MultiDiscrete([[2], [3]], start=[[0], [10]]), [1, 2], [[1], [12]]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Box(-2, 2, (2,), np.int32), [0, 4], [-2, 2]),
        (spaces.Box(-1, 2, (1, 3), np.float64), [-5, 0.25, 5], [[-1, 0.25, 2]]),
        (spaces.Box(-0.1, 0.1, ()), [7.0], np.float32(0.1)),
        (spaces.Box(-np.inf, np.inf, (1,)), [1e300], [np.finfo(np.float32).max]),
    ],
)
def test_actions_arrive_as_members_of_their_space(space, given, received):
    env = Scripted(action_space=space)
    envs = batch_of(env)
    envs.reset()
    actions = np.array([given])
    envs.step(actions)
    assert_array_equal(env.action, np.array(received, space.dtype), strict=True)
    assert not np.shares_memory(env.action, actions)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"observation_space": spaces.Dict(mission=spaces.Text(9))}, "'mission' is a Text space"),
        ({"observation_space": spaces.Dict()}, "nothing to learn from"),
        (
            {"observation_space": spaces.Dict({"a.b": pixels(1), "a": spaces.Dict(b=pixels(1))})},
            "both called 'a.b'",
        ),
        ({"observation_space": spaces.Dict(a=pixels(1))}, "lacks 'a'"),
        ({"action_space": spaces.Dict(a=spaces.Text(2))}, "action space is a Text"),
        ({"action_space": spaces.Dict(a=spaces.Tuple([]))}, "is empty"),
        ({"action_space": spaces.Dict({1: spaces.Discrete(2)})}, "must be text"),
        ({"action_space": spaces.Box(0, 10**9, (1,), np.int64)}, "integers to choose from"),
        ({"action_masks": lambda time: [1, 1, 1]}, "mask has 3 entries"),
    ],
)
def test_unsupported_environments_are_refused_and_closed(parts, message):
    env = Scripted(**parts)
    with pytest.raises(UsageError, match=message):
        batch_of(env)
    assert env.closed


def masked(source, mask_at, action_space=None):
    parts = {
        "obs": {
            "observation_space": spaces.Dict(x=pixels(1), action_mask=spaces.MultiBinary(3)),
            "observe": lambda time: {"x": [time], "action_mask": mask_at(time)},
        },
        "method": {"action_masks": mask_at},
    }.get(source, {"info": lambda time: {source: mask_at(time)}})
    env = Scripted(action_space=action_space or spaces.Discrete(3), **parts)
    return batch_of(env, max_episode_steps=9)  # The limit puts a wrapper in the way.


MASK_SOURCES = ["obs", "method", "action_mask", "legal_action_mask"]


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_mask_follows_the_state_and_may_be_empty_at_the_end(source):
    envs = masked(source, lambda time: np.arange(3) == time)
    first, _, steps = play(envs, 4)
    assert envs.spec.masked
    assert MASK_KEY not in envs.spec.fields
    assert_matches_spec(envs, first)
    masks = [first[MASK_KEY][0], *(step.obs[MASK_KEY][0] for step in steps)]
    assert_array_equal(masks, [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize("source", MASK_SOURCES)
@pytest.mark.parametrize("empty_at", [0, 2])
def test_empty_mask_on_a_live_state_names_the_env(source, empty_at):
    with pytest.raises(TrainingError, match=f"step {empty_at}: the mask of env 0 allows no action"):
        play(masked(source, lambda time: [time != empty_at] * 3), 2)


def test_every_choice_needs_a_legal_value():
    envs = masked("method", lambda time: ([1, 0], [0, 0, 1 - time]), spaces.MultiDiscrete([2, 3]))
    assert_array_equal(envs.reset()[MASK_KEY], [[1, 0, 0, 0, 1]])
    with pytest.raises(TrainingError, match="allows no action"):
        idle(envs)


def test_info_may_leave_out_the_mask_only_at_the_end():
    def mask_until(last):
        return Scripted(info=lambda time: {"action_mask": [1, 1]} if time <= last else {})

    assert not play(batch_of(mask_until(2)), 3)[2][-1].obs[MASK_KEY].any()
    with pytest.raises(TrainingError, match="info lacks 'action_mask'"):
        play(batch_of(mask_until(1)), 3)
