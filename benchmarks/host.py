"""Times the host work of `evaluate` and `predict`, with a mock device. It needs no GPU.

    python -m benchmarks.host --data=DATA_DIRECTORY

Worker processes scale with the cores, but the main process does not. All of its CPU time is
therefore counted as serial time, even where it holds no lock.
"""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import saljax
from benchmarks import inputs
from saljax.evaluation import jobs
from saljax.prediction.job import predict_files
from saljax.prediction.outputs import OutputOptions
from saljax.scoring import result_cache
from saljax_common import imaging
from saljax_common.inference import devices
from saljax_common.runtime.machine import count_usable_cores

_BATCH_SIZE = 64
_SMALL_IMAGE_COUNT = 3 * _BATCH_SIZE


class _MockDeviceStage(devices.DeviceStage):
    """Transfers each batch to the device, and returns precomputed maps.

    Attributes:
        timestamps: The process's CPU time and the wall time at each batch.
    """

    def __init__(self, maps: np.ndarray) -> None:
        self.maps = jax.device_put(maps)
        self.quantized_maps = devices.quantize_maps(self.maps)
        self.timestamps: list[tuple[float, float]] = []
        super().__init__(lambda *_: {}, None, ["image"], _BATCH_SIZE, _BATCH_SIZE)

    @property
    def _on_devices(self) -> Callable:  # type: ignore[override]
        def run_batch(batch: Any) -> Any:
            jax.block_until_ready(jax.device_put(batch))
            self.timestamps.append((time.process_time(), time.perf_counter()))
            return {"saliency": self.maps}

        return run_batch


class _Timing(NamedTuple):
    """Holds the timing of one job.

    Attributes:
        overhead_seconds: The main process's total CPU time outside the pipeline.
        seconds_per_image: The main process's CPU time per image inside the pipeline.
        images_per_second: The throughput of the pipeline, in wall time.
    """

    overhead_seconds: float
    seconds_per_image: float
    images_per_second: float


def _time_evaluation(
    model: saljax.Model, dataset_directory: Path, image_count: int, **options: Any
) -> _Timing:
    """Times `saljax.evaluate` with `options`."""
    stage: Any = model.stages[-1]
    stage.timestamps.clear()
    append_records, loop_seconds = result_cache.append_records, 0.0

    def append_records_timed(*args: Any) -> None:
        nonlocal loop_seconds
        loop_start_time = time.process_time()
        append_records(*args)
        loop_seconds += time.process_time() - loop_start_time

    start_time = time.process_time()
    with (
        mock.patch.object(result_cache, "append_records", append_records_timed),
        # Quantization would also run on the accelerator.
        mock.patch.object(devices, "quantize_maps", lambda _: stage.quantized_maps),
    ):
        saljax.evaluate(model, dataset_directory, **options)
    overhead_seconds = time.process_time() - start_time - loop_seconds
    return _summarize_timestamps(stage.timestamps, image_count, overhead_seconds)


def _time_prediction(
    model: saljax.Model, dataset_directory: Path, image_count: int, output_dir: str, workers: int
) -> _Timing:
    """Times `predict_files` with `workers` processes, or with threads if it is 0."""
    stage: Any = model.stages[-1]
    stage.timestamps.clear()
    run_pipeline, overhead_seconds = saljax.Model.run_pipeline, 0.0

    def run_pipeline_timed(*args: Any, **options: Any) -> Any:
        nonlocal overhead_seconds
        overhead_seconds = time.process_time() - start_time
        return run_pipeline(*args, **options)

    start_time = time.process_time()
    with (
        mock.patch.object(saljax.Model, "run_pipeline", run_pipeline_timed),
        mock.patch.object(saljax.Model, "choose_process_count", return_value=workers),
        mock.patch.object(devices, "quantize_maps", lambda _: stage.quantized_maps),
    ):
        paths = [dataset_directory / "images"]
        predict_files(
            lambda: model, paths, Path(output_dir), OutputOptions(), workers=workers or None
        )
    return _summarize_timestamps(stage.timestamps, image_count, overhead_seconds)


