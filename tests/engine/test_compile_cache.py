import subprocess
import sys

import pytest
import torch
from learners import Rig, discrete, spec_of

from fastrl import UsageError
from fastrl.engine import Compiler
from fastrl.engine.cache import cache_entries
from fastrl.engine.capture import capture


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRL_CACHE_DIR", str(tmp_path / "cache"))


def count_up(mode, times=1):
    state, compiler = torch.zeros(3), Compiler(mode)
    for _ in range(times):
        compiler(lambda: state.add_(1))()
    return state.tolist(), compiler.mode


@pytest.mark.usefixtures("empty_cache")
def test_compiles_once_and_rebuilds_a_damaged_entry(caplog, monkeypatch):
    assert count_up("auto") == count_up("aot") == ([1, 1, 1], "aot")
    assert caplog.text.count("Compiling") == 1

    (entry,) = cache_entries()
    entry.write_bytes(entry.read_bytes()[:5000])
    assert count_up("aot") == ([1, 1, 1], "aot")
    assert caplog.text.count("Compiling") == 2

    monkeypatch.setenv("CXX", "no-such-compiler")
    warm_start = """
import sys, torch
from fastrl.engine import Compiler
state = torch.zeros(3)
Compiler("aot")(lambda: state.add_(1))()
print(state.tolist(), {"torch._dynamo", "torch._inductor"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", warm_start], text=True)
    assert output.strip() == "[1.0, 1.0, 1.0] set()"


@pytest.mark.usefixtures("empty_cache")
def test_without_a_compiler_auto_says_so_once_and_runs_eagerly(caplog, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert count_up("auto", times=2) == ([2, 2, 2], "off")
    assert len(caplog.messages) == 1
    assert "no C++ compiler" in caplog.messages[0]
    for mode in "aot", "jit":
        with pytest.raises(UsageError, match=r"no C\+\+ compiler.*--compile off"):
            count_up(mode)


def test_an_encoder_that_branches_on_values_runs_eagerly(caplog):
    class Branching(torch.nn.Module):
        def forward(self, obs):
            return obs if obs.sum() > 0 else -obs

    compiler = Compiler("auto")
    Rig("a2c", spec_of(discrete(2)), compiler=compiler, encoder=Branching()).update()
    assert compiler.mode == "off"
    assert "depend on a tensor's values" in caplog.text


@pytest.mark.parametrize(
    ("algo", "changes"),
    [
        ("ppo", {"lr": 0.1, "clip": 0.3, "entropy_coef": 0.2, "max_grad_norm": None, "gamma": 0.5}),
        ("dqn", {"lr_schedule": "cosine", "weight_decay": 0.1, "min_return": 0, "n_step": 3}),
    ],
)
def test_hyperparameters_do_not_change_what_is_compiled(algo, changes):
    graphs = []
    for settings in {}, changes:
        Rig(
            algo,
            spec_of(discrete(2)),
            compiler=lambda update: graphs.append(capture(update).describe()),
            **settings,
        )
    assert graphs[0] == graphs[1]
