"""The program that talks to MLflow or Weights & Biases. It reads lines of JSON from loggers.py.

Both libraries take their server, account and project from their own environment variables.
"""

import json
import numbers
import os
import re
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastrl.envs.gym.reader import flat_info
from fastrl.errors import first_line

FAILURE = "fastrl's logger failed: "
_PROJECT = "fastrl"
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
_MLFLOW_VALUE_LENGTH = 500


def serve() -> None:
    try:
        messages = map(json.loads, sys.stdin.buffer)
        first, summary = next(messages), dict[str, Any]()
        kind = MlflowRun if first["service"] == "mlflow" else WandbRun
        run = kind(Path(first["folder"]), first["config"])
        for message in messages:  # If the trainer is killed, they end without a summary.
            if "metrics" in message:
                run.log(message["steps"], _numbers_in(message["metrics"]))
            summary = message.get("summary", summary)
        run.finish(summary)
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"{FAILURE}{type(error).__name__}: {first_line(error)}")


class MlflowRun:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        from mlflow import MlflowClient, entities

        # The seeds of a group start together, and would spoil a new store by each setting it up.
        with FileLock(Path(tempfile.gettempdir(), f"fastrl-mlflow-{os.getuid()}.lock")):
            self._client = client = MlflowClient()
            experiment = self._experiment()
        self._entities, kept = entities, folder / "mlflow.id"
        settings = {_mlflow_name(k): _mlflow_text(x) for k, x in flat_info(config)}
        if kept.is_file():
            self._id = kept.read_text().strip()
            logged = client.get_run(self._id).data.params
            client.update_run(self._id, "RUNNING")
        else:
            self._id, logged = client.create_run(experiment, run_name=_name(folder)).info.run_id, {}
            kept.write_text(self._id)
        new = [entities.Param(name, text) for name, text in settings.items() if name not in logged]
        # MLflow never changes a parameter, and a resumed run may have more steps.
        changed = {name: text for name, text in settings.items() if logged.get(name, text) != text}
        tags = [entities.RunTag(f"resumed_with.{name}", text) for name, text in changed.items()]
        client.log_batch(self._id, params=new, tags=tags)

    def log(self, steps: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        rows = [self._entities.Metric(_mlflow_name(k), x, now, steps) for k, x in metrics.items()]
        self._client.log_batch(self._id, metrics=rows)

    def finish(self, summary: dict[str, Any]) -> None:
        entries = {f"summary/{name}": x for name, x in flat_info(summary) if x is not None}
        figures = _numbers_in(entries)
        self.log(summary.get("steps", 0), figures)
        for name in entries.keys() - figures.keys():
            self._client.set_tag(self._id, _mlflow_name(name), _mlflow_text(entries[name]))
        self._client.set_terminated(
            self._id, _MLFLOW_STATUS.get(summary.get("status", ""), "KILLED")
        )

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


class WandbRun:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        if not (kept := folder / "wandb.id").is_file():
            kept.write_text(uuid.uuid4().hex)
        self._run = wandb.init(
            id=kept.read_text().strip(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", _name(folder)),
            dir=os.environ.get("WANDB_DIR", folder),
        )
        self._run.config.update(config, allow_val_change=True)
        # Its own step may not go back, and a run does if it resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="steps")

    def log(self, steps: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics | {"steps": steps})

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary.get("status") not in ("finished", "stopped")))


def _name(folder: Path) -> str:
    """A seed's or a trial's own says little without that of its group."""
    is_member = re.fullmatch(r"(seed|trial)-\d+", folder.name)
    return f"{folder.parent.name}/{folder.name}" if is_member else folder.name


def _numbers_in(entries: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(x) for name, x in entries.items() if isinstance(x, numbers.Real)}


def _mlflow_name(name: str) -> str:
    """It refuses a whole batch for one name with other characters."""
    return re.sub(r"[^\w. /:-]", "_", name)


def _mlflow_text(value: object) -> str:
    return str(value)[:_MLFLOW_VALUE_LENGTH]
