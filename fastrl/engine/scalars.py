"""Numbers that cross between Python and a compiled update without recompiling it."""

import math

import torch
from torch import Tensor


class Knobs:
    """Hyperparameters: `knobs.clip` is a tensor inside an update, and `set` turns it outside."""

    def __init__(self, **values: float) -> None:
        self._tensor = torch.tensor(list(values.values()), dtype=torch.float32)
        self._array = self._tensor.numpy()
        self._index = {name: index for index, name in enumerate(values)}

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or name not in self._index:
            raise AttributeError(name)
        return self._tensor[self._index[name]]

    def get(self, name: str) -> float:
        return float(self._array[self._index[name]])

    def set(self, name: str, value: float) -> None:
        self._array[self._index[name]] = value


class Meter:
    """Sums of scalars that an update adds to and Python reads when it needs them."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._tensor = torch.zeros(len(names) + 1, dtype=torch.float64)  # The last is the count.
        self._sums = self._tensor.numpy()

    def add(self, **values: Tensor) -> None:
        row = torch.stack([values[name].detach() for name in self._names])
        self._tensor.add_(torch.cat([row, torch.ones(1)]))

    def total(self, name: str) -> float:
        return float(self._sums[self._names.index(name)])

    def require_finite(self) -> None:
        if not math.isfinite(sum(self._sums.tolist())):
            broken = [name for name in self._names if not math.isfinite(self.total(name))]
            raise FloatingPointError(
                f"the update gave a non-finite {', '.join(broken)}; lower the learning rate, "
                "or normalise very large observations and rewards"
            )

    def pop_means(self) -> dict[str, float]:
        """The means since the last call; nothing if no update ran."""
        *sums, count = self._sums.tolist()
        self._sums.fill(0)
        if not count:
            return {}
        return {name: total / count for name, total in zip(self._names, sums, strict=True)}
