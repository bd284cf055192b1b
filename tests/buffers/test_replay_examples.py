import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "needs"), [("replay_dqn.py", "gymnasium"), ("replay_sb3.py", "stable_baselines3")]
)
def test_the_example_trains(script, needs):
    pytest.importorskip(needs)
    command = [sys.executable, EXAMPLES / script, "--quick"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "mean return" in output
