"""Calls that are captured once and replayed while the buffer changes."""

import pytest
import torch
from device_batches import assert_same_batch, synthetic_steps
from replay_model import count_up
from torch.utils._python_dispatch import TorchDispatchMode

from fastrl.buffers import PrioritizedReplayBuffer
from fastrl.cuda import missing


def test_replays_follow_the_fill_the_stream_beta_and_the_largest_priority(device):
    # Episodes are short, so the frames outgrow the memory that they had at the capture.
    options = {"num_envs": 4, "n_step": 2, "frame_stack": 4, "alpha": 1, "seed": 0}
    there, here = (PrioritizedReplayBuffer(90, device=d, **options) for d in (device, "cpu"))
    steps = synthetic_steps(60, 4, seed=0)
    for keywords in (next(steps), next(steps)):
        there.add(**keywords)
        here.add(**keywords)
    batch, _ = there.sample(32), here.sample(32)
    beta = torch.zeros((), device=device.place)

    def learn():
        there.sample(32, beta=beta, out=batch)
        there.update_priorities(batch.id, batch.reward)

    replay = device.capture(learn)
    for number, keywords in enumerate(steps):
        keywords["reward"] *= number
        there.add(**keywords)
        here.add(**keywords)
        beta.fill_(number / 64)
        replay()
        expected = here.sample(32, beta=number / 64)
        assert_same_batch(batch, expected)
        here.update_priorities(expected.id, batch.reward)
    there.check()


def test_capturable_calls_ask_nothing_of_torch(device):
    """So they neither allocate nor wait."""

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise AssertionError(f"{function} was called")

    buffer = count_up(PrioritizedReplayBuffer(8, device=device), 5)
    batch, beta = buffer.sample(4), torch.ones((), device=device.place)
    with Refusing():
        buffer.sample(4, beta=beta, out=batch)
        buffer.update_priorities(batch.id, batch.reward)


def test_what_needs_the_host_refuses_to_be_captured(device):
    buffer = count_up(PrioritizedReplayBuffer(8, device=device), 5)
    batch = buffer.sample(2)

    def work():
        buffer.sample(2, out=batch)
        for call in (lambda: count_up(buffer, 1), buffer.end_episodes, buffer.check):
            with pytest.raises(RuntimeError, match="call it between replays"):
                call()
        with pytest.raises(ValueError, match="priorities is a list; a CUDA graph needs a tensor"):
            buffer.update_priorities(batch.id, [1, 2])

    device.capture(work)
    assert len(buffer) == 5


@pytest.mark.cuda
@pytest.mark.skipif(bool(missing()), reason=", and ".join(missing()))
def test_one_graph_holds_the_sample_torch_operations_and_the_write_back():
    options = {"alpha": 1, "eps": 0, "seed": 0}
    there, here = (PrioritizedReplayBuffer(64, device=d, **options) for d in ("cuda", "cpu"))
    batch, _ = count_up(there, 9).sample(16), count_up(here, 9).sample(16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        there.sample(16, out=batch)
        there.update_priorities(batch.id, (batch.reward - 5).abs() + 1)
    for t in range(9, 90):
        count_up(there, 1, t)
        graph.replay()
        expected = count_up(here, 1, t).sample(16)
        here.update_priorities(expected.id, abs(expected.reward - 5) + 1)
    assert_same_batch(batch, expected)
