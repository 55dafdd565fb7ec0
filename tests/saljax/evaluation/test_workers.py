"""Checks that worker processes give the same results and guarantees as threads."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import loky
import numpy as np
import pytest

from deepshallow_jax.inputs import prepare_inputs
from saljax.evaluation import compare, evaluate, jobs, outputs
from saljax_common import hashing, imaging
from saljax_common.datasets import Dataset, open_dataset
from saljax_common.errors import PictureError
from saljax_common.inference import devices
from saljax_common.inference.model import HostStage, Model
from saljax_common.runtime import workers
from tests import toy
from tests.dataset_files import save_array

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
IMAGE_COUNT = 400


@pytest.fixture
def worker_tasks(monkeypatch):
    """Uses processes for any job, lists their tasks, and checks that no resource is leaked."""
    futures, submit = [], loky.ProcessPoolExecutor.submit

    def record_task(*args):
        futures.append(submit(*args))
        return futures[-1]

    def choose_process_count(image_count, requested):
        return requested if image_count and requested > 1 else 0

    monkeypatch.setattr(loky.ProcessPoolExecutor, "submit", record_task)
    monkeypatch.setattr(jobs, "choose_process_count", choose_process_count)
    monkeypatch.setattr(outputs, "write_outputs", lambda *arguments: None)
    file_count, thread_count = count_shared_files(), threading.active_count()
    yield futures
    assert not list_workers() and count_shared_files() == file_count
    wait_until(lambda: threading.active_count() <= thread_count)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_proc_file(path):
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def list_children(pid="self"):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for path in paths for child in read_proc_file(path).split()}


def list_workers(pid="self"):
    """Excludes loky's resource trackers, which exit with their parent."""
    return {
        child
        for child in list_children(pid)
        if "LokyProcess" in read_proc_file(f"/proc/{child}/cmdline")
    }


