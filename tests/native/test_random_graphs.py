"""Random shapes, strides, broadcasts, dtypes, aliases and non-finite values, beside eager torch."""

import os

import pytest
import torch
from random_graphs import RandomStep

from fastrl import _core
from fastrl.engine.native.plan import Plan
from fastrl.torch_state import torch_threads

GRAPHS = int(os.environ.get("FASTRL_TEST_GRAPHS", 150))  # For each variant and thread count.


def assert_agrees_with_eager(seed):
    with torch_threads(1):
        eager, native = RandomStep(seed), RandomStep(seed)
    plan = Plan(native, "step", keep_result=True)
    rounded, exact = eager()
    plan()

    def named(message):
        return f"seed {seed}: {message}"

    same = {"equal_nan": True, "check_stride": False, "msg": named}
    torch.testing.assert_close(native.inputs, eager.inputs, rtol=0, atol=0, **same)
    torch.testing.assert_close(plan.result[1], exact, rtol=0, atol=0, **same)
    torch.testing.assert_close(plan.result[0], rounded, rtol=2e-4, atol=1e-5, **same)


@pytest.mark.filterwarnings("ignore:.*T.* is deprecated")
@pytest.mark.usefixtures("each_variant")
@pytest.mark.parametrize("threads", [1, 3])
def test_random_graphs_agree_with_eager(threads, shared_eagerly, forked_eagerly):
    first = 2 * GRAPHS * _core.simd_variants().index(_core.simd_variant()) + GRAPHS * (threads > 1)
    with torch_threads(threads):
        for seed in range(first, first + GRAPHS):
            assert_agrees_with_eager(seed)
