"""Deferred SIGTERM handling, so that all hosts stop after the same step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


@contextlib.contextmanager
def defer_sigterm() -> Iterator[Callable[[], bool]]:
    """Records SIGTERM instead of exiting, if called on the main thread.

    Yields:
        A function that returns whether any host has received SIGTERM. It is a collective
        operation: every host must call it at the same steps.
    """
    sigterm_event = threading.Event()

    def has_received_sigterm() -> bool:
        if jax.process_count() == 1:
            return sigterm_event.is_set()
        return bool(multihost_utils.process_allgather(np.array(sigterm_event.is_set())).any())

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_event.set())
            stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
        yield has_received_sigterm
