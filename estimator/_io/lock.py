"""A lock that the system releases when its process ends, so that it is never stale.

Libraries fall back on a file whose mere presence is the lock, and that outlives a kill.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_held: set[int] = set()


def _let_go_in_child() -> None:
    """A loader's worker can outlive a run that is killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields False if another holds it. Where the file system has no locks, nobody does."""
    if path.is_symlink():  # in a folder of links, it is the other folder's lock
        path.unlink()
    is_others = path.exists() and not os.access(path, os.W_OK)
    descriptor = os.open(path, os.O_RDONLY if is_others else os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        yield _acquire(descriptor)
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
