"""Writes each row of metrics to metrics.csv and to TensorBoard."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Mapping

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter

from fastrl.files import written_whole
from fastrl.runs.folder import RunFolder


class MetricsLog:
    saved = ("rows",)

    def __init__(self, folder: RunFolder) -> None:
        self.rows = 0
        self._path = folder.metrics
        self._columns: list[str] = []
        self._events = FileWriter(str(folder.path.resolve()), flush_secs=10)

    def forget_after(self, steps: int) -> None:
        """Drops what an earlier process logged after the `rows` that led up to this step."""
        if self._path.exists():
            stored = self._read()
            self._columns = list(stored.fieldnames or ())
            kept = list(itertools.islice(stored, self.rows))
            self.rows = len(kept)
            self._rewrite(kept)
        else:
            self.rows = 0
        # TensorBoard drops the events from this one's step on.
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), steps + 1)

    def write(self, steps: int, env_steps: int, metrics: Mapping[str, float]) -> None:
        row = {"env_steps": env_steps, **metrics}
        if new := [name for name in row if name not in self._columns]:
            # Some metrics, such as returns, first appear well into a run.
            earlier = self._read() if self._columns else ()
            self._columns += new
            self._rewrite(earlier)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self.rows += 1
        # One event for the whole row, since each costs a hand-over to the writing thread.
        values = [Summary.Value(tag=name, simple_value=float(x)) for name, x in metrics.items()]
        self._events.add_summary(Summary(value=values), steps)

    def flush(self) -> None:
        """Before a checkpoint, which counts on the rows so far."""
        self._events.flush()
        if self._columns:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()

    def _read(self) -> "csv.DictReader[str]":
        return csv.DictReader(io.StringIO(self._path.read_text("utf-8-sig", errors="replace")))

    def _rewrite(self, rows: Iterable[Mapping[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        with written_whole(self._path) as file:
            file.write(text.getvalue().encode())
