"""`compile_step` in scripts as users write them, beside the same scripts run eagerly."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from fastrl import UsageError
from fastrl.extend import compile_step

OPTIMIZERS = {
    "adam": lambda weights: optim.Adam(weights, 0.01, eps=1e-4),
    "adamw": lambda weights: optim.AdamW(weights, 0.01, eps=1e-4, amsgrad=True),
    "sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.1),
    "rmsprop": lambda weights: optim.RMSprop(weights, 0.01, eps=1e-4),
}


def train(wrap, optimizer, between):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.SiLU(), nn.Linear(9, 1))
    optimizer = OPTIMIZERS[optimizer](network.parameters())

    @wrap
    def step(batch, *, target):
        loss = nn.functional.mse_loss(network(batch["x"]), target)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        return {"loss": loss.detach(), "norm": norm}

    results = []
    for number, rows in enumerate([8, 8, 8, 5, 8, 5, 8, 8]):
        results.append(step({"x": torch.randn(rows, 3)}, target=torch.randn(rows, 1)))
        between(number, network, optimizer)
    return results, network.state_dict(), optimizer.state_dict()["state"], repr(optimizer)


def anneal(number, network, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.8


def change_settings(number, network, optimizer):
    network.train(number % 3 > 0)
    optimizer.param_groups[0]["weight_decay"] = 0.2 * (number > 4)


def reload(number, network, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize("between", [anneal, change_settings, reload])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_training_step_agrees_with_eager(optimizer, between):
    *compiled, ours = train(compile_step, optimizer, between)
    *eager, theirs = train(lambda step: step, optimizer, between)
    assert_close(compiled, eager, rtol=1e-3, atol=1e-4)
    assert ours == theirs


def test_python_runs_only_while_a_step_is_recorded_and_arrays_become_tensors():
    calls = []

    @compile_step
    def scale(x, factor):
        """Scales."""
        calls.append(factor)
        return x * factor

    results = [scale(np.arange(3.0)[::-1] + n, 2) for n in range(5)] + [scale(np.ones(3), 3)]
    assert [each[0].item() for each in results] == [4, 6, 8, 10, 12, 3]
    assert calls == [2, 2, 3]
    assert scale.__doc__ == "Scales."
    assert "scale: " in scale.report()


def test_an_argument_that_the_step_changes_and_a_tensor_that_it_keeps_are_updated():
    kept, count = {}, torch.zeros(1)

    @compile_step
    def step(x):
        kept["twice"] = x.add_(1) * 2

    for _ in range(4):
        step(count)
    assert (count.item(), kept["twice"].item()) == (4, 8)


def test_a_step_may_set_the_mode_that_its_caller_changes():
    layer = nn.BatchNorm1d(2)
    step = compile_step(lambda x: layer.train()(x).sum())
    for _ in range(50):
        layer.eval()
        step(torch.randn(4, 2))
    assert layer.num_batches_tracked == 50


@pytest.mark.parametrize(
    ("step", "argument", "message"),
    [
        (lambda x: x.sum().item(), torch.ones(2), "depend on a tensor's values"),
        # Validation is asked for, since any torch.compile turns its default off for the process.
        (
            lambda x: torch.distributions.Normal(x, x, validate_args=True).sample(),
            torch.ones(2),
            "validate_args=False",
        ),
        (lambda x: x + 1, torch.ones(2, requires_grad=True), "cannot require gradients"),
        (lambda x: x + 1, torch.ones(2, device="meta"), "on meta, not cpu"),
        (lambda x: x, object(), "not object"),
        (lambda x: torch.distributions.Normal(x, 1, False), torch.ones(2), "returns a Normal"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(step, argument, message):
    compiled = compile_step(step)
    with pytest.raises(UsageError, match=message):
        [compiled(argument) for _ in range(2)]


def test_a_number_that_keeps_changing_is_refused():
    step = compile_step(lambda x, factor: x * factor)
    with pytest.raises(UsageError, match="as tensors"):
        [step(torch.ones(1), n / 7) for n in range(100)]


def test_the_example_learns():
    script = Path(__file__).parents[2] / "examples" / "one_file_ppo.py"
    command = [sys.executable, script, "--steps", "40000"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert float(output.split("mean return")[-1]) > 100
