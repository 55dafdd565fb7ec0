"""An executor that runs host work in worker processes, outside the parent's GIL.

The pool comes from loky: `fork` deadlocks with JAX's threads, and `spawn` runs a script that has no
`__main__` guard a second time. Arguments and results go through anonymous in-memory files,
because reading arrays from a pipe would make the parent process the bottleneck.
"""

import collections
import contextlib
import functools
import gc
import io
import itertools
import logging
import mmap
import multiprocessing.reduction
import operator
import os
import pickle
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from saljax_common.runtime.machine import count_usable_cores, get_memory_limit
from saljax_common.runtime.parallel import MAX_PREFETCH

PROJECT_PACKAGES = ("saljax", "saljax_common", "bsfe_jax", "deepshallow_jax")
MIN_PROCESS_JOB_SIZE = 1000
_BYTES_PER_WORKER = 2**29  # About three times a worker's resident memory.
_LOCK_FILE_VARIABLE = "SALJAX_WORKER_LOCK_DESCRIPTOR"
_WORKER_PACKAGES = sys.stdlib_module_names.union([*PROJECT_PACKAGES, "numpy"])
_WORKER_ENVIRONMENT = (
    ("JAX_PLATFORMS", "cpu"),
    ("PYTHONSAFEPATH", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("LOKY_MAX_MEMORY_LEAK_SIZE", "1e12"),  # Decoding a large image is not a leak.
)

_log = logging.getLogger("saljax")


def choose_process_count(image_count: int, workers: int | None = None) -> int:
    """Returns the number of worker processes for a job, or 0 if it should run on threads.

    Starting the processes takes about a second of every core, and fewer cores gain less from
    them. A job therefore needs 1,000 images, or 6,000 / cores with fewer than six cores.

    Args:
        image_count: The number of images that the processes could take.
        workers: The requested number of workers. Defaults to the usable cores.

    Returns:
        `workers`, capped at `MAX_PREFETCH` and at one for each 512 MB of memory. It is 0 for a
        smaller job, for a single worker, on Windows, and in a frozen application.
    """
    count = int(
        min(workers or count_usable_cores(), MAX_PREFETCH, get_memory_limit() / _BYTES_PER_WORKER)
    )
    can_spawn = os.name == "posix" and sys.executable and not hasattr(sys, "frozen")
    if not can_spawn or count < 2:
        return 0
    min_image_count = MIN_PROCESS_JOB_SIZE * max(1, 6 / min(count, count_usable_cores()))
    return count if image_count >= min_image_count else 0


class _InheritedDescriptor(int):
    """A file descriptor that a starting worker inherits, under the same number."""

    def __reduce__(self) -> tuple:
        return operator.methodcaller("detach"), (multiprocessing.reduction.DupFd(int(self)),)


class ProcessExecutor(ThreadPoolExecutor):
    """Runs each call in a worker process, or on a thread of this process if it cannot.

    A call stays in this process if `pickle_for_worker` rejects its function or arguments. If a
    worker crashes or cannot start, a warning is logged and every unfinished call runs here, so
    calls must be idempotent. The processes start at the first call, and exit with this process.

    Attributes:
        process_count: The number of worker processes.
    """

    def __init__(self, process_count: int, initializer: Callable[[], object] = tuple) -> None:
        """Creates the executor.

        Args:
            process_count: The number of worker processes.
            initializer: A picklable function that each worker calls before its first task.
        """
        import loky

        super().__init__(2 * process_count)  # One running and one queued call for each worker.
        self.process_count = process_count
        self._lock, self._is_broken = threading.Lock(), False
        self._function_file = io.FileIO(_create_anonymous_file(), "r+")
        self._function_spans: dict[Callable, tuple[int, int]] = {}
        buffers = [_SharedBuffer(_create_anonymous_file()) for _ in range(2 * process_count)]
        self._idle_buffers = collections.deque(buffers)
        reader, writer = map(io.FileIO, os.pipe(), "rw")  # The workers do not inherit `writer`.
        self._files: list[Any] = [self._function_file, *buffers, reader, writer]
        descriptors = self._function_file.fileno(), *(buffer.descriptor for buffer in buffers)
        inherited = [*map(_InheritedDescriptor, (*descriptors, reader.fileno()))]
        self._pool = loky.ProcessPoolExecutor(
            process_count,
            initializer=_initialize_worker,
            initargs=(inherited, pickle.dumps(initializer)),
            env=dict(_WORKER_ENVIRONMENT) | {_LOCK_FILE_VARIABLE: str(descriptors[0])},
        )

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        """Schedules `function(*args, **kwargs)`.

        Args:
            function: The callable. It is pickled only once, so it can hold a large dataset.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The future of the call.
        """
        return super().submit(self._run_call, function, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Kills the workers, which fails the unfinished calls, and closes the shared files.

        Args:
            wait: Ignored: the files can be closed only after the threads have exited.
            cancel_futures: Whether to cancel the calls that have not started.
        """
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        self._pool.shutdown(kill_workers=True)
        super().shutdown()
        while self._files:
            self._files.pop().close()

    def _run_call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        buffer = self._idle_buffers.pop()  # There is one for each thread.
        try:
            if future := self._submit_to_worker(function, (args, kwargs), buffer):
                return buffer.read(future.result())
        except BrokenExecutor as error:
            self._disable_workers(error)
        finally:
            self._idle_buffers.append(buffer)
        return function(*args, **kwargs)

    def _submit_to_worker(
        self, function: Callable, arguments: tuple, buffer: "_SharedBuffer"
    ) -> Future | None:
        """Returns the worker's future, or None if the call must run in this process."""
        with self._lock:
            if function not in self._function_spans:
                content, offset = pickle_for_worker(function), self._function_file.tell()
                self._function_spans[function] = offset, self._function_file.write(content)
        offset, size = self._function_spans[function]
        if self._is_broken or not size:
            return None
        try:
            offsets = buffer.write(arguments, _WorkerPickler)
        except Exception:  # An object can refuse pickling with any exception type.
            return None
        try:
            location = self._function_file.fileno(), size, offset
            return self._pool.submit(_run_task, location, buffer.descriptor, offsets)
        except OSError as error:
            raise BrokenExecutor(f"cannot start a process: {error}") from error

    def _disable_workers(self, error: Exception) -> None:
        with self._lock:
            if not self._is_broken:
                _log.warning("Worker processes failed; continuing on threads: %s", error)
            self._is_broken = True


def pickle_for_worker(value: Any) -> bytes:
    """Pickles a value that a worker process can use.

    Args:
        value: Any object.

    Returns:
        The pickle, or empty bytes if `value` cannot be pickled or refers to a user's function or
        class, which may depend on state that only this process has, such as a GPU or a global.
    """
    content = io.BytesIO()
    try:
        _WorkerPickler(content, protocol=5).dump(value)
    except Exception:  # An object can refuse pickling with any exception type.
        return b""
    return content.getvalue()


@contextlib.contextmanager
def reserve_shared_budget(amount: int, budget: int) -> Iterator[None]:
    """Waits for part of a budget that all worker processes share. Outside a worker, does nothing.

    The reservation is a byte-range lock, so the kernel releases it if the worker crashes.

    Args:
        amount: The size of the reservation. One larger than `budget` excludes all others.
        budget: The limit on the sum of concurrent reservations.

    Yields:
        None, while the reservation is held.
    """
    if _LOCK_FILE_VARIABLE not in os.environ:
        yield
        return
    import fcntl

    descriptor = int(os.environ[_LOCK_FILE_VARIABLE])
    offset = os.getpid() % max(budget // amount, 1) * amount
    fcntl.lockf(descriptor, fcntl.LOCK_EX, amount, offset)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, amount, offset)


class _WorkerPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _WORKER_PACKAGES:
            raise pickle.PicklingError(f"{value} is not part of saljax.")
        return NotImplemented


def _create_anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it has no small size limit in containers.
        return os.memfd_create("saljax")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _SharedBuffer:
    """A memory-mapped file that holds one message: a pickle, followed by its large arrays."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._mapping = descriptor, np.empty(0, np.uint8)

    def write(self, message: Any, pickler: type = pickle.Pickler) -> list[int]:
        """Stores `message`, and returns the offsets that delimit its parts."""
        content, arrays = io.BytesIO(), []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes > mmap.PAGESIZE:
                arrays.append(buffer.raw())
            return not is_large

        pickler(content, protocol=5, buffer_callback=is_in_band).dump(message)
        parts = [np.frombuffer(part, np.uint8) for part in (content.getbuffer(), *arrays)]
        offsets = [0, *itertools.accumulate(map(len, parts))]
        np.concatenate(parts, out=self._map_bytes(offsets[-1]))  # NumPy releases the GIL.
        return offsets

    def read(self, offsets: list[int]) -> Any:
        """Returns a copy of the message for which `write` returned `offsets`."""
        mapping = self._map_bytes(offsets[-1])
        content, *arrays = (mapping[start:end].copy() for start, end in itertools.pairwise(offsets))
        return pickle.loads(content.data, buffers=arrays)

    def _map_bytes(self, size: int) -> np.ndarray:
        if size > len(self._mapping):
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 2 * size)  # Unwritten pages take no memory.
            self._mapping = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._mapping[:size]

    def close(self) -> None:
        """Unmaps and closes the file."""
        del self._mapping
        os.close(self.descriptor)


def _initialize_worker(descriptors: list[_InheritedDescriptor], pickled_initializer: bytes) -> None:
    """Ties the worker's lifetime to its parent's before the initializer's slow imports."""

    def exit_with_parent() -> None:
        os.read(descriptors[-1], 1)  # Returns when the parent's end of the pipe closes.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    for stream in (1, 2):  # The parent's warning filters and log handlers do not apply here.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    gc.set_threshold(200_000)  # Imports allocate many long-lived objects.
    pickle.loads(pickled_initializer)()
    gc.freeze()


def _run_task(function_location: tuple, descriptor: int, offsets: list[int]) -> list[int]:
    """Replaces the arguments in buffer `descriptor` with the result, and returns its offsets."""
    buffer = _open_buffer(descriptor)
    args, kwargs = buffer.read(offsets)
    return buffer.write(_load_function(*function_location)(*args, **kwargs))


@functools.cache
def _open_buffer(descriptor: int) -> _SharedBuffer:
    return _SharedBuffer(descriptor)


@functools.lru_cache(maxsize=8)
def _load_function(descriptor: int, size: int, offset: int) -> Callable:
    return pickle.loads(os.pread(descriptor, size, offset))
