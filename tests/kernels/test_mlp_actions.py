"""Actions and log-probabilities from the native network."""

import numpy as np
import pytest
import reference_dense as reference
from numpy.testing import assert_allclose, assert_array_equal

from fastrl._core import Mlp

pytestmark = pytest.mark.usefixtures("each_variant")

ROWS = 45
LAYERS = reference.random_layers((5, 16, 8), "relu", seed=0)
OBS = np.random.default_rng(1).normal(size=(ROWS, 5))
OUTPUTS = reference.forward(*LAYERS, OBS)
ALMOST_ONE = np.nextafter(np.float32(1), np.float32(0))


def constant(outputs):
    """A network that gives these outputs for the input 0."""
    return Mlp([np.zeros((len(outputs), 1), np.float32)], [np.float32(outputs)], ["none"])


def choose(logits, mask=None, noise=None):
    """One choice among the logits for each noise value."""
    rows = 1 if noise is None else len(noise)
    mask = None if mask is None else np.tile(np.bool_(mask), (rows, 1))
    noise = None if noise is None else np.float32(noise)[:, None]
    index, log_prob = constant(logits).act_categorical([np.zeros(rows)], [len(logits)], mask, noise)
    return index[:, 0].tolist(), log_prob


def assert_same_actions(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        assert result.shape == wanted.shape
        assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_categorical_agrees_with_reference(masked, sampled):
    rng, sizes = np.random.default_rng(2), (3, 1, 4)
    mask = rng.random((ROWS, 8)) < (0.6 if masked else 1)
    mask[:, [1, 3, 7]] = True
    noise = rng.random((ROWS, 3), np.float32) if sampled else None
    result = Mlp(*LAYERS).act_categorical([OBS], sizes, mask if masked else None, noise)
    assert [array.dtype for array in result] == [np.int64, np.float32]
    assert_same_actions(result, reference.act_categorical(OUTPUTS, sizes, mask, noise))


@pytest.mark.parametrize("sampled", [False, True])
def test_gaussian_agrees_with_reference(sampled):
    log_std = np.linspace(-2, 1, 8, dtype=np.float32)
    noise = np.random.default_rng(3).standard_normal((ROWS, 8), np.float32) * sampled
    result = Mlp(*LAYERS).act_gaussian([OBS], log_std, noise if sampled else None)
    assert_same_actions(result, reference.act_gaussian(OUTPUTS, log_std, noise))


@pytest.mark.parametrize("sampled", [False, True])
def test_squashed_agrees_with_reference(sampled):
    noise = np.random.default_rng(4).standard_normal((ROWS, 4), np.float32) * sampled
    result = Mlp(*LAYERS).act_squashed([OBS], (-0.5, 0.5), noise if sampled else None)
    assert_same_actions(result, reference.act_squashed(OUTPUTS, (-0.5, 0.5), noise))


@pytest.mark.parametrize("mean", [10, -10])
def test_squashed_log_probability_survives_saturation(mean):
    action, log_prob = constant([mean, np.log(0.1)]).act_squashed([np.zeros(1)], (-20, 2), None)
    assert action == np.sign(mean)
    assert log_prob[0] == pytest.approx(19.9974, abs=1e-4)


def test_mask_shares_the_probability_among_the_rest():
    indices, log_prob = choose([1, 2, 3], mask=[1, 0, 1], noise=[0, 0.119, 0.1193, ALMOST_ONE])
    assert indices == [0, 0, 2, 2]
    assert_allclose(np.exp(log_prob), [0.1192, 0.1192, 0.8808, 0.8808], atol=1e-4)


def test_empty_mask_allows_everything():
    noise = [0, 0.2, 0.9]
    assert_array_equal(choose([1, 2, 3], [0, 0, 0], noise), choose([1, 2, 3], None, noise))


def test_no_noise_value_takes_a_masked_action():
    noise = [0, ALMOST_ONE, 1, 2, -1, np.nan, np.inf]
    indices, log_prob = choose([1e30, 0.3, 0.1, np.nan], mask=[0, 1, 1, 0], noise=noise)
    assert set(indices) == {1, 2}
    assert np.isfinite(log_prob).all()


def test_cumulative_probability_must_exceed_the_noise():
    assert choose([-np.inf, 0, 0], noise=[0, 0.5])[0] == [1, 2]


def test_first_of_equal_logits_is_the_likeliest():
    indices, log_prob = choose([0, 1e30, 1e30])
    assert indices == [1]
    assert_allclose(log_prob, np.log(0.5), rtol=1e-6)


@pytest.mark.parametrize("noise", [None, [0.5]])
@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, 1, np.nan], [np.nan] * 3])
def test_nan_logit_gives_an_allowed_action_and_a_nan_log_probability(logits, noise):
    (index,), log_prob = choose(logits, [0, 1, 1], noise)
    assert index in (1, 2)
    assert np.isnan(log_prob)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("outputs", [[np.nan, 0], [0, np.nan]])
def test_nan_output_gives_a_nan_log_density(outputs, sampled):
    mlp, x, noise = constant(outputs), [np.zeros(1)], np.ones((1, 2), np.float32)
    assert np.isnan(mlp.act_gaussian(x, np.zeros(2, np.float32), noise if sampled else None)[1])
    assert np.isnan(mlp.act_squashed(x, (-5, 2), noise[:, :1] if sampled else None)[1])


def test_bad_arguments_are_refused():
    mlp, narrow = Mlp(*LAYERS), np.zeros((ROWS, 2), np.float32)
    with pytest.raises(ValueError, match="sizes add up to 7; expected the network's 8"):
        mlp.act_categorical([OBS], [3, 4], None, None)
    with pytest.raises(ValueError, match="sizes holds -1"):
        mlp.act_categorical([OBS], [9, -1], None, None)
    with pytest.raises(ValueError, match=r"mask has shape \[45, 2\]; expected \[45, 8\]"):
        mlp.act_categorical([OBS], [8], narrow > 0, None)
    with pytest.raises(ValueError, match=r"noise has shape \[45, 2\]; expected \[45, 1\]"):
        mlp.act_categorical([OBS], [8], None, narrow)
    with pytest.raises(ValueError, match=r"log_std has shape \[2\]; expected 8"):
        mlp.act_gaussian([OBS], narrow[0], None)
    with pytest.raises(ValueError, match=r"noise has shape \[45, 2\]; expected \[45, 4\]"):
        mlp.act_squashed([OBS], (-5, 2), narrow)
    with pytest.raises(ValueError, match="log_std_range"):
        mlp.act_squashed([OBS], (2, -5), None)
    with pytest.raises(ValueError, match="3 outputs; expected an even number"):
        constant([0, 0, 0]).act_squashed([np.zeros(1)], (-5, 2), None)
