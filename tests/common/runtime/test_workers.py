import functools
import operator
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from saljax_common.runtime import machine, workers

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture(scope="module")
def executor():
    with workers.ProcessExecutor(1) as executor:
        yield executor


@pytest.mark.parametrize(
    ("core_count", "requested", "memory_gb", "image_count", "expected"),
    [
        (16, None, 64, 1000, 16),
        (16, None, 64, 999, 0),
        (2, None, 64, 3000, 2),
        (2, None, 64, 2999, 0),
        (2, 16, 64, 2999, 0),
        (16, 1, 64, 10**6, 0),
        (16, None, 2, 10**6, 4),
        (256, None, 512, 10**6, 64),
    ],
)
def test_process_count_follows_job_size_cores_and_memory(
    monkeypatch, core_count, requested, memory_gb, image_count, expected
):
    monkeypatch.setattr(workers, "count_usable_cores", lambda: core_count)
    monkeypatch.setattr(workers, "get_memory_limit", lambda: memory_gb * 2**30)
    assert workers.choose_process_count(image_count, requested) == expected


def test_frozen_application_uses_no_processes(monkeypatch):
    assert workers.choose_process_count(10**6, 2) == 2
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert workers.choose_process_count(10**6, 2) == 0


def test_arrays_round_trip_and_survive_later_messages(executor):
    rng, messages = np.random.default_rng(0), []
    for size in (1, 333, 70, 901, 2):
        array = rng.random((size, size), np.float32)
        messages.append(
            {"unaligned": np.ones(4099, np.uint8), "map": array, "views": [array.T, array[::2]]}
        )
    results = list(executor.map(dict, messages))
    np.testing.assert_equal(results, messages)
    assert all(result["map"].flags.aligned for result in results)
    assert not np.shares_memory(results[1]["map"], messages[1]["map"])


def test_custom_functions_and_arguments_stay_in_the_parent_process(executor):
    assert executor.submit(os.getpid).result() != os.getpid()
    assert executor.submit(lambda: os.getpid()).result() == os.getpid()
    assert executor.submit(operator.call, lambda: os.getpid()).result() == os.getpid()


def test_worker_exception_propagates_and_leaves_the_worker_running(executor):
    pid = executor.submit(os.getpid).result()
    with pytest.raises(ValueError, match="not a number"):
        executor.submit(int, "not a number").result()
    assert executor.submit(os.getpid).result() == pid


def test_worker_ignores_sigint(executor):
    pid = executor.submit(os.getpid).result()
    os.kill(pid, signal.SIGINT)
    assert executor.submit(os.getpid).result() == pid


def test_pickle_for_worker_rejects_custom_code():
    assert workers.pickle_for_worker(functools.partial(machine.count_usable_cores, np.eye(2)))
    assert not workers.pickle_for_worker(
        functools.partial(machine.count_usable_cores, pytest.approx)
    )
    assert workers.pickle_for_worker(socket.socket) and not workers.pickle_for_worker(sys.stdout)


RESERVE_SCRIPT = """
import fcntl, os, sys
from saljax_common.runtime import workers

lockf = fcntl.lockf
fcntl.lockf = lambda file, mode, *span: lockf(file, mode | fcntl.LOCK_NB, *span)
os.getpid = lambda: 1
os.environ[workers._LOCK_FILE_VARIABLE] = str(os.open(sys.argv[1], os.O_WRONLY))
workers.reserve_shared_budget(int(sys.argv[2]), 100).__enter__()
"""


@pytest.mark.parametrize(("amount", "is_available"), [(50, True), (51, False), (500, False)])
def test_workers_share_one_budget(tmp_path, monkeypatch, amount, is_available):
    with (tmp_path / "locks").open("w") as lock_file:
        monkeypatch.setenv(workers._LOCK_FILE_VARIABLE, str(lock_file.fileno()))
        monkeypatch.setattr(os, "getpid", lambda: 0)
        with workers.reserve_shared_budget(50, 100):
            command = [sys.executable, "-c", RESERVE_SCRIPT, lock_file.name, str(amount)]
            process = subprocess.run(command, capture_output=True)
    assert (process.returncode == 0, b"BlockingIOError" in process.stderr) == (
        is_available,
        not is_available,
    )


def test_worker_inherits_the_lock_file(executor):
    descriptor = int(executor.submit(os.getenv, workers._LOCK_FILE_VARIABLE).result())
    assert os.path.samestat(executor.submit(os.fstat, descriptor).result(), os.fstat(descriptor))


def test_get_memory_limit_reads_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.get_memory_limit() > 2**20
    (tmp_path / "memory.max").write_text("1048576\n")
    assert machine.get_memory_limit() == 2**20
