"""Initialization and synchronization of multi-host jobs, through `jax.distributed`."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator

from saljax_common.errors import SaljaxError, UsageError

_SYNCHRONIZED_NOTE = "This error was reported to every host of the job."


def join_job() -> tuple[int, int]:
    """Joins the job that the caller initialized, or else the one that the environment describes.

    `SALJAX_COORDINATOR` is either `HOST:PORT`, together with `SALJAX_PROCESSES` and
    `SALJAX_PROCESS_ID`, or `auto`, with which JAX reads them from Slurm, Open MPI or a TPU pod.
    With `auto`, JAX also assigns each task the GPU of its local rank, or `JAX_LOCAL_DEVICE_IDS`.

    Returns:
        This host's index and the number of hosts: (0, 1) if there is no multi-host job.

    Raises:
        UsageError: If the environment variables are invalid.
        SaljaxError: If the job cannot be joined, or another host has left it.
    """
    if not _is_distributed():
        if not (coordinator := os.environ.get("SALJAX_COORDINATOR")):
            return 0, 1
        _initialize_job(coordinator)
    return _connect_hosts()


@contextlib.contextmanager
def synchronize_hosts() -> Iterator[None]:
    """Ends a block with a barrier, at which every host raises if the block raised on any host.

    The block must contain no other collective operation, except for a nested `synchronize_hosts`.

    Yields:
        None.

    Raises:
        SaljaxError: If the block raised only on other hosts, or another host has left the job.
    """
    if join_job()[1] == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        if not is_error_synchronized(error):
            _gather_failed_hosts(True)
            error.add_note(_SYNCHRONIZED_NOTE)
        raise
    if failed_hosts := _gather_failed_hosts(False):
        remote_error = SaljaxError(f"Stopped because host {failed_hosts[0]} failed: see its log.")
        remote_error.add_note(_SYNCHRONIZED_NOTE)
        raise remote_error


def is_error_synchronized(error: BaseException) -> bool:
    """Returns whether this host can exit with `error` without leaving another host blocked."""
    return not _is_distributed() or _SYNCHRONIZED_NOTE in getattr(error, "__notes__", ())


def _is_distributed() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _initialize_job(coordinator: str) -> None:
    options = {} if coordinator == "auto" else _read_manual_options(coordinator)
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise UsageError(
            f"SALJAX_COORDINATOR={coordinator} found no job ({error}): set it to HOST:PORT, or run "
            "under Slurm, Open MPI or a TPU pod."
        ) from error
    except RuntimeError as error:  # For example, Open MPI 5 without mpi4py.
        raise SaljaxError(
            f"SALJAX_COORDINATOR={coordinator} cannot join its job: {error}"
        ) from error


def _read_manual_options(coordinator: str) -> dict:
    """Returns the arguments of `jax.distributed.initialize` for an explicit coordinator address."""
    index, count = (os.environ.get(f"SALJAX_{name}", "") for name in ("PROCESS_ID", "PROCESSES"))
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count) < 2**31):
        raise UsageError(
            "SALJAX_PROCESSES must be the number of hosts N, and SALJAX_PROCESS_ID must be from 0 "
            f"to N-1, got {count!r} and {index!r}."
        )
    if not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise UsageError(f"SALJAX_COORDINATOR must be HOST:PORT or auto, got {coordinator!r}.")
    is_loopback = coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": coordinator,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator if is_loopback else None,
    }


@functools.cache
def _connect_hosts() -> tuple[int, int]:
    """Runs the first collective, which opens the connections and has a much shorter timeout."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.default_backend() == "cpu":
        # Gloo's all-reduce deadlocks when a CPU job loads executables from the persistent cache.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    _gather_failed_hosts(False)
    return jax.process_index(), jax.process_count()


def _gather_failed_hosts(has_failed: bool) -> list[int]:
    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    try:
        return np.flatnonzero(multihost_utils.process_allgather(np.array(has_failed))).tolist()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise SaljaxError("Stopped because another host has left the job.") from error
