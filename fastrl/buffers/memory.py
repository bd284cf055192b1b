"""How much memory this process may still take, counting the limits of its container."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """The tightest limit, less what the process holds.

    Other processes are left out: a buffer fills over hours, and they may be gone by then.
    """
    page = os.sysconf("SC_PAGE_SIZE")
    limit = min([page * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])
    pages = _read(PROC / "statm").split()
    return max(0, limit - (page * int(pages[1]) if pages else 0))


def require_memory(needed: int, what: str) -> int:
    """Returns the bytes available, after checking that `needed` of them are."""
    available = available_memory()
    if needed > available:
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.2f} GB of memory, but only {available / 1e9:,.2f} GB "
            "are available; make it smaller"
        )
    return available


def _cgroup_limits() -> Iterator[int]:
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        # An ancestor's limit binds too, and a container sees its own group as the root.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            limit = _read(root / folder / name).strip()
            if limit.isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
