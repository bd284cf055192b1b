import secrets
import tempfile

import pytest
from inline_ray import run_workers_inline
from ray_nodes import Cluster


@pytest.fixture
def ray(monkeypatch):
    """Workers run inside this process."""
    return run_workers_inline(monkeypatch)


@pytest.fixture(scope="session")
def private_ray():
    """Ray's files and token stay apart from the user's. Its sockets need a short path."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")  # Or other tests' memory kills workers.
        patch.setenv("RAY_worker_niceness", "0")  # Or other tests leave workers next to no CPU.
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
