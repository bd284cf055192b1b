"""Numbers that cross between Python and a compiled update without recompiling it."""

import math

import torch
from torch import Tensor

from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.saved import SavedKey


class Knobs:
    """Mutable hyperparameters. An update reads one as a tensor, such as `knobs.clip`.

    Args:
        place: The device placement, `setup.place`.
        **values: The hyperparameters' names and initial values.
    """

    saved = (SavedKey("values", attribute="_values", optional=True),)

    def __init__(self, place: Placement = HOST, /, **values: float) -> None:
        self._array = torch.tensor(list(values.values()), dtype=torch.float32).numpy()
        self._tensor = place.tensor(self._array)
        self._is_shared = place.is_host
        self._index = {name: index for index, name in enumerate(values)}

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or name not in self._index:
            raise AttributeError(name)
        return self._tensor[self._index[name]]

    def get(self, name: str) -> float:
        return float(self._array[self._index[name]])

    def set(self, name: str, value: float) -> None:
        """Changes a hyperparameter without recompiling. Call it outside the update.

        Args:
            name, value: The hyperparameter's name and new value.

        Raises:
            KeyError: If there is no such knob.
        """
        self._array[self._index[name]] = value
        if not self._is_shared:
            getattr(self, name).fill_(self.get(name))  # A kernel's argument needs no transfer.

    @property
    def _values(self) -> dict[str, float]:
        return {name: self.get(name) for name in self._index}

    @_values.setter
    def _values(self, stored: dict[str, float]) -> None:
        for name in self._index.keys() & stored.keys():
            self.set(name, stored[name])


class Meter:
    """Accumulates scalar metrics inside a compiled update, for Python to read later.

    Args:
        *names: The metrics' names.
        place: The device placement, `setup.place`.
    """

    saved = ("sums",)

    def __init__(self, *names: str, place: Placement = HOST) -> None:
        self._names = names
        self._place = place
        # The last is the count.
        self.sums = torch.zeros(len(names) + 1, dtype=torch.float64, device=place.device)
        self._shared = self.sums.numpy() if place.is_host else None
        if isinstance(place, OnDevice):
            place.deferred_checks.append(lambda: self._require_finite(self._read()))

    def add(self, **values: Tensor) -> None:
        """Adds a value to each metric's sum. Call it inside the gradient step.

        Args:
            **values: A scalar tensor for each metric.
        """
        row = torch.stack([values[name].detach() for name in self._names])
        self.sums.add_(torch.cat([row, torch.ones(1, device=row.device)]))

    def total(self, name: str) -> float:
        """This waits for a GPU, as `pop_means` does."""
        return self._read()[self._names.index(name)]

    def require_finite(self) -> None:
        """Checks that the sums are finite. On a GPU, the check waits until metrics are next logged.

        Raises:
            FloatingPointError: If a sum is not finite, which ends the run.
        """
        if self._shared is not None:
            self._require_finite(self._shared.tolist())

    def pop_means(self) -> dict[str, float]:
        """Returns the metrics' means, and resets their sums.

        Returns:
            The means since the last call, by name. It is empty if no step has run.
        """
        *sums, count = self._read()
        self.sums.zero_()
        if not count:
            return {}
        return {name: total / count for name, total in zip(self._names, sums, strict=True)}

    def _read(self) -> list[float]:
        return self._place.read(self.sums).tolist()

    def _require_finite(self, sums: list[float]) -> None:
        if not math.isfinite(sum(sums)):
            pairs = zip(self._names, sums, strict=False)
            broken = [name for name, total in pairs if not math.isfinite(total)]
            raise FloatingPointError(
                f"the update gave a non-finite {', '.join(broken)}; lower the learning rate, "
                "or normalise very large observations and rewards"
            )
