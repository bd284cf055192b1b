import pytest
from batched_envs import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    """The probe's factory in each convention."""
    if request.param == "sb3":
        pytest.importorskip("stable_baselines3")
    return KINDS[request.param]
