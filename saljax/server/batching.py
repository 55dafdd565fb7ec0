"""Groups the images of concurrent requests into device batches."""

import collections
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from saljax_common.inference.model import Stage, State

_BATCH_SIZE_RATIO = 4


class StageBatcher:
    """Runs a device stage on its own threads, in batches of the states that are pending.

    It neither waits for a batch to fill nor pads one, so a single request costs a single image.

    Attributes:
        batch_sizes: The sizes that batches may have, in descending order. The last is 1.
    """

    def __init__(self, stage: Stage, max_batch_size: int, thread_count: int) -> None:
        """Creates a batcher that runs up to `thread_count` batches of `stage` at a time."""
        self.batch_sizes = [max_batch_size]
        while self.batch_sizes[-1] > 1:  # Each size is compiled, so there are few of them.
            self.batch_sizes.append(max(1, self.batch_sizes[-1] // _BATCH_SIZE_RATIO))
        self._stage = stage
        self._pending: collections.deque[tuple[State, Future[State]]] = collections.deque()
        self._executor = ThreadPoolExecutor(thread_count, "saljax-device")
        self._lock = threading.Lock()

    def submit_state(self, state: State) -> Future[State]:
        """Queues `state`, and returns a future of its new entries, which may be canceled."""
        future: Future[State] = Future()
        self._pending.append((state, future))
        self._executor.submit(self._run_next_batch)
        return future

    def _run_next_batch(self) -> None:
        """Removes at least one pending state, if there is any, and runs those not canceled."""
        with self._lock:
            size = self._fit_batch_size(len(self._pending))
            batch = [self._pending.popleft() for _ in range(size)]
        self._run_jobs([job for job in batch if job[1].set_running_or_notify_cancel()])

    def _fit_batch_size(self, job_count: int) -> int:
        return next((size for size in self.batch_sizes if size <= job_count), 0)

    def _run_jobs(self, jobs: Sequence[tuple[State, Future[State]]]) -> None:
        while size := self._fit_batch_size(len(jobs)):
            batch, jobs = jobs[:size], jobs[size:]
            try:
                results = self._stage([state for state, _ in batch], size)
            except Exception as error:
                if size == 1:
                    batch[0][1].set_exception(error)
                else:  # Only the request that caused the error may fail.
                    for job in batch:
                        self._run_jobs([job])
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    future.set_result(result)
