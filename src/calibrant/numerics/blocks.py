"""Run a kernel over cache-sized blocks of rows, in parallel.

NumPy releases the GIL inside each operation, so threads run concurrently. The block boundaries and
the order of summation depend only on the shape of the data, so results are independent of the
thread count. Thread pools last for one call, which makes the module fork-safe.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from calibrant.numerics.arrays import Array, move_to_device_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# In float64 values. About the fastest of 2**14 to 2**18, with a 512 kB L2 cache.
BLOCK_SIZE = 2**16
DEVICE_BLOCK_SIZE = 2**24  # large, to amortize GPU kernel launches
MAX_PARTIAL_SUMS = 16  # bounds the number of partial results in memory

_is_threading_disabled = ContextVar("is_threading_disabled", default=False)


@cache
def _get_cpu_quota() -> int:
    from joblib import cpu_count  # respects container limits

    return int(cpu_count())


def get_thread_count() -> int:
    """Return the number of CPUs available to this process, capped by ``OMP_NUM_THREADS``."""
    limits = [_get_cpu_quota()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    omp_setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if omp_setting.isdecimal() and int(omp_setting) > 0:
        limits.append(int(omp_setting))
    return min(limits)


@contextmanager
def disable_threading() -> Iterator[None]:
    """Make `map_parallel` run serially within the context."""
    with _is_threading_disabled.set(True):
        yield


def map_parallel[Item, T](function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Compute ``[function(item) for item in items]`` on threads. Nested calls run serially."""
    if len(items) < 2 or _is_threading_disabled.get() or get_thread_count() == 1:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    from calibrant.numerics.blas import limit_blas_threads

    with disable_threading(), limit_blas_threads(), ExitStack() as stack:
        pool = ThreadPoolExecutor(get_thread_count() - 1)
        stack.callback(pool.shutdown, cancel_futures=True)
        # Copying the context propagates the caller's np.errstate to the workers.
        futures = {pool.submit(copy_context().run, function, item): item for item in items}
        # The calling thread runs pending items too, because its memory is already allocated.
        results = {
            future: function(item) for future, item in reversed(futures.items()) if future.cancel()
        }
        return [results[future] if future in results else future.result() for future in futures]


def _partition_rows(x: Array) -> list[list[slice]]:
    """Split the rows of `x` into blocks, and group consecutive blocks into one list per task."""
    is_numpy = isinstance(x, np.ndarray)
    block_length = BLOCK_SIZE if is_numpy else DEVICE_BLOCK_SIZE
    if x.ndim == 2:  # multiclass kernels preserve float32, so twice as many values fit in the cache
        block_length = max(1, block_length * (2 if x.itemsize <= 4 else 1) // x.shape[1])
    blocks = [
        slice(start, start + block_length) for start in range(0, max(len(x), 1), block_length)
    ]
    task_size = -(-len(blocks) // MAX_PARTIAL_SUMS) if is_numpy and len(blocks) > 3 else len(blocks)
    return [blocks[start : start + task_size] for start in range(0, len(blocks), task_size)]


def reduce_blocks[T](
    kernel: Callable[..., T], *arrays: Array, combine: Callable[[T, T], T] = add
) -> T:
    """Reduce ``kernel(*block)`` over blocks of rows with `combine`. None is passed through."""
    if isinstance(arrays[0], np.ndarray) and arrays[0].size <= BLOCK_SIZE:
        return kernel(*arrays)
    arrays = tuple(move_to_device_of(array, arrays[0]) for array in arrays)

    def run_task(blocks: list[slice]) -> T:
        return reduce(combine, (kernel(*_slice_arrays(arrays, block)) for block in blocks))

    return reduce(combine, map_parallel(run_task, _partition_rows(arrays[0])))


def map_blocks(
    kernel: Callable[..., Array], x: np.ndarray, dtype: DTypeLike, *arrays: Array
) -> np.ndarray:
    """Compute ``kernel(x, *arrays)`` as `dtype`, block by block. `kernel` must be row-wise."""
    if x.size <= BLOCK_SIZE:
        return np.ascontiguousarray(kernel(x, *arrays), dtype=dtype)
    row_shape = kernel(*_slice_arrays((x, *arrays), slice(1))).shape[1:]
    output = np.empty((len(x), *row_shape), dtype=dtype)

    def fill_block(block: np.ndarray, output_block: np.ndarray, *other_blocks: Array) -> int:
        output_block[...] = kernel(block, *other_blocks)
        return len(block)

    reduce_blocks(fill_block, x, output, *arrays)
    return output


def _slice_arrays(arrays: Sequence[Array], block: slice) -> list[Array]:
    return [None if array is None else array[block] for array in arrays]


def compute_value_range(x: Array) -> tuple[float, float]:
    """Return the minimum and maximum of `x`. Both are NaN if `x` contains a NaN."""
    if isinstance(x, np.ndarray):
        if x.size == 1:  # fast path for single-row serving
            return float(x.item()), float(x.item())
        if x.size <= BLOCK_SIZE:
            return float(np.minimum.reduce(x, None)), float(np.maximum.reduce(x, None))
        if x.ndim == 2 and x.flags.f_contiguous:
            x = x.ravel(order="F")
    low, high = reduce_blocks(
        lambda block: (float(block.min()), float(block.max())),
        x,
        combine=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
    )
    return float(low), float(high)


def add_tuples(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    """Add two tuples elementwise, to combine the results of a kernel that returns several sums."""
    return tuple(map(add, a, b, strict=True))
