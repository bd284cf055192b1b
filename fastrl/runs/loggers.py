"""Passes a run's config, metrics and summary on to MLflow or Weights & Biases.

Each library runs in a process of its own. So it cannot hang or end the run, take its signals, or
draw from the random streams that the envs have been lent.
"""

import json
import logging
import queue
import subprocess
import threading
import tomllib
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from fastrl.config.base import RunConfig
from fastrl.config.settings import value_unless_redeclared
from fastrl.errors import lacking_extra
from fastrl.processes import how_it_ended, start_child
from fastrl.runs.folder import RunFolder
from fastrl.runs.logger_process import FAILURE, serve
from fastrl.runs.run import Callback, Run

CLOSING_SECONDS = 60.0

logger = logging.getLogger(__name__)


def services_of(config: RunConfig) -> list[str]:
    """It raises if the library of one is not installed."""
    services = list(dict.fromkeys(value_unless_redeclared(config, RunConfig, "log_to") or ()))
    for service in services:
        if find_spec(service) is None:
            raise lacking_extra(service, service)
    return services


class ServiceLogger(Callback):
    def __init__(self, service: str) -> None:
        self._service = service
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_failed = False

    def on_start(self, run: Run) -> None:
        self._run, self._output = run, run.path / f"{self._service}.log"
        try:
            stored = tomllib.loads(RunFolder(run.path).config.read_text("utf-8"))
            with self._output.open("wb") as output:
                # Out of the reach of Ctrl-C, so that it is still there for the summary.
                self._process = start_child(
                    serve,
                    start_new_session=True,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                )
        except OSError as error:
            self._warn(str(error))
            return
        threading.Thread(target=self._feed, name="fastrl-logger", daemon=True).start()
        self._send(service=self._service, folder=str(run.path), config=stored)

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        if self._process and self._process.poll() is not None:
            self._warn_of_exit()
        self._send(steps=run.steps, metrics=metrics)

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._send(summary=self._run.summary)
        self._lines.put(b"")
        try:
            if process.wait(CLOSING_SECONDS):
                self._warn_of_exit()
        except subprocess.TimeoutExpired:
            self._warn(f"it had not finished {CLOSING_SECONDS:g} s after the run")
        finally:
            process.kill()
            process.wait()

    def _send(self, **message: Any) -> None:
        if not self._has_failed:
            self._lines.put(json.dumps(message, default=_plain).encode() + b"\n")

    def _feed(self) -> None:
        """In a thread, since a pipe blocks while its reader waits for a server."""
        assert self._process
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._lines.get, b""):
                pipe.write(line)
                pipe.flush()

    def _warn_of_exit(self) -> None:
        assert self._process
        reason = f"its process {how_it_ended(self._process.returncode)}"
        with suppress(OSError):
            _, found, said = self._output.read_text(errors="replace").rpartition(FAILURE)
            reason = said.partition("\n")[0] if found else reason
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning(
                "Logging to %s has failed: %s. The run is not affected, and metrics.csv is whole. "
                "%s has more.",
                *(self._service, reason.rstrip("."), self._output),
            )


def _plain(value: Any) -> Any:
    """For what a callback has added to the metrics, or a date among the env's options."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
