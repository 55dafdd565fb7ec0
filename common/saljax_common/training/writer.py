"""Ordered writing of a run's models and checkpoints, which need not block the training steps."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_PENDING_WRITES = 2
"""A best model and a checkpoint. Each pending write holds a copy of its arrays."""


class OutputWriter:
    """Runs writes in order. None runs after one has failed.

    Attributes:
        is_asynchronous: Whether writes run on a background thread, instead of within `submit`.
    """

    def __init__(self, is_asynchronous: bool) -> None:
        """Creates the writer. A multi-host write has barriers, so it must not be asynchronous."""
        self.is_asynchronous = is_asynchronous
        self._executor = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future] = collections.deque()

    def submit(self, write: Callable[[], None]) -> None:
        """Runs or schedules `write`, and raises the error of any earlier write that has failed."""
        if not self.is_asynchronous:
            return write()
        while self._pending and (
            len(self._pending) >= MAX_PENDING_WRITES or self._pending[0].done()
        ):
            self._pending.popleft().result()
        earlier_writes = list(self._pending)

        def write_unless_failed() -> None:
            for future in earlier_writes:
                future.result()
            write()

        self._pending.append(self._executor.submit(write_unless_failed))
        return None

    def wait(self) -> None:
        """Blocks until every write has finished, and raises the first error."""
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """Waits for the scheduled writes, and stops the thread."""
        self._executor.shutdown()
