"""Runs that an earlier version stored must go on resuming. Never regenerate these."""

import shutil
from pathlib import Path

import pytest
from learners import weights_of
from stored_runs import rows_of

import fastrl

STORED = Path(__file__).parent / "stored"


class First(fastrl.Callback):
    def on_start(self, run):
        self.steps, self.weights = run.steps, weights_of(run.policy)


@pytest.mark.parametrize("name", ["format-1/ppo", "format-1/dqn", "format-1/sac"])
def test_a_stored_run_goes_on(name, tmp_path, caplog):
    folder, first = shutil.copytree(STORED / name, tmp_path / "run"), First()
    before = rows_of(folder)
    run = fastrl.resume(folder, steps=128, callbacks=[first])
    assert first.steps == int(before[-1]["env_steps"])
    assert first.weights.equal(weights_of(fastrl.load_policy(STORED / name)))
    assert (run.summary["status"], rows_of(run)[: len(before)]) == ("finished", before)
    if run.env == "FrozenLake-v1":  # Pendulum's sines may round otherwise on another machine.
        assert "fresh episodes" not in caplog.text
