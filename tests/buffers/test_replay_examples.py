import re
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


def test_the_code_in_the_docs_runs():
    page = (EXAMPLES.parent / "docs" / "buffers.md").read_text()
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert 700 < len(names["buffer"]) < 800  # 8 envs of 100 steps, less their reset rows.
