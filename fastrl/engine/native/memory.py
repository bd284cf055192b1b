"""Says where in one block of memory each of a plan's temporaries lies."""

import bisect
from collections.abc import Iterable, Sequence

from fastrl.engine.views import Buffer

ALIGNMENT = 64


def place(moments: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Puts temporaries in one block of memory, in which those that never meet share their bytes.

    From the buffers in use at each moment, it gives where each begins, and the block's size.
    """
    last_use = {buffer: time for time, buffers in enumerate(moments) for buffer in buffers}
    starts: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # The start and the end of each free stretch, in order.
    total = 0
    for time, buffers in enumerate(moments):
        for buffer in buffers:
            if buffer in starts:
                continue
            size = _rounded(buffer.nbytes)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= size]
            last = gaps[-1] if gaps and gaps[-1][1] == total else None
            if gap := min(fitting, key=lambda gap: gap[1] - gap[0], default=last):
                gaps.remove(gap)
            start, end = gap or (total, total)
            starts[buffer], total = start, max(total, start + size)
            if start + size < end:
                bisect.insort(gaps, (start + size, end))
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == time:
                _free(gaps, starts[buffer], starts[buffer] + _rounded(buffer.nbytes))
    return starts, total


def place_by_thread(
    sections: Sequence[Sequence[Sequence[Sequence[Buffer]]]],
) -> tuple[dict[Buffer, int], int]:
    """As `place`, from the buffers in use in each section, thread and moment.

    A buffer lies among those of the thread that first uses it, so that no core has to take memory
    from another's cache merely to overwrite it.
    """
    home: dict[Buffer, int] = {}
    moments: dict[int, list[list[Buffer]]] = {}  # By thread.
    for section in sections:
        uses = [(thread, b) for thread, lane in enumerate(section) for each in lane for b in each]
        # Nothing says when another thread gets to a buffer. Listing it first and last keeps it
        # alive through the whole section.
        throughout = [b for thread, b in uses if home.setdefault(b, thread) != thread]
        for thread in {home[buffer] for _, buffer in uses}:
            lane = section[thread] if thread < len(section) else []
            for each in throughout, *lane, throughout:
                moments.setdefault(thread, []).append([b for b in each if home[b] == thread])
    starts: dict[Buffer, int] = {}
    total = 0
    for own in moments.values():
        own_starts, size = place(own)
        starts |= {buffer: total + start for buffer, start in own_starts.items()}
        total += size
    return starts, total


def _rounded(size: int) -> int:
    return max(1, -(-size // ALIGNMENT)) * ALIGNMENT


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
