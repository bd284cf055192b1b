import secrets
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from inline_ray import InlineRay
from ray_nodes import Cluster


@pytest.fixture
def ray(monkeypatch):
    """Workers run inside this process."""
    inline = InlineRay()
    connection = SimpleNamespace(ray=inline, is_alive=True, check=lambda: None)
    monkeypatch.setattr("fastrl.distributed.briefing.connected", lambda *_: nullcontext(connection))
    return inline


@pytest.fixture(scope="session")
def private_ray():
    """Ray's files and token stay apart from the user's. Its sockets need a short path."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


@pytest.fixture(scope="module")
def cluster(private_ray):
    cluster = Cluster()
    try:
        cluster.add_node()
        cluster.add_node()
        yield cluster
    finally:
        while cluster.nodes:
            cluster.remove_node()
