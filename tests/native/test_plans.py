"""What a plan promises besides its results: threads, errors, memory and its report."""

import copy
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fastrl.engine import Compiler, internals
from fastrl.engine.capture import CaptureError, capture
from fastrl.engine.native.lowering import lower
from fastrl.engine.native.plan import Plan
from fastrl.engine.native.simplify import simplify
from fastrl.errors import UsageError

ROWS = 301
DENORMAL = 1e-40


class Gradients:
    """Odd sizes and every activation. The middle layers are large enough to be shared out."""

    def __init__(self):
        self.network = nn.Sequential(
            *(nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 45), nn.ELU()),
            *(nn.Linear(45, 19), nn.ReLU(), nn.Linear(19, 9, bias=False), nn.ELU(alpha=0.5)),
            nn.Linear(9, 1),
        )
        self.inputs, self.rows = torch.randn(ROWS, 5), torch.randperm(ROWS)
        self.outputs = torch.zeros(ROWS, 1)
        self.gradient = torch.zeros(sum(p.numel() for p in self.network.parameters()))
        self.tiny = torch.ones(50_000)

    def update(self):
        outputs = self.network(self.inputs.index_select(0, self.rows))
        pieces = torch.autograd.grad(outputs.square().mean(), list(self.network.parameters()))
        self.outputs.copy_(outputs.detach())
        self.gradient.copy_(torch.cat([piece.flatten() for piece in pieces]))
        self.tiny.mul_(0.5)


@pytest.fixture
def compiled(shared_eagerly):
    model = Gradients()
    return model, Compiler("native")(model.update)


