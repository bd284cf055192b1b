"""The native way of actions to an environment, beside NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastrl import _core
from fastrl.envs.actions import converter_for
from fastrl.errors import TrainingError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.spec import BoxActions, DiscreteActions

ENVS = np.arange(10, 17)
LOW, HIGH = (-1.5, 0.0, -np.inf, 2.0), (0.1, np.inf, np.inf, 2.0)


def in_each_form(actions):
    return actions, np.asfortranarray(actions), actions.tolist(), actions.repeat(2, 0)[::2]


@pytest.mark.parametrize("given", ["int64", "uint8", "int32"])
@pytest.mark.parametrize("wanted", ["int64", "int32", "int8"])
def test_indices_are_moved_to_their_starts(given, wanted):
    sizes, starts = (3, 1, 5, 2), (-1, 0, 7, 1)
    spec = DiscreteActions(shape=(2, 2), dtype=wanted, sizes=sizes, starts=starts)
    convert = converter_for(spec, np.zeros((2, 2), wanted))
    actions = np.random.default_rng(0).integers(sizes, size=(7, 4)).astype(given)
    for form in in_each_form(actions):
        expected = (actions + np.array(starts)).astype(wanted).reshape(7, 2, 2)
        assert_array_equal(convert(form, ENVS), expected, strict=True)
    actions[5, 3] = 2
    with pytest.raises(TrainingError, match="env 15 was given action 2, outside 0 to 1"):
        convert(actions, ENVS)
    for wrong in actions * 0.0, actions < 0, actions[:, :3] * 0, actions[:6] * 0:
        with pytest.raises(TrainingError, match=r"must be integers of shape \(7, 4\)"):
            convert(wrong, ENVS)


@pytest.mark.parametrize("given", ["float64", "float32", "float16", "int64"])
@pytest.mark.parametrize("wanted", ["float64", "float32", "float16"])
def test_real_numbers_are_clipped(given, wanted):
    spec = BoxActions(shape=(4,), dtype=wanted, low=LOW, high=HIGH)
    convert = converter_for(spec, np.zeros(4, wanted))
    actions = np.random.default_rng(0).normal(0, 2, (7, 4)).astype(given)
    expected = actions.astype(float).clip(*np.array([LOW, HIGH], wanted)).astype(wanted)
    for form in in_each_form(actions):
        assert_array_equal(convert(form, ENVS), expected, strict=True)
    assert np.isfinite(convert(np.full((7, 4), 1e300), ENVS)).all()
    for bad in np.nan, np.inf:
        with pytest.raises(TrainingError, match="env 12 was given a non-finite action"):
            convert(np.where(np.arange(7)[:, None] == 2, bad, actions), ENVS)


@pytest.mark.parametrize("shape", [(3,), (7, 3), (0, 3), (2, 5, 3)])
def test_stretching_rounds_as_numpy_does(shape):
    low, high = np.array([-0.3, 1.0, -7.7]), np.array([0.9, 100.1, 0.0])
    spec = BoxActions(shape=(3,), dtype="float32", low=tuple(low), high=tuple(high))
    actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    expected = (low + high) / 2 + (high - low) / 2 * actions
    assert_array_equal(ActionMapping(spec).in_env_units(actions), expected, strict=True)


def test_native_calls_refuse_lengths_that_differ():
    with pytest.raises(ValueError, match="one length"):
        _core.action_converter([0, 0], [1], None, np.zeros(2))
    with pytest.raises(ValueError, match="expected 2 values"):
        _core.action_converter([0, 0], [1, 1], None, np.zeros(3))
    with pytest.raises(TypeError, match="32 or 64 bits"):
        _core.action_converter([0], [1], [0], np.zeros(1, np.int8))
    with pytest.raises(ValueError, match="expected 3 values"):
        _core.stretch(np.zeros((2, 3)), np.zeros(3), np.zeros(2))
