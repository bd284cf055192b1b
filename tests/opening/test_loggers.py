"""MLflow's local store and W&B's offline mode. Nothing here leaves the machine."""

import json
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from stored_runs import StopAt, rows_of

import fastrl
from fastrl import UsageError

SHORT = {"steps": 200, "num_envs": 2, "horizon": 10, "log_every": 40}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in os.environ:
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    settings = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


class Adding(fastrl.Callback):
    def on_log(self, run, metrics):
        metrics["my score (€)"] = 7


def wandb_records(path):
    """A log is blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_both_get_one_run_across_a_resume(train, tmp_path, caplog):
    settings = SHORT | {"log_to": ["mlflow", "wandb"], "env_option": {"sutton_barto_reward": True}}
    stopped = train("a2c", "gym:CartPole-v1", callbacks=[StopAt(100), Adding()], **settings)
    run = fastrl.resume(stopped, steps=300)
    assert "failed" not in caplog.text
    losses = [(int(row["env_steps"]), float(row["train/value_loss"])) for row in rows_of(run)]

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        ask = lambda query: store.execute(query).fetchall()  # noqa: E731
        assert ask("select name, status from runs") == [(run.path.name, "FINISHED")]
        parameters, tags = (dict(ask(f"select key, value from {x}")) for x in ("params", "tags"))
        latest = dict(ask("select key, value from latest_metrics"))
        logged = ask("select step, value from metrics where key = 'train/value_loss' order by step")
    assert logged == losses
    assert (parameters["steps"], tags["resumed_with.steps"]) == ("200", "300")
    assert parameters["env_option.sutton_barto_reward"] == "True"
    assert latest["summary/eval_return"] == run.summary["eval_return"]
    assert (latest["my score ___"], tags["summary/status"]) == (7, "finished")

    logs = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in logs for record in wandb_records(path)]
    (only,) = {record.run.run_id for record in records if record.HasField("run")}
    assert (len(logs), only) == (2, (run.path / "wandb.id").read_text())
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [(row["steps"], row["train/value_loss"]) for row in rows] == losses
    assert rows[0]["my score (€)"] == 7
    config = as_dict(item for record in records for item in record.config.update)
    summary = as_dict(item for record in records for item in record.summary.update)
    assert (config["steps"], config["algo"]) == (300, "a2c")
    assert summary["eval_return"] == run.summary["eval_return"]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("raise ConnectionError('the server is down')", "ConnectionError: the server is down"),
        ("import os; os.kill(os.getpid(), 9)", "its process died of a signal"),
        ("import time; time.sleep(600)", "it had not finished"),
    ],
)
def test_a_logger_that_fails_or_hangs_leaves_the_run_alone(
    train, tmp_path, monkeypatch, caplog, library, reason
):
    (tmp_path / "mlflow.py").write_text(library)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in library:
        monkeypatch.setattr("fastrl.runs.loggers.CLOSING_SECONDS", 0.2)
    # More rows than a pipe holds.
    settings = {"steps": 300, "num_envs": 1, "horizon": 1, "log_every": 1, "compile": "auto"}
    run = train("a2c", "CartPole-v1", log_to="mlflow", **settings)
    assert run.summary["status"] == "finished"
    assert caplog.text.count("Logging to mlflow has failed") == 1
    assert reason in caplog.text


def test_seeds_that_start_together_share_a_new_store(tmp_path):
    def start(seed):
        settings = SHORT | {"seed": seed, "out": f"seed-{seed}", "log_to": ["mlflow"]}
        fastrl.train("a2c", "CartPole-v1", **settings)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, range(2)))
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)] * 2


def test_a_logger_that_is_not_installed_is_refused_at_the_start(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[wandb\]'"):
        train("a2c", "CartPole-v1", log_to=["wandb"])
    with pytest.raises(UsageError, match="did you mean mlflow"):
        train("a2c", "CartPole-v1", log_to=["mlflo"])
    assert not list(tmp_path.iterdir())
