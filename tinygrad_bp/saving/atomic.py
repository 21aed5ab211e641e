"""Writes a file atomically: a crash or a full disk leaves the old file whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

Path = str | os.PathLike[str]


def write(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write that takes the place of `path` only once it is whole and on the disk."""
    target = os.path.realpath(path)  # Write through a link, as open() does.
    exists = os.path.exists(target)
    if (exists and not os.path.isfile(target)) or not os.path.basename(path):
        raise IsADirectoryError(f"{os.fspath(path)!r} is a folder or a device. Give the name of a file.")
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
    draft = os.path.join(os.path.dirname(target), f".tinygrad_bp-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if exists:
                os.chmod(draft, os.stat(target).st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.filename == draft:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
