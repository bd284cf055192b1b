"""A header is compiled as strict C99, and held against `act`."""

import ctypes
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from learners import CATEGORY, IMAGE, continuous, discrete, random_obs, spec_of, vector
from numpy.testing import assert_allclose
from torch import nn

from fastrl import UsageError
from fastrl.cli import main
from fastrl.envs.spaces import describe, with_mask
from fastrl.exporting.c_header import write_header
from fastrl.exporting.onnx_check import likely_observations
from fastrl.nets.architecture import Architecture
from fastrl.nets.policy import Policy
from fastrl.nets.raw_observations import to_actions
from fastrl.spec import BoxActions, DiscreteActions

WARNINGS = "-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-Werror"
STRICT = "cc", "-std=c99", "-pedantic", *WARNINGS
INF = float("inf")
MASKED = discrete(5, masked=True)
NESTED = spaces.Dict(push=spaces.Box(2, 4, (2,)), turn=spaces.Discrete(3, start=-1))
ATOMS = {"atoms": 7, "min_return": -1, "max_return": 1}
KINDS = {
    "keys of every kind, with history": (
        spec_of(
            DiscreteActions(shape=(2, 1), dtype="uint16", sizes=(3, 4), starts=(0, 7), masked=True),
            history=2,
            **{
                "é */ ??/": CATEGORY,
                "far": vector(2, 2, dtype="float64"),
                "on": vector(dtype="bool"),
            },
            codes=vector(3, dtype="uint8"),
        ),
        {"head": "categorical", "one_hot": 4, "activation": "relu"},
    ),
    "partly unbounded, residual": (
        spec_of(
            BoxActions(
                shape=(2, 2), dtype="float64", low=(-INF, 0, 5, -0.1), high=(INF, INF, 5.5, 0.1)
            )
        ),
        {"head": "gaussian", "hidden": (8, 8, 8), "residual": True, "norm": "layer"},
    ),
    "nested actions, lstm": (
        with_mask(describe(spaces.Box(-1, 1, (3,)), NESTED), 3),
        {"head": "mixed", "memory": "lstm", "memory_size": 20, "activation": "elu"},
    ),
    "a gru with a skip": (
        spec_of(continuous(2, -3.0, 5.0)),
        {
            "head": "deterministic",
            "hidden": (6, 6),
            "memory": "gru",
            "memory_size": 6,
            "residual": True,
        },
    ),
    "scale-free": (spec_of(continuous(2)), {"head": "squashed_gaussian", "scale_free": True}),
    "dueling, batch norm": (spec_of(MASKED), {"head": "q", "dueling": True, "norm": "batch"}),
    "rainbow": (spec_of(MASKED), {"head": "atoms", "noisy": True, "dueling": True, **ATOMS}),
    "linear": (
        spec_of(replace(discrete(3), starts=(-1,))),
        {"head": "epsilon_greedy", "hidden": (), "normalize_obs": False},
    ),
}


def policy_of(spec, encoder=None, **architecture):
    torch.manual_seed(0)
    usual = {"head": "categorical", "hidden": (8,), "activation": "tanh", "normalize_obs": True}
    policy = Policy(spec, Architecture(**usual | architecture), encoder)
    policy.inputs.observe(random_obs(spec, np.random.default_rng(0), 50))
    for name, tensor in (policy.trunk.state_dict() | policy.head.state_dict()).items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if "running_var" in name else -1, 1)
    return policy


def compiled(header, name):
    """The header's function, with the arguments that it has, out of a shared library."""
    (parameters,) = re.findall(rf"{name}_act\((.*)\) {{", header.read_text())
    names = ", ".join(re.findall(r"\*(\w+)", parameters))
    source, library = header.with_suffix(".c"), header.with_suffix(".so")
    twice = f'#include "{header.name}"\n' * 2
    source.write_text(f"{twice}void act({parameters}) {{ {name}_act({names}); }}\n")
    flags = "-O2", "-shared", "-fPIC", "-fstack-protector-all"
    subprocess.run([*STRICT, *flags, source, "-o", library, "-lm"], check=True)
    return lambda *arrays: ctypes.CDLL(library).act(
        *(ctypes.c_void_p(x.ctypes.data) for x in arrays)
    )


