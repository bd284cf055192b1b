import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from learners import CATEGORY, IMAGE, continuous, discrete, random_obs, set_layer, spec_of, vector
from numpy.testing import assert_allclose
from torch import nn

import fastrl
from fastrl import UsageError
from fastrl.cli import main
from fastrl.exporting.onnx_check import require_agreement
from fastrl.exporting.onnx_file import write_onnx
from fastrl.nets.architecture import Architecture
from fastrl.nets.policy import Policy
from fastrl.spec import BoxActions, DiscreteActions, FieldSpec

INF = float("inf")
GREY = FieldSpec(kind="image", shape=(36, 36), dtype="uint8")
PLANES = FieldSpec(kind="image", shape=(2, 36, 40), dtype="uint8")
ONE_OF_FIVE = FieldSpec(kind="category", shape=(), dtype="int64", sizes=(5,), starts=(-2,))


def policy_of(spec, head, encoder=None, **architecture):
    torch.manual_seed(0)
    usual = {"head": head, "hidden": (8,), "activation": "tanh", "normalize_obs": True}
    policy = Policy(spec, Architecture(**usual | architecture), encoder)
    policy.inputs.observe(random_obs(spec, np.random.default_rng(0), 50))
    with torch.no_grad():
        policy.head.output.weight *= 10  # So that actions vary, and reach their bounds.
    return policy


def act_in_onnxruntime(path, obs):
    return onnxruntime.InferenceSession(path.read_bytes()).run(None, obs)[0]


class DictEncoder(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.GELU())

    def forward(self, obs):
        return self.layers(obs["used"])


