"""Times each model, output and figure on small and large images, in the command and in Python.

The baseline is the first row: the default model's maps, which `photos` compares with rembg.
"""

import collections
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import saljax
from benchmarks.inputs import SALJAX_EXECUTABLE, make_parser, make_symlink_directory
from benchmarks.timing import measure_min_seconds, run_process
from saljax.registry import DEFAULT_MODEL

_OUTPUT_FUNCTIONS: dict[str, Callable[[Path, Any], object]] = {
    "map": lambda path, saliency: None,
    "mask": lambda path, saliency: saljax.mask(saliency),
    "overlay": saljax.overlay,
    "thumbnail": saljax.thumbnail,
    "boxes": saljax.boxes,
    "cutout": saljax.cutout,
}


def _compute_outputs(model: saljax.Model, output_kind: str, paths: list[Path]) -> None:
    maps_or_models = itertools.repeat(model) if output_kind == "cutout" else model.map(paths)
    collections.deque(map(_OUTPUT_FUNCTIONS[output_kind], paths, maps_or_models), maxlen=0)


def _print_predict_rows(input_directories: list[Path], output_directory: Path) -> None:
    cases: list[tuple[str, str, bool | None]] = [
        *((DEFAULT_MODEL, output_kind, None) for output_kind in _OUTPUT_FUNCTIONS),
        (DEFAULT_MODEL, "map", True),
        *((name, "map", None) for name in saljax.MODELS if not DEFAULT_MODEL.endswith(name)),
    ]
    for name, output_kind, mssf in cases:
        model = saljax.load(name, mssf=mssf)
        command = [SALJAX_EXECUTABLE, "predict", f"--model={name}", f"--output={output_kind}"]
        command += [
            f"--output_dir={output_directory}",
            "--overwrite",
            *(["--mssf"] if mssf else []),
        ]
        cells = []
        for directory in input_directories:
            paths = sorted(directory.iterdir())
            _compute_outputs(model, output_kind, paths[:8])  # Compiles for both interfaces.
            seconds = measure_min_seconds(partial(_compute_outputs, model, output_kind, paths), 1)
            cells.append(f"{run_process([*command, directory]).seconds:.1f} / {seconds:.2f}")
        label = f"`{model.name}`, {output_kind}{', MSSF' if mssf else ''}"
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def _print_explain_rows(image_path: Path, output_directory: Path) -> None:
    for name in saljax.MODELS:
        write_figure = partial(saljax.explain, image_path, output_directory / "figure.png", name)
        seconds = measure_min_seconds(write_figure, 2)
        flags = [f"--model={name}", f"--output_dir={output_directory}"]
        command_seconds = run_process([SALJAX_EXECUTABLE, "explain", image_path, *flags]).seconds
        print(f"| `{name}`, explain | {command_seconds:.1f} / {seconds:.2f} | | |")


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = make_parser(__doc__)
    parser.add_argument(
        "--photos", type=int, default=40, help="the number of small images; ten per large image"
    )
    args = parser.parse_args()
    sources = sorted((args.data / "SOD/images").glob("*.jpg"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory, large_count = Path(temporary_directory), max(args.photos // 10, 1)
        large_path = work_directory / "large.jpg"
        Image.open(sources[0]).resize((4000, 3000)).save(large_path, quality=92)
        input_directories = [
            make_symlink_directory(sources, 1, work_directory / "single"),
            make_symlink_directory(sources, args.photos, work_directory / "small"),
            make_symlink_directory([large_path], large_count, work_directory / "large"),
        ]
        columns = f"1 image | {args.photos} images | {large_count} of 12 megapixels"
        print(f"| Seconds: command / Python | {columns} |\n|---|--:|--:|--:|")
        _print_predict_rows(input_directories, work_directory / "outputs")
        _print_explain_rows(sources[0], work_directory)


if __name__ == "__main__":
    main()
