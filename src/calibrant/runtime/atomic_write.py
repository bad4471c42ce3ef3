"""Atomic file replacement, with fallbacks for pipes, devices and open file descriptors."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrant.validation.options import CLI_MODE

_DESCRIPTOR_PATH_PATTERN = re.compile(r"/(?:dev|proc/(\d+)(?:/task/\d+)?)/fd/(\d+)")
_MAX_SYMLINK_DEPTH = 40  # the limit of Linux's path resolution


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the ``with`` block succeeds.

    If `path` refers to an open file descriptor, such as /dev/stdout, the content is appended to it.
    """
    path = Path(path)
    if get_file_descriptor(path) in (1, 2):
        for stream in filter(None, [sys.stdout, sys.stderr]):
            stream.flush()  # keeps earlier output in order
    if _resolve_descriptor(path) and not (path.is_fifo() or path.is_char_device()):
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory, "output")
            _append_file(Path(temporary_directory, "output"), path)
        return
    if path.exists() and not path.is_file():
        yield path  # a pipe or a device must not be replaced
        return
    target_path = path.resolve()  # replace a symlink's target, not the symlink
    temporary_path = target_path.with_name(f".{os.urandom(6).hex()}-{target_path.name[-100:]}")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target_path.exists():
            # Copy the permissions before writing, so that private data is never readable.
            shutil.copystat(target_path, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target_path.exists():
            _copy_owner(target_path, temporary_path)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_file_descriptor(path: Path) -> int | None:
    """Return the descriptor of this process that `path` refers to, such as 1 for /dev/stdout."""
    process_id, descriptor = _resolve_descriptor(path) or (None, None)
    return descriptor if process_id == os.getpid() else None


def _resolve_descriptor(path: Path) -> tuple[int, int] | None:
    """Return the process ID and the file descriptor that `path` refers to, if any."""
    if path == Path("-") and CLI_MODE.get():
        return os.getpid(), 1
    # Follow one symlink at a time: full resolution would pass /dev/fd/N and reach the opened file.
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := _DESCRIPTOR_PATH_PATTERN.fullmatch(path.as_posix()):
            return int(match[1] or os.getpid()), int(match[2])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _append_file(source_path: Path, path: Path) -> None:
    """Append the content of `source_path` to the open file that `path` refers to."""
    # Reuse this process's descriptor, so that later output continues at its new offset.
    descriptor = get_file_descriptor(path)
    try:
        with (
            open(path, "ab")
            if descriptor is None
            else open(descriptor, "wb", closefd=False) as target,
            source_path.open("rb") as source,
        ):
            shutil.copyfileobj(source, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _copy_owner(source_path: Path, target_path: Path) -> None:
    """Copy the group and the owner, each if permitted: only root may change the owner."""
    if not hasattr(os, "chown"):
        return
    source_stat = source_path.stat()
    for user_id, group_id in (-1, source_stat.st_gid), (source_stat.st_uid, -1):
        with suppress(OSError):
            os.chown(target_path, user_id, group_id)
