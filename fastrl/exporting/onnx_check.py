"""Compares an ONNX model, as onnxruntime runs it, with the policy that it was made from."""

import numpy as np
import torch

from fastrl.errors import UsageError, require
from fastrl.nets.distributions import ActionValues, Categorical, Mixed, forbid
from fastrl.nets.inputs import Tensors, as_tensors
from fastrl.nets.policy import Policy
from fastrl.nets.recall import from_state
from fastrl.spec import (
    MASK_KEY,
    SOLE_KEY,
    ActionPart,
    Array,
    BoxActions,
    Observations,
)

BATCH_SIZES = 1, 3, 64
TOLERANCE = 1e-4  # Two runtimes sum within a matmul in different orders.


def state_names(policy: Policy) -> list[str]:
    """Of the input and the output that a policy with memory has, which no key may have too."""
    names = ["state_in", "state_out"] if policy.has_memory else []
    while any(name in policy.spec.fields for name in names):
        names = [f"{name}_" for name in names]
    return names


def narrowed(dtype: str) -> str:
    return "float32" if dtype == "float64" else dtype


def in_float32(obs: Observations) -> Observations:
    return {key: values.astype(narrowed(values.dtype.name)) for key, values in obs.items()}


def require_agreement(model: bytes, policy: Policy, *, float32: bool = False) -> None:
    onnxruntime = require("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Its errors arrive as exceptions too.
    rng = np.random.default_rng(0)
    batches = [likely_observations(policy, rng, rows) for rows in BATCH_SIZES]
    batches = list(map(in_float32, batches)) if float32 else batches
    states: list[Array | None] = [None] * len(batches)
    if policy.has_memory:
        shapes = (policy.initial_state(rows).shape for rows in BATCH_SIZES)
        states = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        answers = [
            session.run(None, obs | dict.fromkeys(state_names(policy)[:1], state))
            for obs, state in zip(batches, states, strict=True)
        ]
    except Exception as error:  # Its own have no other common base.
        raise UsageError(f"onnxruntime cannot run the exported policy: {error}") from error
    spec = policy.spec
    for obs, state, outputs in zip(batches, states, answers, strict=True):
        raw = obs if spec.is_dict else obs[SOLE_KEY]
        acted = policy.act(raw, mask=obs.get(MASK_KEY), state=state)
        if state is not None:
            (acted, after), theirs = acted, outputs.pop()
            if theirs.shape != after.shape or not np.allclose(theirs, after, TOLERANCE, TOLERANCE):
                raise UsageError(
                    "the exported policy acts differently, so it was not written: for a batch of "
                    f"{len(state)}, onnxruntime gives another next state"
                )
        tensors = from_state(
            as_tensors(obs), None if state is None else torch.tensor(state)[:, None]
        )
        for part, found in zip(spec.parts_or_whole(), outputs, strict=True):
            expected = part.of(acted)
            if found.shape != expected.shape:
                difference = f"shape {found.shape} in place of {expected.shape}"
            elif (wrong := ~_agrees(policy, part, tensors, found, expected)).any():
                difference = f"{found[wrong.argmax()]} in place of {expected[wrong.argmax()]}"
            else:
                continue
            raise UsageError(
                f"the exported policy acts differently, so it was not written: for a batch of "
                f"{len(expected)}, onnxruntime gives {difference}"
            )


def likely_observations(policy: Policy, rng: np.random.Generator, rows: int) -> Observations:
    """Numbers lie where the normaliser has seen them; elsewhere it would clip them all alike."""
    spec, normalizer = policy.spec, policy.inputs.normalizer
    obs = spec.zeros(rows)
    values: Array
    for key, field in spec.fields.items():
        shape, dtype = obs[key].shape, obs[key].dtype
        if field.kind == "image" and normalizer is None:
            values = rng.integers(256, size=shape)
        elif key in policy.inputs.code_keys:
            values = rng.integers(len(policy.inputs.code_values), size=shape)
        elif field.kind == "category":
            columns = rng.integers(field.sizes, size=(rows * spec.history, len(field.sizes)))
            values = columns + field.starts
        else:
            values = rng.standard_normal((rows, spec.size_of(key)))
            if normalizer is not None and key in policy.inputs.columns:
                own = policy.inputs.columns[key]
                values = normalizer.mean.numpy()[own] + values / normalizer.scale.numpy()[own]
            if dtype.kind == "b":
                values = values > 0.5
            elif dtype.kind == "f":
                values = values.clip(np.finfo(dtype).min, np.finfo(dtype).max)
            else:
                values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        obs[key][:] = values.reshape(shape)
    if spec.choices and spec.masked:
        obs[MASK_KEY] = rng.random(obs[MASK_KEY].shape) < 0.5
        sizes = np.array(spec.choices.sizes)
        legal = spec.choices.offsets + rng.integers(sizes, size=(rows, len(sizes)))
        np.put_along_axis(obs[MASK_KEY], legal, True, axis=1)
    return obs


def _agrees(policy: Policy, part: ActionPart, obs: Tensors, found: Array, expected: Array) -> Array:
    """bool [N]."""
    actions, rounding = part.actions, found.dtype
    found, expected = (each.reshape(len(each), -1) for each in (found, expected))
    if isinstance(actions, BoxActions):
        found, expected, bounded = found.astype(float), expected.astype(float), actions.bounded()
        unit = np.maximum(1, np.abs(expected).max(axis=0))
        unit[bounded] = np.array(actions.high)[bounded] - np.array(actions.low)[bounded]
        allowed = TOLERANCE * unit + float(np.finfo(rounding).eps) * np.abs(expected)
        return (np.abs(found - expected) <= allowed).all(axis=1)
    is_same = (found == expected).all(axis=1)
    return is_same if is_same.all() else _is_as_good(policy, part, obs, actions.from_env(found))


@torch.no_grad()
def _is_as_good(policy: Policy, part: ActionPart, obs: Tensors, indices: Array) -> Array:
    """Rounding decides between two choices that score the same, and either is right."""
    distribution = policy(obs)
    if isinstance(distribution, Mixed):
        distribution = distribution.choices
    if isinstance(distribution, Categorical):
        choices = distribution.log_probs[part.columns]
    else:
        assert isinstance(distribution, ActionValues)
        choices = [forbid(distribution.values, obs.get(MASK_KEY))]
    is_good = np.ones(len(indices), bool)
    for scores, index in zip(choices, indices.T, strict=True):
        best = scores.amax(1, keepdim=True)
        is_best = (scores >= best - 1e-5 * best.abs().clamp(min=1)).numpy()
        is_good &= (is_best & (np.arange(scores.shape[1]) == index[:, None])).any(axis=1)
    return is_good
