"""Single-threaded BLAS, for small LAPACK calls that run in a thread pool."""

import contextlib
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401 (The controller detects only libraries that are loaded.)
import threadpoolctl

_controller, _lock = threadpoolctl.ThreadpoolController(), threading.Lock()


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limits BLAS to one thread, because its idle threads busy-wait and slow the thread pools.

    Yields:
        None, while a process-wide lock is held.
    """
    with _lock, _controller.limit(limits=1, user_api="blas"):
        yield
