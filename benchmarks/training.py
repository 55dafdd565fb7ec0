"""Measures training: step time and data wait, memory by dataset size, and resuming after kills."""

import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.inputs import SALJAX_EXECUTABLE, make_parser, make_symlink_directory
from benchmarks.timing import run_process
from saljax_common.serialization import read_model

# A small BS-SAE. Its run has three phases, and spends most of its time writing checkpoints.
_SMALL_MODEL_ARGUMENTS = ["bsfe", "--batch_size=8", "--set=hidden=64,32", "--set=patches=16"]
_PRESET_ARGUMENTS = {
    "vit": ["deepshallow", "--config=vit", "--batch_size=8", "--steps=4"],
    "resnet18": ["deepshallow", "--config=resnet18", "--batch_size=4", "--steps=4"],
    "compact": ["bsfe", "--config=compact", "--steps=12"],
}
# Captures the step time and the data wait in a line of `TrainingMonitor.report_training`.
_PROGRESS_PATTERN = re.compile(r"([\d.]+ s)/step \(([\d.]+%)")


def _link_dataset(source: Path, image_count: int, work_directory: Path) -> Path:
    dataset = work_directory / f"dataset{image_count}"
    for subdirectory in ("images", "masks"):
        paths = sorted((source / subdirectory).iterdir())
        make_symlink_directory(paths, image_count, dataset / subdirectory)
    return dataset


def _make_command(arguments: list[str], dataset: Path, workdir: Path) -> list[str]:
    path_flags = [f"--dataset={dataset}", f"--workdir={workdir}"]
    return [str(SALJAX_EXECUTABLE), "train", *arguments, *path_flags]


def _print_step_times(dataset: Path, work_directory: Path) -> None:
    print("| Preset | Last step | Waiting for data |\n|---|--:|--:|")
    for name, arguments in _PRESET_ARGUMENTS.items():
        command = _make_command(arguments, dataset, work_directory / name)
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        step_time, data_wait = _PROGRESS_PATTERN.findall(log)[-1]
        print(f"| `{' '.join(arguments[1:-1])}` | {step_time} | {data_wait} |", flush=True)


def _print_memory(source: Path, warmup_dataset: Path, work_directory: Path) -> None:
    print("\n| Training images | Peak memory |\n|--:|--:|")
    arguments = [*_SMALL_MODEL_ARGUMENTS, "--steps=300"]
    # This fills the compilation cache. Otherwise, compilation would determine the peak.
    run_process(_make_command(arguments, warmup_dataset, work_directory / "warmup"))
    for image_count in (3000, 30_000):
        dataset = _link_dataset(source, image_count, work_directory)
        usage = run_process(_make_command(arguments, dataset, work_directory / f"run{image_count}"))
        print(f"| {image_count} | {usage.peak_mb:.0f} MB |", flush=True)


def _print_kill_recovery(dataset: Path, work_directory: Path, kill_count: int) -> None:
    """Compares the params of a repeatedly killed run with those of an uninterrupted run."""
    arguments = [*_SMALL_MODEL_ARGUMENTS, f"--steps={10 * kill_count}", "--set=pretrain_epochs=20"]
    reference_workdir, killed_workdir = work_directory / "reference", work_directory / "killed"
    run_process(_make_command(arguments, dataset, reference_workdir))
    command = _make_command([*arguments, "--checkpoint_every=2"], dataset, killed_workdir)
    partial_write_count = sum(_kill_run(command, killed_workdir) for _ in range(kill_count))
    run_process(command)
    is_identical = all(
        read_model(reference_workdir / name).checksum == read_model(killed_workdir / name).checksum
        for name in ("best", "last")
    )
    status = "bitwise identical" if is_identical else "DIFFERENT"
    print(f"\n{kill_count} kills, {partial_write_count} during a checkpoint write: {status}")


def _kill_run(command: list[str], workdir: Path) -> bool:
    """Starts a run, and kills it at a random time after its first progress report.

    Returns:
        Whether `workdir` contains a partially written checkpoint.
    """
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        if not any(map(_PROGRESS_PATTERN.search, process.stderr)):
            raise RuntimeError(f"The run in {workdir} exited before it could be killed.")
        time.sleep(random.uniform(0, 1.5))
        process.kill()
    return any(workdir.glob("checkpoints/*tmp*"))


def main() -> None:
    """Runs the benchmark, and prints Markdown tables."""
    parser = make_parser(__doc__)
    parser.add_argument("--parts", default="pace,memory,kills")
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        source, work_directory = args.data / "ECSSD", Path(temporary_directory)
        small_dataset = _link_dataset(source, 40, work_directory)
        if "pace" in args.parts:
            _print_step_times(small_dataset, work_directory)
        if "memory" in args.parts:
            _print_memory(source, small_dataset, work_directory)
        if "kills" in args.parts:
            _print_kill_recovery(small_dataset, work_directory, args.kills)


if __name__ == "__main__":
    main()
