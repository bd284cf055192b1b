import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from replay_model import count_up, step

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer


def test_the_import_loads_no_other_package_than_numpy():
    script = (
        "import sys, numpy.random; before = set(sys.modules); import fastrl.buffers;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(loaded.stdout.split()) - sys.stdlib_module_names - {"numpy"} == {"fastrl"}


def test_steps_may_be_tensors():
    obs = torch.arange(6.0).reshape(3, 2).requires_grad_().T
    buffer = ReplayBuffer(4, num_envs=2, seed=0)
    flags = {"terminated": torch.zeros(2), "truncated": torch.zeros(2, dtype=torch.bool)}
    buffer.add(**step(obs, obs + 1, obs[:, 0].double(), action=obs.half(), **flags))
    batch = buffer.sample(8)
    assert_array_equal(batch.obs, obs.detach().numpy()[batch.id], strict=True)
    assert batch.action.dtype == np.float16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_priorities_may_be_columns_of_tensors_with_grad(dtype):
    buffer = count_up(PrioritizedReplayBuffer(2, alpha=1, eps=0), 2)
    errors = torch.tensor([[-1.0], [3.0]], dtype=dtype, requires_grad=True)
    buffer.update_priorities(torch.arange(2), errors.abs())
    assert buffer.sample(4).id.tolist() == [0, 1, 1, 1]


def test_samples_arrive_as_tensors_and_refill_them():
    buffer, twin = (ReplayBuffer(50, seed=0) for _ in range(2))
    for each in (buffer, twin):
        for t in range(50):
            each.add(**step({"x": t}, {"x": t + 1}))
    batch = buffer.sample(8, to="cpu")
    tensor = batch.obs["x"]
    assert torch.equal(tensor, torch.from_numpy(twin.sample(8).obs["x"]))
    for to in ("cpu", None):
        assert buffer.sample(8, out=batch, to=to) is batch
        assert_array_equal(tensor, twin.sample(8).obs["x"])


def test_samples_can_arrive_on_another_device():
    buffer = count_up(ReplayBuffer(4), 4)
    batch = buffer.sample(8, to="meta")
    assert buffer.sample(8, out=batch).reward.is_meta
    with pytest.raises(
        ValueError, match="out holds a Tensor on meta; expected only tensors on cpu"
    ):
        buffer.sample(8, out=batch, to="cpu")
    with pytest.raises(ValueError, match="to='tensors' is not a torch device"):
        buffer.sample(8, to="tensors")


def test_autograd_notices_a_refill():
    buffer, weight = count_up(ReplayBuffer(4), 4), torch.ones(1, requires_grad=True)
    batch = buffer.sample(8, to="cpu")
    loss = (batch.reward * weight).sum()
    buffer.sample(8, out=batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():  # Its tensors have no version.
        buffer.sample(8, out=buffer.sample(8, to="cpu"))


def test_tensors_that_numpy_cannot_read_are_named():
    buffer = count_up(ReplayBuffer(4), 4)
    for obs in ([torch.zeros(3, requires_grad=True)] * 2, torch.zeros(3).to_sparse()):
        with pytest.raises(ValueError, match="obs is not one array"):
            buffer.add(**step(obs, 0))
    out = buffer.sample(8, to="cpu")
    out.reward = out.reward.bfloat16()
    with pytest.raises(ValueError, match=r"out.reward is a torch.bfloat16 tensor"):
        buffer.sample(8, out=out)


def test_a_field_that_tensors_cannot_hold_is_named():
    buffer = ReplayBuffer(4)
    buffer.add(**step(0, 1, extras={"mission": "go"}))
    with pytest.raises(TypeError, match=r"extras\['mission'\] has dtype <U2"):
        buffer.sample(1, to="cpu")
