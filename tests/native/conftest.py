import math

import pytest
import torch

from fastrl.torch_state import torch_threads


@pytest.fixture(autouse=True)
def two_threads_and_a_seed():
    with torch_threads(2), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def shared_eagerly(monkeypatch):
    """Cuts even small work into parts for several threads."""
    monkeypatch.setattr("fastrl.engine.native.loops._LEAST_WORK_PER_THREAD", 500)
    monkeypatch.setattr("fastrl.engine.native.loops._LEAST_SHARED_PLAN", 0)
    monkeypatch.setattr("fastrl.engine.native.values._LEAST_SHARED_REDUCTION", 16)


@pytest.fixture
def forked_eagerly(monkeypatch):
    """Gives even the shortest branches to threads of their own."""
    for name, value in {"_LEAST_BRANCH": 1, "_HAND_OVER": 0, "_SHARING_COST": math.inf}.items():
        monkeypatch.setattr(f"fastrl.engine.native.branches.{name}", value)
