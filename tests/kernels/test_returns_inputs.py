"""What fastrl.returns accepts, what it answers with, and how it refuses the rest."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from reference_returns import random_rollout

from fastrl.returns import gae, n_step_returns, vtrace

STEPS = random_rollout((6, 5), seed=0, masked=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def with_grad(array):
    return torch.tensor(array, dtype=torch.float32, requires_grad=True)


def all_results(steps):
    without_value = {name: x for name, x in steps.items() if name != "value"}
    return [
        *gae(**steps),
        *vtrace(**steps, log_ratio=steps["value"]),
        n_step_returns(**without_value, n=2),
    ]


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        pytest.param(np.ndarray.tolist, np.ndarray, id="lists"),
        pytest.param(list, np.ndarray, id="lists of arrays"),
        pytest.param(lambda x: list(with_grad(x)), torch.Tensor, id="lists of tensors"),
        pytest.param(lambda x: x.astype(np.float64), np.ndarray, id="float64 and 0/1 flags"),
        pytest.param(lambda x: x.astype(">f4"), np.ndarray, id="big-endian"),
        pytest.param(np.asfortranarray, np.ndarray, id="transposed"),
        pytest.param(lambda x: x[::-1].copy()[::-1], np.ndarray, id="reversed"),
        pytest.param(read_only, np.ndarray, id="read-only"),
        pytest.param(unaligned, np.ndarray, id="unaligned"),
        pytest.param(torch.from_numpy, torch.Tensor, id="tensors"),
        pytest.param(lambda x: torch.tensor(x.T.copy()).T, torch.Tensor, id="transposed tensors"),
        pytest.param(with_grad, torch.Tensor, id="tensors that require grad"),
    ],
)
def test_form_of_the_input_does_not_change_the_values(convert, kind):
    results = all_results({name: convert(x) for name, x in STEPS.items()})
    for result, expected in zip(results, all_results(STEPS), strict=True):
        assert type(result) is kind
        assert_array_equal(np.asarray(result), expected, strict=True)


def test_one_tensor_among_arrays_gives_tensors():
    value = torch.tensor([1.0, 2.0], dtype=torch.bfloat16)
    advantage, _ = gae(np.array([3, 3]), value, [0, 0], [1, 1], [0, 0])
    assert torch.equal(advantage, torch.tensor([2.0, 1.0]))


def test_tensors_are_not_copied():
    x, flags = torch.zeros(256, 256), torch.zeros(256, 256, dtype=torch.bool)
    tracemalloc.start()
    results = gae(x, x, x, flags, flags)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # NumPy reports its allocations: a copy in would raise `peak`, a copy out would lower `held`.
    assert sum(result.nbytes for result in results) <= held <= peak < 2 * x.nbytes + flags.nbytes


def test_results_are_writable_and_independent():
    (advantage, target), expected = gae(**STEPS), gae(**STEPS)[1]
    advantage[:] = np.nan
    assert_array_equal(target, expected)


def test_torch_is_not_imported():
    code = """
import sys
from fastrl.returns import gae
gae([1], [0], [0], [0], [0])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": np.zeros((7, 5))}, ValueError, r"value has shape \[7, 5\]; expected \[6, 5\]"),
        ({"value": np.zeros((6, 5, 1))}, ValueError, r"value has shape \[6, 5, 1\]"),
        ({"next_value": np.zeros(5)}, ValueError, r"next_value has shape \[5\]; .* like reward"),
        ({"valid": np.ones(6, bool)}, ValueError, r"valid has shape \[6\]"),
        ({"reward": np.zeros((6, 5, 1))}, ValueError, r"reward .* expected \[T, N\] or \[T\]"),
        ({"reward": np.array(1.0)}, ValueError, r"reward has shape \[\]"),
        ({"reward": [[1, 2], [3]]}, ValueError, "reward cannot be read"),
        ({"reward": ["a"]}, TypeError, "reward has dtype <U1; expected real numbers"),
        ({"reward": np.zeros((6, 5), complex)}, TypeError, "reward has dtype complex128"),
        ({"reward": np.ma.zeros((6, 5), np.float32)}, TypeError, "reward is a masked array"),
        ({"truncated": None}, TypeError, "truncated has type NoneType; expected an array"),
        ({"terminated": np.full((6, 5), 0.99)}, ValueError, r"terminated\[0, 0\] is 0.99"),
        ({"valid": np.full((6, 5), np.nan)}, ValueError, r"valid\[0, 0\] is nan"),
        ({"value": torch.zeros(6, 5, device="meta")}, ValueError, "value is on meta"),
        ({"value": torch.zeros(6, 5).to_sparse()}, TypeError, "value is a tensor that cannot"),
        ({"gamma": 1.5}, ValueError, "gamma is 1.5; expected a number from 0 to 1"),
        ({"gamma": "0.9"}, TypeError, "gamma is '0.9'"),
        ({"lam": float("nan")}, ValueError, "lam is nan"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gae(**{**STEPS, **change})


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (2.5, TypeError)])
def test_n_must_be_a_positive_integer(n, error):
    with pytest.raises(error, match=f"n is {n}; expected an integer, 1 or more"):
        n_step_returns([1], [0], [0], [0], n=n)


def test_vtrace_checks_its_own_arguments():
    with pytest.raises(ValueError, match=r"log_ratio has shape \[6\]"):
        vtrace(**STEPS, log_ratio=np.zeros(6))
    with pytest.raises(ValueError, match="max_c is -1"):
        vtrace(**STEPS, log_ratio=np.zeros((6, 5)), max_c=-1)
