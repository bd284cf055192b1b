"""Writing a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".*.unfinished"  # What a process leaves if it is killed while it writes.


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """What is at `path` stays until the new content is complete and on the disk."""
    unfinished = path.parent / UNFINISHED.replace("*", uuid.uuid4().hex)
    try:
        with unfinished.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        if error.filename != str(unfinished):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):  # It was renamed, or could not be made.
            unfinished.unlink()
