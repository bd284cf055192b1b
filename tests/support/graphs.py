"""A compiler for tests that would otherwise wait for the real one."""

from functools import partial

from fastrl.engine.capture import capture


def run_the_graph(update):
    captured = capture(update)
    return partial(captured.graph, *captured.inputs)
