"""Compares the nine metrics with PySODMetrics on the same files: agreement, speed and memory."""

import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import saljax
from benchmarks import inputs
from benchmarks.timing import ResourceUsage, measure_min_seconds, run_process
from saljax_common import imaging
from saljax_common.runtime.parallel import map_on_threads

_PEER_SCRIPT = Path(__file__).with_name("peer_scores.py")

ExamplePaths = tuple[Path, Path, Path]
"""The paths of an image, its mask and its map."""


def main() -> None:
    """Runs the benchmark, and prints Markdown tables."""
    parser = inputs.make_parser(__doc__)
    parser.add_argument("--images", type=int, default=1000, help="for the whole-process comparison")
    args = parser.parse_args()
    sod_directory, maps_directory = args.data / "SOD", args.data / "maps/PiCANet/SOD"
    examples = [
        (
            sod_directory / "images" / f"{mask_path.stem}.jpg",
            mask_path,
            maps_directory / mask_path.name,
        )
        for mask_path in sorted((sod_directory / "masks").glob("*.png"))
    ]
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    peer_python = args.peers / "pysodmetrics/bin/python"
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        # This runs first, because a child's peak memory starts at its parent's.
        _print_memory(examples, work_directory)
        dataset = _write_varied_dataset(args.data / "ECSSD", work_directory / "varied")
        _print_agreement(dataset, peer_python)

        print("\n| Nine metrics, from files | saljax | PySODMetrics | Ratio |\n|---|--:|--:|--:|")
        dataset = _link_dataset(examples, len(examples), work_directory / "sod")
        os.sched_setaffinity(0, cores[:1])
        _print_speed("one core", dataset, peer_python, 1)
        os.sched_setaffinity(0, cores)
        _print_speed("two cores, the peer in two processes", dataset, peer_python, 2)
        dataset = _write_upscaled_dataset(examples[:2], work_directory / "upscaled")
        _print_speed("12 megapixels, two cores", dataset, peer_python, 2)
        dataset = _link_dataset(examples, args.images, work_directory / "whole_process")
        seconds = _run_saljax(dataset).seconds
        peer_seconds = _run_peer(dataset, peer_python, 1)[0].seconds
        label = f"whole process, {args.images} images, with the report; the peer in one process"
        ratio = peer_seconds / seconds
        print(f"| {label} | {seconds:.1f} s | {peer_seconds:.1f} s | {ratio:.1f}× |")


def _print_memory(examples: list[ExamplePaths], work_directory: Path) -> None:
    _run_saljax(_link_dataset(examples, 2, work_directory / "warmup"))
    print("| Images | Peak memory of `saljax evaluate` | Time |\n|--:|--:|--:|")
    for image_count in (1000, 10_000):
        usage = _run_saljax(_link_dataset(examples, image_count, work_directory / str(image_count)))
        print(f"| {image_count} | {usage.peak_mb:.0f} MB | {usage.seconds:.1f} s |", flush=True)


def _print_agreement(dataset: Path, peer_python: Path) -> None:
    rows = saljax.evaluate(dataset / "maps", dataset).rows
    _, peer_result = _run_peer(dataset, peer_python, 2)
    errors = np.abs(rows - np.array(peer_result["rows"])).max(axis=0)
    print("\n| Maximum difference from PySODMetrics | MAE, F and S | Weighted F | E |")
    print("|---|--:|--:|--:|")
    cells = f"{errors[[0, 1, 2, 3, 5]].max():.0e} | {errors[4]:.0e} | {errors[6:].max():.0e}"
    print(f"| {len(rows)} maps of ECSSD, per image | {cells} |")


def _print_speed(label: str, dataset: Path, peer_python: Path, workers: int) -> None:
    seconds = measure_min_seconds(
        lambda: saljax.evaluate(dataset / "maps", dataset, workers=workers)
    )
    _, peer_result = _run_peer(dataset, peer_python, workers)
    peer_seconds, image_count = peer_result["seconds"], len(peer_result["rows"])
    cells = " | ".join(f"{1e3 * total / image_count:.1f} ms" for total in (seconds, peer_seconds))
    print(f"| {label} | {cells} | {peer_seconds / seconds:.1f}× |", flush=True)


def _run_peer(dataset: Path, peer_python: Path, process_count: int) -> tuple[ResourceUsage, dict]:
    """Runs `peer_scores.py`, and returns its resource usage and its parsed result file."""
    result_path = dataset / "peer.json"
    arguments = dataset / "maps", dataset / "masks", process_count, result_path
    usage = run_process([peer_python, "-P", _PEER_SCRIPT, *arguments])
    return usage, json.loads(result_path.read_text())


def _run_saljax(dataset: Path) -> ResourceUsage:
    flags = [f"--dataset={dataset}", f"--maps={dataset}/maps", f"--output_dir={dataset}/outputs"]
    return run_process([sys.executable, "-m", "saljax_launch.evaluate", *flags])


def _make_example_paths(dataset: Path, index: int) -> Iterator[Path]:
    """Yields the paths of image `index`, its mask and its map, and creates their directories."""
    for subdirectory, extension in (("images", "jpg"), ("masks", "png"), ("maps", "png")):
        (dataset / subdirectory).mkdir(parents=True, exist_ok=True)
        yield dataset / subdirectory / f"{index:05}.{extension}"


def _link_dataset(examples: list[ExamplePaths], image_count: int, dataset: Path) -> Path:
    for index, sources in zip(range(image_count), itertools.cycle(examples)):
        for path, source in zip(_make_example_paths(dataset, index), sources, strict=True):
            path.symlink_to(source.absolute())
    return dataset


def _write_upscaled_dataset(examples: list[ExamplePaths], dataset: Path) -> Path:
    for index, sources in enumerate(examples):
        for path, source in zip(_make_example_paths(dataset, index), sources, strict=True):
            Image.open(source).resize((4000, 3000)).save(path, compress_level=1)
    return dataset


def _write_varied_dataset(source_directory: Path, dataset: Path, image_count: int = 120) -> Path:
    """Writes a dataset whose maps cycle through RBD's, blurred masks, noise and gray images."""
    source, rbd = saljax.open_dataset(source_directory), saljax.load("rbd")

    def write_example(index: int) -> None:
        rgb, mask = imaging.read_rgb(source.image(index)), source.mask(index)
        mask_image = Image.fromarray(mask.astype(np.uint8) * 255)
        noise = np.random.default_rng(index).integers(40, 200, mask.shape, np.uint8)
        map_factories = (
            lambda: Image.fromarray(imaging.quantize_map(rbd(rgb), mask.shape)),
            lambda: mask_image.filter(ImageFilter.GaussianBlur(6)),
            lambda: Image.fromarray(noise),
            lambda: Image.fromarray(rgb).convert("L"),
        )
        images = Image.fromarray(rgb), mask_image, map_factories[index % len(map_factories)]()
        for path, image in zip(_make_example_paths(dataset, index), images, strict=True):
            image.save(path, compress_level=1)

    list(map_on_threads(write_example, range(image_count)))
    return dataset


if __name__ == "__main__":
    main()
