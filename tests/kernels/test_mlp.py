"""The native network's encoding, layers, memory and checks."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference_dense as reference
from numpy.testing import assert_allclose, assert_array_equal
from reference_dense import identity_layer, random_layers

from fastrl._core import Mlp

ROWS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 75]


@pytest.mark.usefixtures("each_variant")
@pytest.mark.parametrize("activation", list(reference.ACTIVATIONS))
@pytest.mark.parametrize(
    "widths", [(1, 1), (4, 64, 64, 2), (3, 5, 7, 8, 9, 11, 6), (15, 16, 17, 37, 13)], ids=str
)
def test_forward_agrees_with_reference(widths, activation):
    layers = random_layers(widths, activation, seed=1)
    for rows in ROWS:
        x = np.random.default_rng(rows).normal(size=(rows, widths[0])).astype(np.float32)
        expected = reference.forward(*layers, x)
        assert_allclose(Mlp(*layers).forward([x]), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("each_variant")
@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_activation_is_accurate_at_every_scale(activation):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 2000), np.linspace(0, 20, 20001), [np.inf]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    result = Mlp(*identity_layer(1, activation)).forward([x])[:, 0]
    assert_allclose(result, reference.ACTIVATIONS[activation](x.astype(np.float64)), rtol=4e-7)


@pytest.mark.usefixtures("each_variant")
@pytest.mark.parametrize("activation", list(reference.ACTIVATIONS))
@pytest.mark.parametrize("rows", [1, 35])
def test_nan_reaches_the_outputs_of_its_row_only(activation, rows):
    layers = random_layers((3, 9, 2), activation, seed=2)
    mlp = Mlp(*layers, mean=np.zeros(3, np.float32), scale=np.ones(3, np.float32), limit=5)
    x = np.ones((rows, 3))
    x[0, 1] = np.nan
    assert_array_equal(np.isnan(mlp.forward([x])), [[row == 0] * 2 for row in range(rows)])
    layers[0][0][8, 2] = np.nan
    assert np.isnan(mlp.forward([np.ones((rows, 3))])).all()


def test_inputs_of_any_dtype_are_flattened_and_joined(numeric_dtype):
    rng = np.random.default_rng(3)
    first = rng.integers(0, 9, (40, 2, 2)).astype(numeric_dtype)
    first.flags.writeable = False
    second = rng.normal(size=40)
    expected = np.column_stack([first.reshape(40, 4), second]).astype(np.float32)
    assert_array_equal(Mlp(*identity_layer(5)).forward((first, second)), expected, strict=True)


@pytest.mark.parametrize("cuts", [[], [1], [2], [3], [0, 1, 2, 3]], ids=str)
def test_numbers_are_normalised_and_categories_become_one_hots(cuts):
    normaliser = {"mean": np.float32([10, 0]), "scale": np.float32([0.5, 1]), "limit": 3}
    mlp = Mlp(*identity_layer(7), **normaliser, sizes=[3, 2], starts=[-1, 5])
    x = np.array([[14, 9, -1, 6], [0, -1, 1, 5], [10, 0, 2, 4], [10, 0, -(2**63), 2**63 - 1]])
    assert mlp.forward([part.copy() for part in np.split(x, cuts, axis=1)]).tolist() == [
        [2, 3, 1, 0, 0, 0, 1],
        [-3, -1, 0, 0, 1, 1, 0],
        [0] * 7,
        [0] * 7,
    ]


def test_nan_is_no_category():
    mlp = Mlp(*identity_layer(2), sizes=[2], starts=[0])
    assert_array_equal(mlp.forward([np.array([np.nan, np.inf])]), [[np.nan] * 2, [0, 0]])


def test_limit_applies_only_with_a_normaliser():
    assert Mlp(*identity_layer(1), limit=1).forward([np.array([7])]) == 7


def test_arrays_are_read_live():
    weight, bias, mean, scale = np.ones((4, 1), np.float32)
    mlp = Mlp([weight[None]], [bias], ["none"], mean=mean, scale=scale)
    assert mlp.forward([np.array([5])]) == 5
    weight[:], bias[:], mean[:], scale[:] = 2, 3, 4, 5
    assert mlp.forward([np.array([5])]) == 13


def test_arrays_live_exactly_as_long_as_the_network():
    weights, biases, activations = identity_layer(1)
    normaliser = {"mean": np.float32([0]), "scale": np.float32([1])}
    mlp = Mlp(weights, biases, activations, **normaliser)
    watched = [weakref.ref(array) for array in (*weights, *biases, *normaliser.values())]
    for container in (weights, biases, normaliser):
        container.clear()
    assert all(array() is not None for array in watched)
    del mlp
    assert all(array() is None for array in watched)


def test_threads_can_share_a_network():
    mlp = Mlp(*random_layers((8, 64, 64, 3), "tanh", seed=4))
    batches = list(np.random.default_rng(5).normal(size=(16, 4000, 8)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: mlp.forward([x]), batches))
    assert_array_equal(results, [mlp.forward([x]) for x in batches])


WEIGHTS, BIASES, ACTIVATIONS = random_layers((3, 5, 2), "tanh", seed=6)
THREE = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [], "biases": [], "activations": []}, "at least one layer"),
        ({"biases": BIASES[:1]}, "got 2 weights, 1 biases"),
        ({"weights": WEIGHTS[0]}, "weights has type numpy.ndarray; expected a list"),
        ({"weights": [WEIGHTS[0]] * 2}, r"weights\[1\] has shape \[5, 3\]; expected \[5, 5\]"),
        ({"weights": BIASES}, r"weights\[0\] has shape \[5\]"),
        ({"weights": [w.astype(float) for w in WEIGHTS]}, r"weights\[0\] has dtype float64"),
        ({"biases": BIASES[::-1]}, r"biases\[0\] has shape \[2\]; expected \[5\]"),
        ({"activations": ["gelu", "none"]}, "activations holds 'gelu'"),
        ({"mean": THREE}, "both mean and scale"),
        ({"mean": THREE, "scale": THREE[:2]}, r"scale has shape \[2\]"),
        ({"limit": -1}, "limit is -1"),
        ({"sizes": [2]}, "got 1 sizes and 0 starts"),
        ({"sizes": [-1], "starts": [0]}, "sizes holds -1"),
        ({"sizes": [2, 2], "starts": [0, 0]}, "sizes add up to 4"),
    ],
)
def test_bad_network_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mlp(**{"weights": WEIGHTS, "biases": BIASES, "activations": ACTIVATIONS, **change})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "0 columns in all; expected 3"),
        ([np.ones((2, 4))], "4 columns in all; expected 3"),
        ([np.ones((2, 2)), np.ones(3)], "expected 2 rows"),
        (np.ones((1, 3)), "expected a list of arrays"),
        ([[1, 2, 3]], "expected a NumPy array"),
        ([np.ones((3, 2)).T], "not C-contiguous"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mlp(WEIGHTS, BIASES, ACTIVATIONS).forward(inputs)