@pytest.mark.parametrize(("spec", "architecture"), KINDS.values(), ids=KINDS)
def test_it_acts_as_the_policy_does(tmp_path, spec, architecture):
    policy = policy_of(spec, **architecture)
    write_header(tmp_path / "policy.h", policy)
    act = compiled(tmp_path / "policy.h", "policy")
    batch = likely_observations(policy, np.random.default_rng(1), 200)
    batch[next(iter(spec.keys_of("vector")))][:3] *= 100  # Beyond the normaliser's limit.
    ours = policy.initial_state() if policy.has_memory else None
    theirs, seen = [] if ours is None else [ours.copy()], set()
    for row in range(200):
        obs = {key: values[row] for key, values in batch.items()}
        mask = obs.pop("action_mask", None)
        expected = policy.act(obs if spec.is_dict else obs["obs"], mask=mask, state=ours)
        if ours is not None:
            expected, ours = expected
        flat = np.concatenate([np.ravel(obs[key]) for key in spec.fields]).astype(np.float32)
        is_discrete = isinstance(spec.actions, DiscreteActions)
        action = np.zeros(spec.actions.width, ctypes.c_long if is_discrete else np.float32)
        act(flat, *([] if mask is None else [mask.astype(np.uint8)]), *theirs, action)
        assert_allclose(action, to_actions(spec, expected, 1, is_single=True)[0], 1e-4, 1e-4)
        assert_allclose(theirs, [] if ours is None else [ours], atol=1e-4)
        if isinstance(spec.actions, BoxActions):
            assert ((spec.actions.low <= action) & (action <= spec.actions.high)).all()
        seen.add(action.tobytes())
    assert len(seen) > 2


def test_two_trained_policies_share_a_program_that_calls_only_libm(train, tmp_path):
    runs = train("ppo", "CartPole-v1", steps=100), train("sac", "Pendulum-v1", steps=10, hidden=[8])
    for run, name in zip(runs, ("Cart Pole.h", "2nd.h"), strict=True):
        assert main(["export", str(run.path), "--out", str(tmp_path / name)]) == 0
    (tmp_path / "both.c").write_text(
        '#include "Cart Pole.h"\n#include "2nd.h"\n'
        "void both(const float obs[CART_POLE_OBS_SIZE], long *push, float *torque) {\n"
        "  cart_pole_act(obs, push);\n  policy_2nd_act(obs, torque);\n}\n"
    )
    subprocess.run([*STRICT, "-fno-stack-protector", "-c", "both.c"], cwd=tmp_path, check=True)
    needed = subprocess.check_output(["nm", "-uj", tmp_path / "both.o"], text=True).split()
    assert set(needed) <= {"tanhf", "fminf", "fmaxf", "_GLOBAL_OFFSET_TABLE_"}


@pytest.mark.parametrize(
    ("spec", "more", "message"),
    [
        (spec_of(MASKED, eye=IMAGE), {}, "the image 'eye'"),
        (spec_of(MASKED), {"encoder": nn.Linear(3, 4)}, "your own encoder, Linear"),
        (
            spec_of(MASKED, state=vector(1), goods=vector(5, 2)),
            {"head": "q", "candidates": "goods"},
            "the candidates 'goods'",
        ),
        (spec_of(replace(MASKED, starts=(2**24,))), {}, "discrete values beyond"),
    ],
)
def test_an_unsupported_network_is_refused_by_name(tmp_path, spec, more, message):
    with pytest.raises(UsageError, match=message):
        write_header(tmp_path / "policy.h", policy_of(spec, **more))
    assert not list(tmp_path.iterdir())
