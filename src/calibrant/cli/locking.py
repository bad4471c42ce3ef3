"""An exclusive lock between processes that read and then replace the same file."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def lock_file(path: Path) -> Generator[None]:
    """Wait until no other process holds the lock on the existing file `path`, and hold it.

    The lock is on a hidden file beside the target of `path`, because a rename replaces the inode
    of `path`. The operating system releases it if the process is killed.
    """
    from filelock import FileLock

    target_path = path.resolve(strict=True)
    lock_path = target_path.with_name(f".{target_path.name[-100:]}.lock")
    with FileLock(lock_path, mode=0o666):  # other users may be allowed to replace `path`
        try:
            yield
        finally:
            # A waiter retries if it locks an unlinked file. On Windows, the release removes it.
            with suppress(OSError):
                lock_path.unlink()