def _summarize_timestamps(
    timestamps: list[tuple[float, float]], image_count: int, overhead_seconds: float
) -> _Timing:
    """Returns per-image values for the middle third of a run, while the pipeline is full."""
    batch_count = image_count // _BATCH_SIZE
    first, last = batch_count // 3, 2 * batch_count // 3
    durations = np.subtract(timestamps[last], timestamps[first])
    cpu_seconds, wall_seconds = durations / ((last - first) * _BATCH_SIZE)
    return _Timing(overhead_seconds, cpu_seconds, 1 / wall_seconds)


def _make_mock_model(dataset_directory: Path) -> saljax.Model:
    """Returns the default model's first host stage, followed by a `_MockDeviceStage`."""
    model, dataset = saljax.load(), saljax.open_dataset(dataset_directory)
    maps = [model.compute_state(imaging.read_rgb(dataset.image(i)))["saliency"] for i in range(8)]
    mock_stage = _MockDeviceStage(np.stack(maps * (_BATCH_SIZE // len(maps))))
    return dataclasses.replace(model, stages=(model.stages[0], mock_stage))


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = inputs.make_parser(__doc__)
    parser.add_argument("--batches", type=int, default=48)
    parser.add_argument("--workers", type=int, help="defaults to the usable cores")
    parser.add_argument("--no_threads", action="store_true", help="omit the rows for threads")
    args = parser.parse_args()
    model, large_image_count = _make_mock_model(args.data / "ECSSD"), args.batches * _BATCH_SIZE
    image_counts = _SMALL_IMAGE_COUNT, large_image_count
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {count: Path(temporary_directory, str(count)) for count in image_counts}
        for count, directory in directories.items():
            for subdirectory in ("images", "masks"):
                sources = sorted((args.data / "ECSSD" / subdirectory).iterdir())
                inputs.make_symlink_directory(sources, count, directory / subdirectory)

        def print_row(label: str, time_job: Callable, writes_outputs: bool, workers: int) -> None:
            small, large = (
                time_job(
                    model,
                    directories[count],
                    count,
                    output_dir=tempfile.mkdtemp(dir=temporary_directory)
                    if writes_outputs
                    else None,
                    workers=workers,
                )
                for count in image_counts
            )
            # The difference between the two runs excludes the constant overhead.
            extra_seconds = max(large.overhead_seconds - small.overhead_seconds, 0)
            overhead = extra_seconds / (large_image_count - _SMALL_IMAGE_COUNT)
            timings = large.seconds_per_image, overhead, large.seconds_per_image + overhead
            cells = " | ".join(f"{1e3 * seconds:.3f} ms" for seconds in timings)
            print(f"| {label} | {cells} | {large.images_per_second:.0f} |", flush=True)

        workers = args.workers or count_usable_cores()
        warm_up_arguments = model, directories[_SMALL_IMAGE_COUNT], _SMALL_IMAGE_COUNT
        _time_evaluation(*warm_up_arguments, output_dir=tempfile.mkdtemp(dir=temporary_directory))
        print("| Main process CPU time per image | Loop | Overhead | Total | Images/s |")
        print("|---|--:|--:|--:|--:|")
        for process_count in (workers,) if args.no_threads else (0, workers):
            mode = f"{process_count} processes" if process_count else "threads"
            with mock.patch.object(jobs, "choose_process_count", return_value=process_count):
                print_row(f"`evaluate`, {mode}", _time_evaluation, False, workers)
                if process_count:
                    print_row(
                        f"`evaluate` with every output, {mode}", _time_evaluation, True, workers
                    )
            print_row(f"`predict`, {mode}", _time_prediction, True, process_count)


if __name__ == "__main__":
    main()