def count_shared_files():
    descriptors = Path("/proc/self/fd").iterdir()
    return sum("memfd:saljax" in os.path.realpath(descriptor) for descriptor in descriptors)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Includes a corrupt image, a corrupt mask, a blank image and a transparent image."""
    directory = toy.write_disc_dataset(tmp_path_factory.mktemp("long") / "dataset", IMAGE_COUNT)
    (directory / "images/300.png").write_text("broken")
    (directory / "masks/310.png").write_text("broken")
    save_array(directory / "images/320.png", np.full((40, 48, 3), 99, np.uint8))
    rgba = np.random.default_rng(0).integers(0, 256, (40, 48, 4), np.uint8)
    save_array(directory / "images/330.png", rgba)
    return directory


@functools.cache
def create_device_stage():
    def scale_red_channel(params, batch):
        return {"saliency": batch["image"][..., 0] * params}

    return devices.DeviceStage(scale_red_channel, np.float32(1 / 301), ["image"], cpu_batch_size=5)


def create_model(callback=lambda: None):
    """Returns a model of a built-in host stage, a device stage and an unpicklable closure."""

    def square_map(state):
        callback()
        return {"saliency": state["saliency"] ** 2 * (state["rgb"][0, 0, 0] / np.float32(90))}

    stages = HostStage(functools.partial(prepare_inputs, 48, None)), create_device_stage()
    return Model("mixed", (*stages, HostStage(square_map)), "mixed")


def create_network_model():
    return Model("network", create_model().stages[:2])


def assert_same_result(actual, expected):
    np.testing.assert_array_equal(actual.rows, expected.rows)
    assert actual == expected and actual.failures == expected.failures


def call_on_nth(call_index, action):
    counter = itertools.count()
    return lambda: next(counter) == call_index and action()


def test_processes_match_threads(dataset, tmp_path, worker_tasks, caplog):
    maps = shutil.copytree(dataset / "masks", tmp_path / "maps")
    shutil.copy(maps / "00.png", maps / "350.png")
    pids = []
    methods = [create_model(lambda: pids.append(os.getpid())), maps, create_network_model()]
    results = compare(methods, [dataset], workers=3)
    # Each model has a decoding and a scoring task for each chunk, and the directory has one.
    assert len(worker_tasks) == 5 * len(range(0, IMAGE_COUNT, 32))
    assert "Worker processes failed" not in caplog.text
    assert pids == [os.getpid()] * (IMAGE_COUNT - 1)
    assert list(results[0].failures) == ["300", "310"]
    for pair in zip(results, compare(methods, [dataset], workers=1), strict=True):
        assert_same_result(*pair)


def test_accelerator_batches_match_cpu_batches(dataset, worker_tasks, monkeypatch):
    expected = evaluate(create_network_model(), dataset, workers=1)
    quantized_shapes, quantize_maps = [], devices.quantize_maps

    def record_quantization(maps):
        quantized_shapes.append(maps.shape)
        return quantize_maps(maps)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "quantize_maps", record_quantization)
    assert_same_result(evaluate(create_network_model(), dataset, workers=2), expected)
    # Of seven batches, those with the blank and with the transparent image stay float32.
    assert quantized_shapes == [(64, 48, 48)] * 5


def test_run_pipeline_accepts_process_executor(dataset, worker_tasks):
    model, paths = create_network_model(), [dataset / f"images/{i}.png" for i in range(295, 335)]
    with workers.ProcessExecutor(2) as executor:
        results = list(model.run_pipeline(paths, imaging.read_downscaled, slice, executor=executor))
    assert len(worker_tasks) == 4 and [path for path, _ in results] == paths
    assert isinstance(results.pop(5)[1], PictureError)
    for path, arguments in results:
        expected = model.compute_corrected_state(imaging.read_downscaled(path))["saliency"]
        np.testing.assert_array_equal(arguments.step, expected)


def test_threads_finish_the_job_after_a_worker_crash(dataset, worker_tasks, caplog):
    kill_worker = call_on_nth(150, lambda: os.kill(min(list_workers()), signal.SIGKILL))
    result = evaluate(create_model(kill_worker), dataset, workers=2)
    assert_same_result(result, evaluate(create_model(), dataset, workers=1))
    assert caplog.text.count("Worker processes failed") == 1 and "SIGKILL" in caplog.text


def test_interrupt_does_not_wait_for_workers_and_job_resumes(
    dataset, tmp_path, worker_tasks, caplog, request
):
    # A shell's background job ignores SIGINT, with which this test would never end.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def interrupt_job():
        os.kill(min(list_workers()), signal.SIGSTOP)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    caplog.set_level("INFO", "saljax")
    with pytest.raises(KeyboardInterrupt):
        evaluate(
            create_model(call_on_nth(300, interrupt_job)), dataset, output_dir=tmp_path, workers=2
        )
    assert worker_tasks and not list_workers()
    resumed = evaluate(create_model(), dataset, output_dir=tmp_path, workers=1)
    assert "resuming" in caplog.text
    assert_same_result(resumed, evaluate(create_model(), dataset, workers=1))


class CustomDataset(Dataset):
    """Is picklable, but may depend on state that a worker lacks."""

    name, fingerprint = "custom", "custom"

    def __init__(self, inner):
        self.inner, self.ids = inner, inner.ids

    def image(self, index):
        return self.inner.image(index)

    def read_stored_mask(self, index):
        return self.inner.read_stored_mask(index)


def test_custom_dataset_or_function_starts_no_process(disc_dataset, worker_tasks, monkeypatch):
    monkeypatch.setattr(loky, "ProcessPoolExecutor", None)
    assert evaluate(create_model(), CustomDataset(open_dataset(disc_dataset)), workers=2).complete
    assert evaluate(lambda rgb: rgb[..., 0], disc_dataset, workers=2).complete


def test_small_job_starts_no_process(dataset, monkeypatch):
    monkeypatch.setattr(loky, "ProcessPoolExecutor", None)
    assert evaluate(create_model(), dataset, workers=16).images == IMAGE_COUNT - 2


@pytest.mark.parametrize("executable", ["/nowhere/python", shutil.which("false")])
def test_threads_run_the_job_if_workers_cannot_start(
    disc_dataset, worker_tasks, monkeypatch, caplog, executable
):
    # This also starts loky's resource trackers, which need a valid executable.
    expected = evaluate(disc_dataset / "masks", disc_dataset, workers=2)
    monkeypatch.setattr(sys, "executable", executable)
    assert_same_result(evaluate(disc_dataset / "masks", disc_dataset, workers=2), expected)
    assert caplog.text.count("Worker processes failed") == 1


def test_threads_run_the_job_if_the_source_has_changed(
    disc_dataset, worker_tasks, monkeypatch, caplog
):
    monkeypatch.setattr(hashing, "hash_source_directory", lambda _: "outdated")
    assert evaluate(disc_dataset / "masks", disc_dataset, workers=2).complete
    assert "Worker processes failed" in caplog.text


UNGUARDED_SCRIPT = """
import sys, time
import saljax
from saljax.evaluation import jobs
from saljax.scoring import result_cache

with open(sys.argv[2], "a") as runs:
    runs.write("run")
jobs.choose_process_count = lambda *_: 2

def print_first_index_and_block(directory, image_results):
    print(next(image_results)[0], flush=True)
    time.sleep(600)

result_cache.append_records = print_first_index_and_block
saljax.evaluate(sys.argv[1] + "/masks", sys.argv[1])
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_script_needs_no_main_guard_and_leaves_no_orphan(disc_dataset, tmp_path, signal_number):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", disc_dataset, tmp_path / "runs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        first_index = script.stdout.readline()
        children, worker_pids = list_children(script.pid), list_workers(script.pid)
        script.send_signal(signal_number)
    assert first_index == "0\n" and len(worker_pids) == 2
    wait_until(lambda: not any(read_proc_file(f"/proc/{pid}/cmdline") for pid in children))
    assert (tmp_path / "runs").read_text() == "run"
    assert not list(Path("/dev/shm").glob(f"sem.loky-{script.pid}-*"))