def test_outputs_and_gradients_agree_with_torch_and_repeat(each_variant, compiled):
    model, update = compiled
    eager = copy.deepcopy(model)
    eager.update()
    update()
    torch.testing.assert_close(model.outputs, eager.outputs, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(model.gradient, eager.gradient, rtol=1e-4, atol=1e-7)
    first = model.gradient.clone()
    update()
    assert torch.equal(model.gradient, first)


def test_denormals_are_flushed_only_during_the_update(compiled):
    model, update = compiled
    model.tiny.fill_(DENORMAL)
    update()
    assert not model.tiny.any()
    assert (torch.full((200_000,), DENORMAL) * 0.5).view(torch.int32).all()


def test_other_threads_run_during_the_update(compiled):
    _, update = compiled
    go, ran = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The GIL now changes hands only when it is released.
    try:
        thread.start()
        go.set()
        assert any(update() or ran.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_an_error_in_the_update_is_raised(compiled):
    model, update = compiled
    model.rows[3] = ROWS
    with pytest.raises(IndexError, match="out of bounds"):
        update()
    model.rows[3] = 0
    update()
    assert model.gradient.any()


def test_a_tensor_may_move_between_calls(compiled):
    model, update = compiled
    update()
    model.tiny.share_memory_()
    update()
    assert (model.tiny == 0.25).all()


def test_a_parameter_may_be_given_other_memory(compiled):
    model, update = compiled
    update()
    model.network[-1].weight.data = torch.zeros(1, 9)
    update()
    assert (model.outputs == model.network[-1].bias).all()


def test_activations_and_their_derivatives_are_fused():
    _, instructions = simplify(lower(capture(Gradients().update).calls, threads=1))
    fused = Counter((each.activation, each.is_backward) for each in instructions)
    assert all(fused[name, back] == 1 for name in ("tanh", "relu", "elu") for back in (False, True))
    assert not {"tanh", "relu", "tanh_backward"} & {each.kernel for each in instructions}


def test_temporaries_share_memory_and_long_chains_need_none():
    state = torch.ones(500, 500)

    def step():
        x = state
        for _ in range(20):
            x = ((x @ state) * 0.5 + 1).sqrt()
        state.copy_(x)

    (megabytes,) = re.findall(r"([\d.]+) MB", Plan(step, "step").report())
    assert float(megabytes) == 2  # Of the 80 that the step allocates.


def test_the_report_names_what_torch_does_and_changes_nothing(caplog):
    state = torch.ones(4, 4)
    with caplog.at_level(logging.DEBUG, "fastrl"):
        before = torch.get_rng_state()
        plan = Plan(lambda: state.add_(state.sort()[0] @ torch.randn(4, 4)), "Sorting")
        plan.report()
        assert (state == 1).all()
        assert torch.equal(torch.get_rng_state(), before)
        plan()
    assert "Sorting: " in caplog.text
    assert "of which 2 call torch" in caplog.text
    assert re.search(r"µs +\d+% +1 x torch  sort", caplog.text)
    assert re.search(r"µs +\d+% +1 x native mm", caplog.text)


def test_two_threads_cannot_be_inside_one_plan(compiled):
    _, update = compiled
    errors = []

    def call_until_refused():
        for _ in range(20_000):
            try:
                errors or update()
            except RuntimeError as error:
                errors.append(error)

    with ThreadPoolExecutor(2) as pool:
        for running in [pool.submit(call_until_refused) for _ in range(2)]:
            running.result()
    assert "two threads at once" in str(errors[0])


def test_a_forked_child_runs_a_shared_plan(compiled):
    model, update = compiled
    update()
    expected = model.gradient.numpy().copy()
    model.gradient.zero_()
    with warnings.catch_warnings(action="ignore"):  # Forking with threads is what is tested.
        child = os.fork()
    if not child:
        signal.alarm(20)
        update()
        os._exit(int((model.gradient.numpy() != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


BAD_INDEXING = {
    "index_select": lambda x, at: x.index_select(0, at),
    "index": lambda x, at: x[at],
    "gather": lambda x, at: x.gather(0, at[:, None]),
    "embedding": lambda x, at: functional.embedding(at, x),
    "scatter": lambda x, at: x.scatter(0, at[:, None], 1.0),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None], x),
    "index_add": lambda x, at: x.index_add(0, at, x),
    "index_put": lambda x, at: x.index_put((at,), x, accumulate=True),
    "take, which is torch's": lambda x, at: x[:, 0].take(at),
}


@pytest.mark.parametrize("name", BAD_INDEXING)
@pytest.mark.parametrize("bad", [600, -601, 2**62, -(2**63)])
def test_a_bad_index_is_an_error(name, bad, shared_eagerly):
    x, at = torch.randn(600, 9), torch.arange(600)
    plan = Plan(lambda: BAD_INDEXING[name](x, at), name, keep_result=True)
    assert bool(plan.fallbacks) == ("torch" in name)
    at[-1] = bad  # In the last thread's share.
    with pytest.raises(IndexError, match=r"out of (bounds|range)"):
        plan()
    at[-1] = 599
    plan()
    assert torch.equal(plan.result, BAD_INDEXING[name](x, at))


def test_two_tensors_over_one_array_are_refused_if_one_is_written():
    array = np.zeros(4, np.float32)
    first, second, out = torch.from_numpy(array[:3]), torch.from_numpy(array[1:]), torch.zeros(3)
    Plan(lambda: out.copy_(first + second), "step")
    with pytest.raises(CaptureError, match="two separate tensors"):
        Plan(lambda: out.copy_(first.add_(1) + second), "step")


def test_a_torch_without_a_private_name_is_named(monkeypatch, caplog):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    internals._intercepting_mode.cache_clear()
    state, compiler = torch.zeros(1), Compiler("auto")
    with pytest.raises(UsageError, match=r"torch .* has no torch.utils._python_dispatch"):
        Compiler("native")(lambda: state.add_(1))
    compiler(lambda: state.add_(1))()
    assert (compiler.mode, state.item()) == ("off", 1)
    assert "has no torch.utils._python_dispatch" in caplog.text


def test_a_kept_tensor_may_move():
    kept, x = {}, torch.ones(100_000)
    plan = Plan(lambda: kept.update(twice=x * 2), "step")
    kept["twice"].share_memory_()
    x += 1
    plan.report()
    plan()
    assert (kept["twice"] == 4).all()


def test_writing_a_few_rows_copies_no_others():
    table, at, rows = torch.zeros(1000, 4), torch.arange(3), torch.ones(3, 4)
    _, instructions = simplify(
        lower(capture(lambda: table.index_put_((at,), rows)).calls, threads=1)
    )
    assert [each.kernel for each in instructions] == ["scatter"]


def test_a_profile_is_logged_once_with_the_first_batch(monkeypatch, caplog):
    monkeypatch.setenv("FASTRL_PROFILE", "1")
    total = torch.zeros(3)
    plan = Plan(lambda: total.add_(1), "The sum")
    assert not caplog.messages
    plan()
    plan()
    assert [message.partition(":")[0] for message in caplog.messages] == ["The sum"]
    assert total.tolist() == [2, 2, 2]
