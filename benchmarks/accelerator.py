"""Times `evaluate`, `predict` and `train` on a GPU, from JPEG files, as whole processes.

    python -m benchmarks.accelerator --dataset=DUTS-TR

The dataset has images/*.jpg and masks/*.png, which are repeated as often as needed. Nothing is
downloaded. The comparison of training needs torch.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.inputs import make_symlink_directory
from benchmarks.timing import run_process

_SALJAX_COMMAND = sys.executable, "-m", "saljax"
_PEER_SCRIPT = Path(__file__).with_name("peer_resnet.py")
_SHORT_RUN_DIVISOR = 8
_STEP_PATTERN = re.compile(r"step (\d+)/\d+: .* s/step")


def _link_dataset(source: Path, image_count: int, directory: Path) -> Path:
    images = sorted((source / "images").glob("*.jpg"))
    masks = [source / "masks" / f"{image.stem}.png" for image in images]
    make_symlink_directory(images, image_count, directory / "images")
    make_symlink_directory(masks, image_count, directory / "masks")
    return directory


def _print_inference_rows(args: argparse.Namespace, directory: Path) -> None:
    """Prints each command's rate as a whole process, and between a short and a long run."""
    env = {"SALJAX_CACHE_DIR": str(directory / "inference_cache")}
    counts = args.images // _SHORT_RUN_DIVISOR, args.images
    short, long = (_link_dataset(args.dataset, count, directory / str(count)) for count in counts)

    def time_command(command: str, dataset: Path) -> float:
        source = f"--dataset={dataset}" if command == "evaluate" else dataset / "images"
        flags = f"--model={args.model}", f"--output_dir={tempfile.mkdtemp(dir=directory)}"
        return run_process([*_SALJAX_COMMAND, command, source, *flags], env).seconds

    _print_row(
        f"`evaluate`, {counts[0]} images, cold caches", f"{time_command('evaluate', short):.1f} s"
    )
    for command, result in (("evaluate", "the nine metrics"), ("predict", "PNG maps")):
        # The long run is first, so any compilation that remains lowers its rates.
        long_seconds, short_seconds = time_command(command, long), time_command(command, short)
        steady_rate = (counts[1] - counts[0]) / (long_seconds - short_seconds)
        label = f"`{command}`, JPEG files to {result}"
        _print_row(f"{label}: {counts[1]} images", f"{counts[1] / long_seconds:.0f} images/s")
        _print_row(f"{label}: without startup", f"{steady_rate:.0f} images/s")


def _time_training_reports(
    flags: Sequence[str], last_step: int, cache_directory: Path
) -> list[tuple[int, float]]:
    """Trains until `last_step`, and returns each report's step and seconds since the start."""
    command = [*_SALJAX_COMMAND, "train", "deepshallow", f"--steps={last_step}", *flags]
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env["SALJAX_CACHE_DIR"] = str(cache_directory)
    reports, start_time = [], time.perf_counter()
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            for line in process.stderr or ():
                seconds = time.perf_counter() - start_time
                print(f"{seconds:6.1f} s: {line}", end="", file=sys.stderr)
                if match := _STEP_PATTERN.search(line):
                    reports.append((int(match[1]), seconds))
                    if int(match[1]) == last_step:
                        return reports
        finally:  # The last validation and checkpoint are not timed.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    raise RuntimeError(f"{command} exited before step {last_step}.")


def _print_training_rows(args: argparse.Namespace, directory: Path) -> None:
    dataset = _link_dataset(args.dataset, args.training_images, directory / "training")
    overrides = "pretrained=", "micro_batches=1", f"size={args.size}", *args.set
    flags = [
        "--config=paper",
        f"--dataset={dataset}",
        f"--workdir={directory / 'workdir'}",
        f"--batch_size={args.batch_size}",
        *(f"--set={override}" for override in overrides),
    ]
    reports = _time_training_reports(flags, args.steps, directory / "training_cache")
    _print_row(
        f"ResNet-101: from the command to step {reports[0][0]}, cold caches",
        f"{reports[0][1]:.0f} s",
    )
    (first_step, first_seconds), (last_step, last_seconds) = reports[len(reports) // 4], reports[-1]
    rate = args.batch_size * (last_step - first_step) / (last_seconds - first_seconds)
    _print_row("ResNet-101: `train`", f"{rate:.0f} images/s")
    peer_arguments = map(str, (args.batch_size, args.size, max(args.steps // 5, 1)))
    peer_rate = float(subprocess.check_output([args.torch_python, _PEER_SCRIPT, *peer_arguments]))
    _print_row("ResNet-101: eager PyTorch", f"{peer_rate:.0f} images/s")
    _print_row("ResNet-101: ratio", f"{rate / peer_rate:.2f}×")


def _print_row(label: str, value: str) -> None:
    print(f"| {label} | {value} |", flush=True)


def main() -> None:
    """Runs the benchmark, and prints a Markdown table. The training log goes to stderr."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="the directory of the dataset")
    parser.add_argument("--model", default="deepshallow-vit")
    parser.add_argument("--images", type=int, default=24_000, help="0 skips evaluate and predict")
    parser.add_argument("--steps", type=int, default=200, help="0 skips training")
    parser.add_argument("--training_images", type=int, default=5000, help="over both splits")
    parser.add_argument("--batch_size", type=int, default=30, help="for training")
    parser.add_argument("--size", type=int, default=224, help="for training")
    parser.add_argument("--set", action="append", default=[], help="FIELD=VALUE for training")
    parser.add_argument("--torch_python", default=sys.executable, help="a Python that has torch")
    args = parser.parse_args()
    print("| Measurement | Result |\n|---|--:|")
    with tempfile.TemporaryDirectory() as directory:
        if args.images:
            _print_inference_rows(args, Path(directory))
        if args.steps:
            _print_training_rows(args, Path(directory))


if __name__ == "__main__":
    main()
