"""Training in subprocesses: multiple devices, multiple hosts and signals."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from saljax_common.datasets import open_dataset
from saljax_common.serialization import read_model
from saljax_common.training import loop
from tests import toy

CONFIG_CHANGES = {"steps": 60, "validate_every": 20, "checkpoint_every": 20}


def start_training(dataset, workdir, device_count=1, env=None, **changes):
    xla_env = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={device_count}"}
    arguments = [f"{name}={value}" for name, value in (CONFIG_CHANGES | changes).items()]
    return subprocess.Popen(
        [sys.executable, "-m", "tests.toy", dataset, workdir, *arguments],
        cwd=Path(toy.__file__).parents[1],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **xla_env, **(env or {})},
        stderr=subprocess.PIPE,
        text=True,
    )


def start_hosts(dataset, workdir):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job_env = {
            "SALJAX_COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}",
            "SALJAX_PROCESSES": "2",
        }
    return [
        start_training(dataset, workdir, env=job_env | {"SALJAX_PROCESS_ID": str(i)})
        for i in range(2)
    ]


def wait_for_log_line(process, text):
    assert any(text in line for line in process.stderr)


def wait_for_exit(process, expected_exit_code=0):
    try:
        log = process.communicate(timeout=300)[1]
    finally:
        process.kill()  # A deadlocked process must not outlive the test.
    assert process.returncode == expected_exit_code, log
    return log


def assert_last_params_close(workdir, expected, atol):
    for name, array in flatten_dict(read_model(workdir / "last").params).items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=atol)


@pytest.fixture(scope="module")
def expected_params(disc_dataset, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference")
    loop.run_training(
        toy.make_task(toy.Config(**CONFIG_CHANGES)), open_dataset(disc_dataset), workdir
    )
    return flatten_dict(read_model(workdir / "last").params)


def test_sigterm_checkpoint_resumes_on_four_devices(disc_dataset, expected_params, tmp_path):
    process = start_training(disc_dataset, tmp_path, checkpoint_every=1000)
    wait_for_log_line(process, "step 2/60")
    process.terminate()
    assert "on SIGTERM" in wait_for_exit(process, 1)
    resumed_process = start_training(disc_dataset, tmp_path, device_count=4)
    assert "resuming from step" in wait_for_exit(resumed_process)
    assert_last_params_close(tmp_path, expected_params, 1e-5)


def test_two_hosts_stop_on_sigterm_and_match_single_device(disc_dataset, expected_params, tmp_path):
    tmp_path /= "run[1]"
    primary_host, secondary_host = start_hosts(disc_dataset, tmp_path)
    wait_for_log_line(primary_host, "step 2/60")
    secondary_host.terminate()
    assert all("on SIGTERM" in wait_for_exit(host, 1) for host in (primary_host, secondary_host))
    assert "resuming from step" in "".join(map(wait_for_exit, start_hosts(disc_dataset, tmp_path)))
    assert_last_params_close(tmp_path, expected_params, 1e-5)


def test_resume_is_exact_after_sigkill_during_checkpoint(disc_dataset, expected_params, tmp_path):
    for step in (3, 7):
        process = start_training(disc_dataset, tmp_path, checkpoint_every=1)
        wait_for_log_line(process, f"step {step}/60")
        while not list(tmp_path.glob("checkpoints/*tmp*")) and process.poll() is None:
            pass
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
    wait_for_exit(start_training(disc_dataset, tmp_path))
    assert_last_params_close(tmp_path, expected_params, 0)
