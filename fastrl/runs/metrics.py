"""Writes each row of metrics to metrics.csv and to TensorBoard."""

import csv
import io
from collections.abc import Mapping

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter

from fastrl.files import written_whole
from fastrl.runs.folder import RunFolder


class MetricsLog:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.metrics
        self._columns: list[str] = []
        self._events = FileWriter(str(folder.path.resolve()), flush_secs=10)

    def write(self, env_steps: int, metrics: Mapping[str, float]) -> None:
        row = {"env_steps": env_steps, **metrics}
        if new := [name for name in row if name not in self._columns]:
            self._add_columns(new)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        # One event for the whole row, since each costs a hand-over to the writing thread.
        values = [Summary.Value(tag=name, simple_value=float(x)) for name, x in metrics.items()]
        self._events.add_summary(Summary(value=values), env_steps)

    def close(self) -> None:
        self._events.close()

    def _add_columns(self, names: list[str]) -> None:
        """Some metrics, such as returns, first appear well into a run."""
        earlier = self._path.read_text("utf-8") if self._columns else ""
        self._columns += names
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(csv.DictReader(io.StringIO(earlier)))
        with written_whole(self._path) as file:
            file.write(text.getvalue().encode())
