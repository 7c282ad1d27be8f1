"""Writes that leave a file either as it was or whole."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._mxnet import mx


def staged(path: Path) -> Path:
    """Where a file is written before it takes its name. MXNet's resume does not look there."""
    return path.with_name(f".{path.name}.tmp")


def sync(path: Path) -> None:
    """Flush a file to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # not all systems can
            raise
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Flush its list of names. File systems that cannot do so refuse in all manner of ways."""
    try:
        sync(path)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[None]:
    """Give any failure the name of the file that was to be written."""
    try:
        yield
    except (OSError, mx.MXNetError) as error:
        if "Could not save" in str(error):  # it has its name already
            raise
        cause = getattr(error, "strerror", None) or str(error).strip().splitlines()[-1]
        raise OSError(
            getattr(error, "errno", None) or errno.EIO,
            f"Could not save {path}: {cause}. Files saved earlier are intact. "
            "Check that the folder exists, has free space, and may be written to",
        ) from error


@contextmanager
def replacing(
    path: str | os.PathLike[str], durable: bool = True, through_links: bool = True
) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path` in one step."""
    path = Path(os.path.realpath(path) if through_links else path)
    try:
        with saving(path):
            yield staged(path)
            if durable:
                sync(staged(path))
            os.replace(staged(path), path)
            if durable:
                sync_folder(path.parent)
    finally:
        remove(staged(path))
