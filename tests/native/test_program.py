"""The native program checks what it is given, so that no plan can make it leave its memory."""

import random

import numpy as np
import pytest

from fastrl._core import Program

KERNELS = [
    *("copy", "add", "where", "tanh", "sum", "amax", "argmax", "cumsum", "uniform", "matmul"),
    *("gather", "scatter", "scatter_add", "convolution", "input_gradient", "filter_gradient"),
]


def negate(*, memory=1, offset=0, dtype="float32", step=1, turn_step=4, counts=(2,), parts=1):
    """Of eight floats, in two turns of four."""
    out, given = np.zeros(8, np.float32), np.arange(8, dtype=np.float32)
    operands = [
        (0, 0, "float32", (0, 1, 0), [4]),
        (memory, offset, dtype, (0, step, 0), [turn_step]),
    ]
    loop = counts, parts, [("neg", (1, 4, 1), [], operands)]
    Program([out.view(np.uint8), given.view(np.uint8)], 0, [loop]).stretch(0, 1)()
    return out


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_a_loop_runs_each_turn(parts):
    assert negate(parts=parts).tolist() == [0, -1, -2, -3, -4, -5, -6, -7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 1}, "leaves its memory"),
        ({"step": 2}, "leaves its memory"),
        ({"turn_step": 5}, "leaves its memory"),
        ({"counts": [3]}, "leaves its memory"),
        ({"memory": 2}, "leaves its memory"),  # The working memory, of which there is none.
        ({"memory": 3}, "no such memory"),
        ({"step": 2**63}, "too large"),
        ({"offset": 2**64 - 1}, "too large"),
        ({"counts": [0]}, "one is 0"),
        ({"counts": []}, "a step for each count"),
        ({"dtype": "int32"}, "no kernel"),
        ({"dtype": "complex64"}, "no kernel"),
        ({"parts": 0}, "1 to 1024"),
        ({"parts": 10**6}, "1 to 1024"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        negate(**change)


def two_branches(forks, *, index=0, parts=1):
    """Each gathers one of four floats into its working memory, and copies it out, twice."""
    out, given = np.zeros(4, np.float32), np.arange(1, 5, dtype=np.float32)
    indices = np.array([3, 2, 1, index])
    loops = []
    for first in 0, 2:
        scratch = 3, 0, "float32", (0, 0, 0), [0]
        source, at = (1, 0, "float32", (0, 0, 1), [0]), (2, first, "int64", (0, 0, 0), [1])
        gather = "gather", (1, 1, 4), [], [scratch, source, at]
        copy = "copy", (1, 1, 1), [], [(0, first, "float32", (0, 0, 0), [1]), scratch]
        loops.append(([2], parts, [gather, copy]))
    memory = [each.view(np.uint8) for each in (out, given, indices)]
    return out, Program(memory, 4, loops, forks)


@pytest.mark.parametrize("forks", [[[0, 1, 2]], [[0, 0, 1, 1, 2]], [[0, 1, 1], [1, 1, 2]]])
def test_branches_run_side_by_side_in_their_own_working_memory(forks):
    out, program = two_branches(forks)
    run = program.stretch(0, 2)
    for _ in range(2000):
        out[:] = 0
        run()
        assert out.tolist() == [4, 3, 2, 1]
    out[:] = 0
    program.stretch(0, 1)()
    assert out.tolist() == [4, 3, 0, 0]
    with pytest.raises(IndexError):
        two_branches(forks, index=4)[1].stretch(0, 2)()


@pytest.mark.parametrize(
    "forks", [[[]], [[0, 2]], [[0, 2, 1]], [[0, 1, 3]], [[2, 2, 2]], [[0, 1, 2], [1, 1, 2]]]
)
def test_a_bad_fork_is_refused(forks):
    with pytest.raises(ValueError, match="forks"):
        two_branches(forks)
    with pytest.raises(ValueError, match="within a fork"):
        two_branches([[0, 1, 2]], parts=2)


def test_bad_memory_and_bad_ranges_are_refused():
    with pytest.raises(TypeError, match="uint8"):
        Program([np.zeros(4, np.float32)], 0, [])
    with pytest.raises(ValueError, match="read-only"):
        Program([np.frombuffer(b"1234", np.uint8)], 0, [])
    with pytest.raises(ValueError, match="has 0 loops"):
        Program([], 0, []).stretch(0, 1)()


@pytest.mark.usefixtures("each_variant")
def test_whatever_is_accepted_stays_within_its_memory():
    rng, ran = random.Random(0), set()
    for _ in range(40_000):
        kernel, count, size = rng.choice(KERNELS), rng.randint(2, 6), rng.choice([200, 80_000])
        guarded = np.zeros((count, size + 128), np.uint8)
        guarded[:, :64] = guarded[:, -64:] = 0x55
        dtypes = ["float32" if rng.random() < 0.85 else "int64" for _ in range(count)]
        dtypes[1] = "uint8" if rng.random() < 0.2 else dtypes[1]  # A convolution's pixels.
        operands = [
            (n, rng.randrange(3), dtype, rng.choices([0, 1, 1, 3, 17], k=3), [rng.randrange(3)])
            for n, dtype in enumerate(dtypes)
        ]
        settings = rng.choices([0, 1, 1, 1, 2, 3], k=5) + rng.choices([1, 2, 3, 9], k=7)
        call = kernel, rng.choices([1, 2, 7, 16, 35], k=3), settings, operands
        try:
            program = Program(list(guarded[:, 64:-64]), 0, [([rng.randint(1, 3)], 1, [call])])
        except ValueError:
            continue
        program.stretch(0, 1)()
        assert (guarded[:, :64] == 0x55).all()
        assert (guarded[:, -64:] == 0x55).all()
        ran.add(kernel)
    assert ran == set(KERNELS)
