"""How far a run has come, as one line of text."""

import datetime
from collections.abc import Mapping

SECONDS_PER_FRAME = 0.25  # Of a display that redraws the line.


def describe_progress(
    steps: int, total: int, latest: Mapping[str, float], *, taken: int, seconds: float
) -> str:
    """`latest` has the last value of each metric. The last `taken` steps took these `seconds`."""
    rate = latest.get("steps_per_second", taken / seconds if taken else 0)
    parts = [f"{steps:,} steps", f"{rate:,.0f} steps/s"]
    for label, name in ("return", "episode/return"), ("eval", "eval/return"):
        parts += [f"{label} {latest[name]:,.1f}"] if name in latest else []
    if taken:
        left = min(round(max(total - steps, 0) * seconds / taken), 10**9)
        parts.append(f"{datetime.timedelta(seconds=left)} left")
    return "  ".join(parts)
