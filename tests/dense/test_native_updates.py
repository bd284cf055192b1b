"""The native product and its host, inside compiled updates."""

import copy
import sys
import threading
from collections import Counter

import pytest
import torch
from torch import nn

from fastrl.engine import Compiler
from fastrl.engine.capture import capture
from fastrl.training.threads import torch_threads

ROWS = 301
DENORMAL = 1e-40


class Gradients:
    """Odd sizes and every activation. The middle layers are large enough to be shared out."""

    def __init__(self):
        torch.manual_seed(0)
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
def compiled(caplog):
    with torch_threads(2):
        model = Gradients()
        yield model, Compiler("aot")(model.update)
    assert not any("slower" in record.message for record in caplog.get_records("setup"))


@pytest.mark.usefixtures("each_variant")
def test_outputs_and_gradients_agree_with_torch_and_repeat(compiled):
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
    with pytest.raises(RuntimeError, match="out of bounds"):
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


def test_activations_and_their_derivatives_are_fused():
    from fastrl.engine.rewrites import use_native_products

    module = capture(Gradients().update).graph
    use_native_products(module)
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    counts = Counter(call.__name__.partition(".")[0] for call in calls)
    assert not {"mm", "addmm", "sum", "tanh", "relu", "tanh_backward"} & set(counts)
    assert counts["elu"] == counts["elu_backward"] == 1  # The kernel knows only alpha = 1.


def test_torchs_kernels_stand_in_when_the_swap_fails(caplog, monkeypatch, tmp_path):
    def fail(*arguments):
        raise AttributeError("torch has moved something")

    monkeypatch.setenv("FASTRL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fastrl.engine.inductor._register_lowerings", fail)
    state = torch.eye(2) * 2
    for _ in range(2):
        Compiler("aot")(lambda: state.copy_(state @ state))()
    assert state.tolist() == [[16, 0], [0, 16]]
    assert caplog.text.count("torch's slower dense layers") == 1