KINDS = {
    "masked MultiDiscrete from images, categories and history": lambda: policy_of(
        spec_of(
            DiscreteActions(shape=(2, 1), dtype="uint16", sizes=(3, 4), starts=(0, 7), masked=True),
            history=2,
            **{"eye.left": IMAGE, "grey": GREY, "planes": PLANES, "kind": CATEGORY},
            one=ONE_OF_FIVE,
            count=vector(dtype="int16"),
            flags=vector(2, dtype="bool"),
        ),
        "categorical",
        activation="relu",
    ),
    "dueling over candidates, Discrete with a start": lambda: policy_of(
        spec_of(
            replace(discrete(4, masked=True), starts=(-1,)),
            history=2,
            offers=vector(4, 2),
            state=vector(2, dtype="float64"),
        ),
        "q",
        dueling=True,
        candidates="offers",
        activation="elu",
    ),
    "MultiBinary, from keys that the graph uses too": lambda: policy_of(
        spec_of(
            DiscreteActions(shape=(3,), dtype="int8", sizes=(2,) * 3, starts=(0,) * 3),
            **{"action": vector(2), "linear": vector(1), "offset": vector(1), "é [x]": vector()},
        ),
        "categorical",
        normalize_obs=False,
    ),
    "partly unbounded matrix, through an encoder": lambda: policy_of(
        spec_of(
            BoxActions(
                shape=(2, 2), dtype="float64", low=(-INF, 0, 5, -1), high=(INF, INF, 5.5, 1)
            ),
            used=vector(3),
            ignored=vector(2, dtype="float16"),
        ),
        "gaussian",
        DictEncoder,
    ),
    "one squashed half-precision number": lambda: policy_of(
        spec_of(replace(continuous(1, -3.0, 5.0, "float16"), shape=())), "squashed_gaussian"
    ),
    "noisy, dueling atoms": lambda: policy_of(
        spec_of(discrete(5, masked=True), state=vector(3)),
        "atoms",
        **{"atoms": 7, "min_return": -1, "max_return": 1, "noisy": True, "dueling": True},
    ),
    "epsilon-greedy after a normalised CNN": lambda: policy_of(
        spec_of(discrete(5, masked=True), view=PLANES),
        "epsilon_greedy",
        norm="layer",
        cnn_norm=True,
    ),
    "scale-free layers": lambda: policy_of(
        spec_of(continuous(2)), "squashed_gaussian", norm="batch", scale_free=True
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_policy_acts_the_same_in_onnxruntime(kind, tmp_path, capfd):
    policy, path = KINDS[kind](), tmp_path / "policy.onnx"
    write_onnx(path, policy)
    assert capfd.readouterr() == ("", "")
    for rows in 1, 2, 41:
        obs = random_obs(policy.spec, np.random.default_rng(rows), rows)
        expected = policy.act(obs if policy.spec.is_dict else obs["obs"])
        tolerance = 1e-3 if expected.dtype == np.float16 else 1e-5
        found = act_in_onnxruntime(path, obs)
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert len(np.unique(expected, axis=0)) > 2

    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert [each.name for each in model.graph.input] == list(obs)
    assert [each.name for each in model.graph.output] == [
        "action_" if "action" in obs else "action"
    ]
    (entry,) = (each.value for each in model.metadata_props if each.key == "fastrl")
    spec = json.loads(entry, parse_constant=pytest.fail)["spec"]
    assert (list(spec["fields"]), spec["history"]) == ([*policy.spec.fields], policy.spec.history)
    assert b"standalone.py" not in path.read_bytes()


def test_normalising_and_rescaling_are_inside_and_the_check_misses_neither(tmp_path):
    def policy(low=2.0, seen=(8.0, 12.0)):
        made = policy_of(spec_of(continuous(1, low, 10.0), vector(1)), "deterministic", hidden=())
        made.inputs.normalizer.moments.zero_()
        made.inputs.observe({"obs": np.tile(seen, 500)[:, None]})
        set_layer(made.head.output, 0.25, 0)
        return made

    write_onnx(path := tmp_path / "policy.onnx", policy())
    for rows in 1, 3:
        found = act_in_onnxruntime(path, {"obs": np.full((rows, 1), 14, np.float32)})
        assert_allclose(found, [[7.8485]] * rows, atol=1e-4)
    for other in policy(low=2.01), policy(seen=(8.0, 12.1)):
        with pytest.raises(UsageError, match="acts differently"):
            require_agreement(path.read_bytes(), other)


def test_command_exports_a_run_and_the_check_tells_a_tie_from_a_fault(train, tmp_path, capsys):
    run = train("dqn", "gym:CartPole-v1", steps=20, hidden=[8], out=tmp_path / "[bold] é")
    path = run.path / "[red] é.onnx"
    assert main(["export", str(run.path), "--out", str(path)]) == 0
    assert str(path) in capsys.readouterr().out

    policy = fastrl.load_policy(run.path)
    require_agreement(path.read_bytes(), policy)
    with torch.no_grad():
        for weights in policy.head.output.parameters():
            weights.neg_()
        with pytest.raises(UsageError, match="acts differently"):
            require_agreement(path.read_bytes(), policy)
        for weights in policy.head.output.parameters():
            weights.zero_()
        policy.head.output.bias[1] = 1e-7
        require_agreement(path.read_bytes(), policy)

    for flags, message in [
        (["--out", tmp_path], "is a folder"),
        (["--out", tmp_path / "no" / "p.onnx"], "there is no folder"),
        (["--out", path, "--checkpoint", "best"], "there is no checkpoint"),
    ]:
        assert main(["export", str(run.path), *map(str, flags)]) == 2
        assert message in capsys.readouterr().err


class Branching(nn.Module):
    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


class Noisy(nn.Module):
    def forward(self, obs):
        return obs + torch.rand_like(obs)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(Branching(), "cannot turn this policy"), (Noisy(), "acts differently")],
)
def test_failed_export_keeps_the_old_file(encoder, message, tmp_path, capfd):
    (path := tmp_path / "policy.onnx").write_text("old")
    with pytest.raises(UsageError, match=message):
        write_onnx(path, policy_of(spec_of(continuous(2)), "gaussian", encoder))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    assert capfd.readouterr() == ("", "")


def test_float32_leaves_no_float64_in_the_file_and_keeps_within_the_bounds(tmp_path):
    actions = BoxActions(shape=(2,), dtype="float64", low=(-0.1, -INF), high=(0.1, INF))
    policy = policy_of(spec_of(actions, vector(3, dtype="float64")), "gaussian")
    write_onnx(tmp_path / "policy.onnx", policy, float32=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "policy.onnx")).graph
    types = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output, *graph.value_info)}
    assert onnx.TensorProto.DOUBLE not in types | {x.data_type for x in graph.initializer}
    obs = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    found = act_in_onnxruntime(tmp_path / "policy.onnx", {"obs": obs})
    assert_allclose(found, policy.act(obs), atol=1e-5)
    assert 0.0999 < float(abs(found[:, 0]).max()) <= 0.1


def test_float32_refuses_an_encoder_that_computes_in_float64(tmp_path):
    class Wide(nn.Module):
        def forward(self, obs):
            return obs.double().sin().float()

    with pytest.raises(UsageError, match="computes in float64"):
        write_onnx(tmp_path / "p.onnx", policy_of(spec_of(discrete(2)), "q", Wide()), float32=True)
