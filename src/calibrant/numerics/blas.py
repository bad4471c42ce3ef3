"""Limit BLAS to one thread while calibrant processes blocks of rows in parallel.

Idle BLAS threads busy-wait after each call, and would compete with the worker threads for cores.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

type _ThreadCounts = list[tuple[LibController, int]]


@cache
def _find_libraries(is_scipy_loaded: bool) -> list[LibController]:
    """Cache the library scan, which takes milliseconds. Importing SciPy loads a second BLAS."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _has_thread_local_limit(library: LibController) -> bool:
    """Return whether a limit on `library` applies to the calling thread, not the whole process."""
    if isinstance(library, OpenBLASController):
        return bool(library.threading_layer == "openmp")
    return bool(library.internal_api == "mkl")


def _set_limits(*, is_thread_local: bool) -> _ThreadCounts:
    """Limit the libraries to one thread, and return the previous counts of those that changed."""
    previous_counts = []
    for library in _find_libraries("scipy.linalg" in sys.modules):
        if (
            _has_thread_local_limit(library) == is_thread_local
            and (thread_count := library.num_threads) != 1
        ):
            library.set_num_threads(1)
            if library.num_threads == 1:
                previous_counts.append((library, thread_count))
    return previous_counts


def _restore_limits(previous_counts: _ThreadCounts) -> None:
    for library, thread_count in previous_counts:
        library.set_num_threads(thread_count)


class _ProcessLimit:
    """The process-wide limit, which the first of overlapping calls sets and the last removes."""

    def __init__(self) -> None:
        self.lock, self._reference_count = Lock(), 0
        self._previous_counts: _ThreadCounts = []

    def acquire(self) -> None:
        with self.lock:
            if not self._reference_count:
                self._previous_counts = _set_limits(is_thread_local=False)
            self._reference_count += 1

    def release(self) -> None:
        with self.lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._restore()

    def reset_after_fork(self) -> None:
        """Remove the limit in a child process, which lacks the threads that would release it."""
        self._reference_count = 0
        self._restore()
        self.lock.release()

    def _restore(self) -> None:
        if self._previous_counts:
            # threadpoolctl ignores every thread but the one that set OpenBLAS's limit.
            OpenBLASController.clear_controlling_thread(force=True)
            _restore_limits(self._previous_counts)
            OpenBLASController.clear_controlling_thread()
            self._previous_counts = []


_process_limit = _ProcessLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_process_limit.lock.acquire,
        after_in_parent=_process_limit.lock.release,
        after_in_child=_process_limit.reset_after_fork,
    )


@contextmanager
def limit_blas_threads(enabled: bool = True) -> Iterator[None]:
    """Limit BLAS to one thread within the context. Calls on several threads may overlap."""
    if not enabled:
        yield
        return
    previous_counts = _set_limits(is_thread_local=True)
    _process_limit.acquire()
    try:
        yield
    finally:
        _process_limit.release()
        _restore_limits(previous_counts)
