"""Ordered concurrent maps with bounded prefetch, and the guard against a fork."""

import collections
import functools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from saljax_common.errors import UsageError
from saljax_common.runtime.machine import count_usable_cores

MAX_PREFETCH = 64
"""The limit on a map's pending tasks, and on its threads or processes, whatever the core count."""


def map_with_prefetch[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], prefetch: int
) -> Generator[Result, None, None]:
    """Maps `function` over `items` lazily. Closing the generator cancels the queued calls.

    Args:
        executor: Runs the calls.
        function: Maps an item to its result.
        items: The inputs, which may be infinite.
        prefetch: The limit on items that are submitted but whose results are not yet yielded.

    Yields:
        The results, in the order of `items`.
    """
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_on_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None = None,
    prefetch: int | None = None,
) -> Generator[Result, None, None]:
    """Runs `map_with_prefetch` on a new thread pool. Closing it waits for the running calls.

    Args:
        function: Maps an item to its result.
        items: The inputs, which may be infinite.
        workers: The number of threads. Defaults to the usable cores.
        prefetch: The prefetch limit, at most `MAX_PREFETCH`. Defaults to twice `workers`.

    Yields:
        The results, in the order of `items`.
    """
    workers = workers or count_usable_cores()
    prefetch = min(prefetch or 2 * workers, MAX_PREFETCH)
    with ThreadPoolExecutor(min(workers, prefetch)) as executor:
        yield from map_with_prefetch(executor, function, items, prefetch)


def check_not_forked() -> None:
    """Guards a JAX computation, which would deadlock in a forked process without JAX's threads.

    Raises:
        UsageError: If this process was forked after an earlier call of this function.
    """
    if _get_initial_pid() != os.getpid():
        raise UsageError(
            "This process was forked after JAX started, so JAX would deadlock. Start "
            'workers with multiprocessing.get_context("spawn"), and pass them the model.'
        )


@functools.cache
def _get_initial_pid() -> int:
    return os.getpid()
