import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

from saljax_common.errors import SaljaxError, UsageError
from saljax_common.runtime import hosts, machine

ROOT = Path(__file__).parents[3]
JOB_SCRIPT = """
import os, sys, time
from launch.command import Command, main
from saljax_common.errors import UsageError
from saljax_common.runtime import hosts

def run_job(values, arguments):
    if arguments == ["preinitialized"]:
        import jax
        address, index = os.environ.pop("SALJAX_COORDINATOR"), int(os.environ["SALJAX_PROCESS_ID"])
        jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    index, count = hosts.join_job()
    print(index, count, flush=True)
    if arguments == ["sleep"]:
        time.sleep(100)
    if arguments == ["fail_outside_block"] and index:
        raise UsageError("Simulated failure.")
    with hosts.synchronize_hosts(), hosts.synchronize_hosts():
        if arguments == ["fail_inside_block"] and index:
            raise UsageError("Simulated failure.")
    return 0

main(Command("test", "", lambda values: None, run_job))
"""


@pytest.fixture
def start_two_hosts():
    processes = []

    def start_processes(scenario):
        with socket.create_server(("127.0.0.1", 0)) as server:
            job_env = {"SALJAX_COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}"}
        for index in "01":
            env = os.environ | job_env | {"SALJAX_PROCESSES": "2", "SALJAX_PROCESS_ID": index}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = [sys.executable, "-c", JOB_SCRIPT, scenario]
            processes.append(subprocess.Popen(command, env=env, cwd=ROOT, **options))
        return processes

    yield start_processes
    for process in processes:
        process.kill()


@pytest.mark.parametrize(
    ("scenario", "expected_statuses", "expected_messages"),
    [
        ("preinitialized", [0, 0], ["0 2", "1 2"]),
        ("fail_inside_block", [1, 2], ["host 1 failed", "Simulated failure."]),
        ("fail_outside_block", [1, 2], ["another host has left", "Simulated failure."]),
    ],
)
def test_hosts_exit_together_with_expected_statuses(
    start_two_hosts, scenario, expected_statuses, expected_messages
):
    processes = start_two_hosts(scenario)
    logs = [process.communicate(timeout=60)[0] for process in processes]
    assert [process.returncode for process in processes] == expected_statuses, logs
    assert all(
        text in log and "Traceback" not in log
        for text, log in zip(expected_messages, logs, strict=True)
    )


def test_sigterm_terminates_a_host(start_two_hosts):
    _, second_host = start_two_hosts("sleep")
    assert "1 2\n" in second_host.stdout
    second_host.terminate()
    assert second_host.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize(("index", "count"), [("2", "2"), ("-1", "2"), ("0", "")])
def test_join_job_rejects_out_of_range_process_id(monkeypatch, index, count):
    monkeypatch.setenv("SALJAX_COORDINATOR", "127.0.0.1:1")
    monkeypatch.setenv("SALJAX_PROCESS_ID", index)
    monkeypatch.setenv("SALJAX_PROCESSES", count)
    with pytest.raises(UsageError, match="from 0 to N-1"):
        hosts.join_job()


SLURM_BATCH_ENVIRONMENT = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "5",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_GPUS_ON_NODE": "4",
}
OPEN_MPI_ENVIRONMENT = {
    "OMPI_COMM_WORLD_SIZE": "5",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}
OPEN_MPI_4_ENVIRONMENT = OPEN_MPI_ENVIRONMENT | {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"
}
SLURM_STEP_ENVIRONMENT = SLURM_BATCH_ENVIRONMENT | {
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_TASKS_PER_NODE": "4,1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "3",
}


class ConnectionRequested(Exception):
    pass


@pytest.fixture
def join_mocked_job(monkeypatch):
    """Returns a function that runs JAX's detection in an environment, and opens no socket."""
    settings = {}

    def record_connection(address, process_id, **_):
        raise ConnectionRequested(process_id, settings["jax_cuda_visible_devices"])

    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    monkeypatch.setattr("jax._src.distributed.global_state", jax._src.distributed.State())
    monkeypatch.setattr("jax._src.distributed.config.update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    runtime = mock.Mock(get_distributed_runtime_client=record_connection)
    monkeypatch.setattr("jax._src.distributed._jax", runtime)

    def join_job(environment):
        for name, value in (environment | {"SALJAX_COORDINATOR": "auto"}).items():
            monkeypatch.setenv(name, value)
        hosts.join_job()

    return join_job


@pytest.mark.parametrize(
    ("environment", "expected_gpu_ids"),
    [
        pytest.param(OPEN_MPI_4_ENVIRONMENT, "3", id="mpirun"),
        pytest.param(SLURM_BATCH_ENVIRONMENT | OPEN_MPI_4_ENVIRONMENT, "3", id="mpirun in sbatch"),
        pytest.param(SLURM_STEP_ENVIRONMENT, "3", id="uneven srun"),
        pytest.param(SLURM_STEP_ENVIRONMENT | {"JAX_LOCAL_DEVICE_IDS": "0,1"}, "0,1", id="stated"),
    ],
)
def test_task_takes_the_gpu_of_its_local_rank(join_mocked_job, environment, expected_gpu_ids):
    with pytest.raises(ConnectionRequested) as error_info:
        join_mocked_job(environment)
    assert error_info.value.args == (3, expected_gpu_ids)


def test_open_mpi_5_without_mpi4py_is_reported_without_a_traceback(join_mocked_job, monkeypatch):
    monkeypatch.setattr("jax._src.clusters.Mpi4pyCluster.is_env_present", lambda: False)
    with pytest.raises(SaljaxError, match="requires mpi4py"):
        join_mocked_job(OPEN_MPI_ENVIRONMENT)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_limits_usable_cores(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_read_cpu_quotas", machine._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.count_usable_cores() == expected
