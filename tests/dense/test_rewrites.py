"""Changes to a captured graph, checked without compiling it."""

from collections import Counter

import pytest
import torch
from torch import nn

from fastrl.engine.capture import capture
from fastrl.engine.convolutions import interleave_frames_as_words, use_native_filter_gradients
from fastrl.engine.rewrites import product, use_native_products
from fastrl.engine.widening import widen_dense_layers


def gradient_update(network, inputs, bf16):
    gradient = torch.zeros(sum(p.numel() for p in network.parameters()))

    def update():
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16, cache_enabled=False):
            outputs = network(inputs)
        pieces = torch.autograd.grad(outputs.float().square().sum(), list(network.parameters()))
        gradient.copy_(torch.cat([piece.flatten() for piece in pieces]))

    return update, gradient


def count_calls(graph):
    calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    return Counter(call.__name__.partition(".")[0] for call in calls)


def widened_and_exact(activation, rows):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 19), activation, nn.Linear(19, 7), activation)
    inputs = torch.randn(*rows, 5)
    exact_update, exact = gradient_update(network, inputs, bf16=False)
    exact_update()
    update, gradient = gradient_update(network, inputs, bf16=True)
    captured = capture(update)
    widen_dense_layers(captured.graph)
    captured.graph(*captured.inputs)
    return captured.graph, gradient, exact


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), nn.ELU()])
def test_widening_leaves_all_rounding_to_the_products(activation):
    graph, gradient, exact = widened_and_exact(activation, [9])
    torch.testing.assert_close(gradient, exact)
    use_native_products(graph)
    rounds = [node.args[-1] for node in graph.graph.find_nodes(op="call_function", target=product)]
    assert Counter(rounds) == {True: 5, False: 2}  # Biases' gradients are plain sums.
    assert not count_calls(graph)["_to_copy"]


@pytest.mark.parametrize("rows", [[9], [3, 4]])
@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.Sigmoid()])
def test_widening_keeps_what_it_does_not_know(activation, rows):
    _, gradient, exact = widened_and_exact(activation, rows)
    assert 0 < (gradient - exact).norm() / exact.norm() < 0.03


@pytest.mark.parametrize(
    ("options", "swaps"),
    [
        ({}, 1),
        ({"bias": False, "stride": 2}, 1),
        ({"padding": 1}, 0),
        ({"stride": (1, 2)}, 0),
        ({"dilation": 2}, 0),
        ({"groups": 2}, 0),
        ({"kernel_size": (2, 3)}, 0),
    ],
)
def test_only_plain_convolutions_are_swapped(options, swaps):
    layer = nn.Conv2d(4, 6, **{"kernel_size": 3} | options)
    graph = capture(gradient_update(layer, torch.randn(2, 4, 9, 9), bf16=False)[0]).graph
    use_native_filter_gradients(graph, [torch.float32])
    assert count_calls(graph)["filter_gradient"] == swaps


def test_interleaving_frames_as_words_changes_no_pixel():
    frames = torch.randint(256, (3, 4, 5, 7), dtype=torch.uint8)
    out = torch.zeros_like(frames)
    captured = capture(lambda: out.copy_(frames.contiguous(memory_format=torch.channels_last)))
    interleave_frames_as_words(captured.graph)
    captured.graph(*captured.inputs)
    assert torch.equal(out, frames)
    assert count_calls(captured.graph)["lshift"] == 3
