"""Measures the run time of functions, and the run time and memory of processes."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    """Holds the resource usage of a finished process.

    Attributes:
        seconds: The wall time.
        peak_mb: The peak resident memory, in MiB.
    """

    seconds: float
    peak_mb: float


def measure_min_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Calls `function` `repeats` times, and returns the minimum wall time in seconds."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_process(argv: Sequence[object], env: Mapping[str, str] | None = None) -> ResourceUsage:
    """Runs a command with its output captured.

    Args:
        argv: The executable and its arguments, each of which is converted to a string.
        env: Variables to add to the environment.

    Returns:
        The process's wall time and peak memory.

    Raises:
        RuntimeError: If the exit status is not 0. The message includes the end of the output.
    """
    with tempfile.TemporaryFile() as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, argv)), env={**os.environ, **(env or {})}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{argv} failed:\n{output.read().decode()[-2000:]}")
    return ResourceUsage(seconds, usage.ru_maxrss / 1024)
