"""The values that fastrl.returns gives, on every SIMD variant."""

import numpy as np
import pytest
import reference_returns as reference
from numpy.testing import assert_allclose, assert_array_equal

from fastrl import returns

pytestmark = pytest.mark.usefixtures("each_variant")

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 37]
SHAPES = [(1,), (40,), (1, 21), *((11, envs) for envs in WIDTHS)]
HALF = {"gamma": 0.5, "lam": 0.5}


@pytest.fixture(params=[returns, reference], ids=["kernel", "reference"])
def either(request):
    """Worked cases pin the reference as well as the kernels."""
    return request.param


def rollout(**columns):
    flags = {"terminated", "truncated", "valid"}
    never = [0] * len(columns["reward"])
    columns = {"terminated": never, "truncated": never, **columns}
    return {k: np.array(v, bool if k in flags else np.float32) for k, v in columns.items()}


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_agree_with_their_references(shape, masked):
    steps = reference.random_rollout(shape, seed=4, masked=masked)
    trace = {"gamma": 0.9, "lam": 0.8}
    assert_close(returns.gae(**steps, **trace), reference.gae(**steps, **trace))

    log_ratio = np.random.default_rng(5).normal(size=shape) + 0 * steps["reward"]
    importance = {"log_ratio": log_ratio, "max_rho": 1.5, "max_c": 0.9, **trace}
    assert_close(returns.vtrace(**steps, **importance), reference.vtrace(**steps, **importance))

    del steps["value"]
    for n in (1, 3, 10, 11, 10**30):
        expected = reference.n_step_returns(**steps, n=n, gamma=0.9)
        assert_close(returns.n_step_returns(**steps, n=n, gamma=0.9), expected)


@pytest.mark.parametrize(("flag", "expected"), [("truncated", 4), ("terminated", 2)])
def test_n_step_window_stops_at_the_end_of_an_episode(either, flag, expected):
    steps = rollout(reward=[1, 2, 100], next_value=[0, 8, 0], **{flag: [0, 1, 0]})
    assert either.n_step_returns(**steps, n=3, gamma=0.5)[0] == expected


@pytest.mark.parametrize(
    ("flag", "expected"), [("truncated", [0.5, 2, 6]), ("terminated", [-0.25, -1, 6])]
)
def test_only_a_time_limit_bootstraps_and_both_cut_the_trace(either, flag, expected):
    steps = rollout(reward=[1, 1, 10], value=[2, 2, 4], next_value=[2, 6, 0], **{flag: [0, 1, 0]})
    advantage, target = either.gae(**steps, **HALF)
    assert_array_equal(advantage, expected)
    assert_array_equal(target, advantage + steps["value"])


@pytest.mark.parametrize("first", [0, 2], ids=["in the middle", "as the first row"])
def test_reset_row_is_left_out(either, first):
    steps = rollout(
        reward=[1, 1, 0, 10],
        value=[2, 2, 6, 4],
        next_value=[2, 6, 4, 0],
        truncated=[0, 1, 0, 0],
        valid=[1, 1, 0, 1],
    )
    advantage, target = either.gae(**{k: v[first:] for k, v in steps.items()}, **HALF)
    assert_array_equal(advantage, [0.5, 2, 0, 6][first:])
    assert_array_equal(target, [2.5, 4, 0, 10][first:])


def test_last_step_of_a_rollout_has_an_advantage(either):
    advantage, _ = either.gae(**rollout(reward=[1, 1], value=[0, 0], next_value=[0, 4]), **HALF)
    assert_array_equal(advantage, [1.75, 3])


def test_vtrace_worked_case(either):
    # TD errors [1, 3]; rho [2, 0.5] and c [1, 0.5].
    steps = rollout(reward=[1, 1], value=[0, 0], next_value=[0, 4], log_ratio=np.log([4, 0.5]))
    advantage, target = either.vtrace(**steps, gamma=0.5, lam=1, max_rho=2, max_c=1)
    assert_close(target, [2 * 1 + 0.5 * 1.5, 1.5])
    assert_close(advantage, [2 * (1 + 0.5 * 1.5), 1.5])


def test_vtrace_takes_extreme_ratios():
    steps = rollout(reward=[1] * 4, value=[0] * 4, next_value=[0] * 4, terminated=[1] * 4)
    advantage, _ = returns.vtrace(**steps, log_ratio=[-np.inf, -200, 200, np.inf], max_rho=3)
    assert_array_equal(advantage, [0, 0, 3, 3])


def test_vtrace_on_policy_is_gae():
    steps = reference.random_rollout((20, 21), seed=6, masked=True)
    on_policy = returns.vtrace(**steps, log_ratio=np.zeros((20, 21)), lam=0.9)
    assert_close(on_policy, returns.gae(**steps, lam=0.9))


@pytest.mark.parametrize(("n", "lam"), [(1, 0), (20, 1)])
def test_n_step_returns_are_the_ends_of_the_lambda_range(n, lam):
    steps = reference.random_rollout((20, 21), seed=7)
    steps["next_value"][:-1] = steps["value"][1:]
    _, target = returns.gae(**steps, lam=lam)
    del steps["value"]
    assert_close(returns.n_step_returns(**steps, n=n), target)


@pytest.mark.parametrize("envs", [1, 21])
def test_nan_spreads_back_to_the_start_of_its_episode_and_no_further(envs):
    zeros, never = np.zeros((5, envs)), np.zeros((5, envs), bool)
    reward, truncated = zeros.copy(), never.copy()
    reward[3], truncated[1] = np.nan, True
    for result in (
        *returns.gae(reward, zeros, zeros, never, truncated),
        *returns.vtrace(reward, zeros, zeros, never, truncated, zeros),
        returns.n_step_returns(reward, zeros, never, truncated, n=3),
    ):
        assert_array_equal(result.T, [[0, 0, np.nan, np.nan, 0]] * envs)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (10**12, 0)], ids=str)
def test_empty_rollout_gives_empty_results(shape):
    x, flags = np.zeros(shape, np.float32), np.zeros(shape, bool)
    assert returns.gae(x, x, x, flags, flags)[0].shape == shape
    assert returns.vtrace(x, x, x, flags, flags, x)[1].shape == shape
    assert returns.n_step_returns(x, x, flags, flags, n=2).shape == shape
