"""Limits the full-resolution pixels that threads and worker processes hold at the same time."""

import contextlib
import threading
from collections.abc import Iterator

from saljax_common.runtime import workers

_MAX_EXEMPT_PIXELS = 2_000_000


class PixelBudget:
    """A limit on the total size of the large images that are decoded concurrently.

    Attributes:
        capacity: The limit, in pixels.
    """

    def __init__(self, capacity: int) -> None:
        """Creates a budget of `capacity` pixels, with none reserved."""
        self.capacity = capacity
        self._condition = threading.Condition()
        self._pixels_by_thread: dict[int, int] = {}

    @contextlib.contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        """Blocks until an image fits in the budget, and reserves its pixels.

        An image of at most 2 megapixels is exempt, as is a thread that already has a reservation.

        Args:
            pixel_count: The size of the image. One larger than `capacity` excludes all others.

        Yields:
            None, while the reservation is held.
        """
        thread_id = threading.get_ident()
        if pixel_count <= _MAX_EXEMPT_PIXELS or thread_id in self._pixels_by_thread:
            yield
            return
        try:
            with self._condition:
                self._condition.wait_for(lambda: self._can_reserve(pixel_count))
                self._pixels_by_thread[thread_id] = pixel_count
            with workers.reserve_shared_budget(pixel_count, self.capacity):
                yield
        finally:
            with self._condition:
                self._pixels_by_thread.pop(thread_id, None)
                self._condition.notify_all()

    def _can_reserve(self, pixel_count: int) -> bool:
        reserved_count = sum(self._pixels_by_thread.values())
        return reserved_count == 0 or reserved_count + pixel_count <= self.capacity


reserve_pixels = PixelBudget(100_000_000).reserve_pixels
"""`PixelBudget.reserve_pixels` of the process-wide budget of 100 megapixels."""
