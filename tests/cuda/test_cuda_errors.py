import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from device_batches import on_host
from replay_model import count_up, step

from fastrl import UsageError
from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from fastrl.cuda import missing


def masses(buffer):
    """Of the drawable transitions, relative to the smallest."""
    batch = on_host(buffer.sample(200, beta=1))
    return (1 / batch.weight[np.unique(batch.id, return_index=True)[1]]).round(3).tolist()


@pytest.fixture
def buffer(device):
    """Ids 0 to 3 are drawable, and 4 is pending."""
    return count_up(PrioritizedReplayBuffer(8, n_step=2, alpha=2, eps=0, device=device, seed=0), 5)


def test_the_last_of_many_duplicates_wins(buffer):
    for last in (2, 3, 4, 5):
        buffer.update_priorities([2] * 300, [9] * 299 + [last])
        assert masses(buffer) == [1, 1, last**2, 1]


@pytest.mark.parametrize(
    ("id_", "priority", "message"),
    [
        (1, np.nan, r"priorities\[1\] is nan"),
        (1, np.inf, r"priorities\[1\] is inf"),
        (1, -1, r"priorities\[1\] is -1"),
        (1, 1e30, r"priorities\[1\] is 1e\+30, which overflows"),
        (-1, 1, r"ids\[1\] is -1; expected an id from sample"),
        (-(2**63), 1, r"ids\[1\] is -9223372036854775808"),
        (5, 1, r"ids\[1\] is 5; expected"),
        (4, 1, r"ids\[1\] is 4, whose n-step window is not complete"),
    ],
)
def test_a_bad_update_writes_nothing_and_is_raised_once(buffer, id_, priority, message):
    buffer.update_priorities([0, id_, 2, 3], [5, priority, 7, np.nan])
    buffer.update_priorities([-7], [1])  # A later fault does not hide the first.
    assert masses(buffer) == [1, 1, 1, 1]
    with pytest.raises(ValueError, match=message):
        buffer.check()
    buffer.check()
    count_up(buffer, 3, start=5)  # They get the largest priority, which is still 1.
    buffer.update_priorities([0, 2], [2, 3])
    assert masses(buffer) == [4, 1, 9, 1, 1, 1, 1]


def test_the_third_add_after_a_fault_raises_it_and_stores_nothing(buffer):
    buffer.update_priorities([0], [np.nan])
    count_up(buffer, 2, start=5)
    with pytest.raises(ValueError, match=r"priorities\[0\] is nan"):
        count_up(buffer, 1, start=7)
    assert len(buffer) == 7
    count_up(buffer, 4, start=7)


def test_a_draw_that_cannot_be_made_leaves_the_batch_alone(device, buffer):
    batch = buffer.sample(8)
    before = batch.id.tolist(), batch.weight.tolist()
    buffer.update_priorities([0], [9])
    buffer.sample(8, beta=torch.full((), 1.5, device=device.place), out=batch)
    with pytest.raises(ValueError, match=r"beta is 1\.5"):
        buffer.check()
    buffer.update_priorities(range(4), [0] * 4)
    buffer.sample(8, out=batch)
    with pytest.raises(ValueError, match="every priority is zero"):
        buffer.check()
    assert (batch.id.tolist(), batch.weight.tolist()) == before


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("obs", lambda tensor: tensor[:3], r"out.obs is a torch.int64 tensor of shape \(3,\)"),
        ("reward", lambda tensor: tensor.double(), "out.reward is a torch.float64"),
        ("id", lambda tensor: tensor.repeat(2)[::2], "out.id is a non-contiguous"),
        ("weight", lambda tensor: tensor.to("meta"), "out.weight is .* on meta"),
        ("action", lambda tensor: tensor.cpu().numpy(), "out.action is a ndarray"),
        ("extras", lambda _: {"x": 1}, r"out.extras must be a dict with the keys \[\]"),
    ],
)
def test_an_unusable_out_is_named(buffer, name, spoil, message):
    batch = buffer.sample(4)
    setattr(batch, name, spoil(getattr(batch, name)))
    with pytest.raises(ValueError, match=message):
        buffer.sample(4, out=batch)


def test_priorities_may_be_any_real_tensor_of_the_right_size(device, buffer):
    ids = torch.arange(4, dtype=torch.int32, device=device.place)
    column = torch.arange(1, 9, device=device.place).bfloat16().requires_grad_()[::2, None]
    buffer.update_priorities(ids, column)
    buffer.update_priorities([], [])
    assert masses(buffer) == [1, 9, 25, 49]
    with pytest.raises(ValueError, match=r"priorities has shape \(3, 1\); expected \(4,\)"):
        buffer.update_priorities(ids, column[:3])
    with pytest.raises(TypeError, match="ids has dtype float32"):
        buffer.update_priorities(ids.float(), column)
    with pytest.raises(ValueError, match=r"beta is a torch\.float64 tensor"):
        buffer.sample(4, beta=torch.ones((), dtype=torch.float64, device=device.place))


def test_what_tensors_cannot_hold_is_refused(device):
    with pytest.raises(TypeError, match="obs has dtype <U1, which tensors cannot hold"):
        ReplayBuffer(4, device=device).add(**step("a", "b"))


def test_hindsight_says_why_it_stays_on_the_cpu():
    with pytest.raises(ValueError, match="rewards come from a NumPy function"):
        HindsightReplayBuffer(8, reward_fn=np.subtract, device="cuda")


@pytest.mark.parametrize(
    ("built", "torch_cuda", "gpu", "expected"),
    [
        (True, "13.0", True, []),
        (False, "13.0", True, ["without the CUDA toolkit"]),
        (True, "13.0", False, ["no GPU was found"]),
        (False, None, False, ["without the CUDA toolkit", "has no CUDA support"]),
    ],
)
def test_asking_for_cuda_says_what_is_missing(monkeypatch, built, torch_cuda, gpu, expected):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: built or None)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert len(missing()) == len(expected)
    if expected:
        with pytest.raises(UsageError, match=".*".join(expected)):
            ReplayBuffer(8, device="cuda")


@pytest.mark.parametrize("name", ["mps", "cuda:", "cuda:-1", 0, None])
def test_other_devices_are_refused(name):
    with pytest.raises(UsageError, match="expected 'cpu', 'cuda' or 'cuda:N'"):
        ReplayBuffer(8, device=name)


def test_the_cpu_paths_load_neither_torch_nor_the_kernels(tmp_path):
    code = (
        "import sys, fastrl.buffers, fastrl.returns; fastrl.buffers.ReplayBuffer(1).check();"
        "assert not {'torch', 'fastrl._cuda'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
