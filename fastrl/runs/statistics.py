"""Summarises the scores of a few seeds, as Agarwal et al. 2021 advise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl.spec import Array

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """An interquartile mean, and its 95% percentile bootstrap interval."""

    iqm: float
    low: float
    high: float


def interquartile_mean(scores: Array) -> Array:
    """The mean without the lowest and the highest n // 4. [..., n] -> [...]."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def estimate(scores: ArrayLike) -> Estimate:
    """The same scores, in any order, always give the same interval."""
    ordered = np.sort(np.asarray(scores, np.float64))
    resampled = np.random.default_rng(0).choice(ordered, (_RESAMPLES, len(ordered)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return Estimate(float(interquartile_mean(ordered)), float(low), float(high))
