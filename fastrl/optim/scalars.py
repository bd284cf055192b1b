"""Numbers that cross between Python and a compiled update without recompiling it."""

import math

import torch
from torch import Tensor

from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.saved import SavedKey


class Knobs:
    """Hyperparameters: `knobs.clip` is a tensor inside an update, and `set` turns it outside.

    Args:
        place: `setup.place`.
        **values: Their names and first values.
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
        """Changes one, without compiling again.

        Args:
            name, value: Which, and to what.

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
    """Sums of scalars that an update adds to and Python reads when it needs them.

    Args:
        *names: Of the scalars.
        place: `setup.place`.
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
        """Adds to each sum. Call it within the step.

        Args:
            **values: One number for each name.
        """
        row = torch.stack([values[name].detach() for name in self._names])
        self.sums.add_(torch.cat([row, torch.ones(1, device=row.device)]))

    def total(self, name: str) -> float:
        """This waits for a GPU, as `pop_means` does."""
        return self._read()[self._names.index(name)]

    def require_finite(self) -> None:
        """Checks the sums. A GPU's are checked before the next row is logged instead.

        Raises:
            FloatingPointError: If one is not finite, which ends the run.
        """
        if self._shared is not None:
            self._require_finite(self._shared.tolist())

    def pop_means(self) -> dict[str, float]:
        """Reads the sums, and starts them again.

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
