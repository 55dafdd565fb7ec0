"""Compares cutouts with those of IS-Net and rembg's u2netp: speed, or accuracy with --quality.

rembg finds its model through U2NET_HOME. IS-Net is the file isnet.onnx in --peers.
"""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import saljax
from benchmarks.inputs import make_parser, make_symlink_directory, write_upscaled_images
from benchmarks.timing import measure_min_seconds
from saljax.prediction.job import predict_files
from saljax.prediction.outputs import OutputOptions
from saljax_common import imaging, synthetic

_EDGE_BAND_FRACTION = 0.01  # The maximum distance from an edge, relative to the larger dimension.
_FRAME_SIZE, _FRAME_JPEG_QUALITY = 426, 60
_MOTION_LENGTH_RANGE = 4, 12  # In pixels.
_CUTOUT_OPTIONS = OutputOptions(("cutout",))


def _compute_edge_error(alpha: np.ndarray, target: np.ndarray) -> float:
    """Returns the mean absolute error near the contour and the translucent pixels of `target`."""
    is_foreground = target > 0.5
    is_contour = is_foreground & ~ndimage.binary_erosion(is_foreground, border_value=1)
    is_translucent = (target > 0.05) & (target < 0.95)
    distances = ndimage.distance_transform_edt(~(is_contour | is_translucent))
    is_near_edge = distances <= _EDGE_BAND_FRACTION * max(target.shape)
    return float(np.abs(alpha - target)[is_near_edge].mean())


def _compute_iou(alpha: np.ndarray, target: np.ndarray) -> float:
    """Returns the intersection over union of `alpha` and `target`, both thresholded at 0.5."""
    predicted_mask, target_mask = alpha > 0.5, target > 0.5
    return float((predicted_mask & target_mask).sum() / (predicted_mask | target_mask).sum())


def _write_video_frames(target_paths: dict[Path, Path], directory: Path) -> dict[Path, Path]:
    """Writes each image and its ground truth downscaled and motion-blurred; returns their paths."""
    directory.mkdir()
    rng, frame_target_paths = np.random.default_rng(0), {}
    for index, source_paths in enumerate(target_paths.items()):
        length, angle = rng.uniform(*_MOTION_LENGTH_RANGE), rng.uniform(0, np.pi)
        frame_path, target_path = directory / f"{index}.jpg", directory / f"{index}.png"
        for source_path, path in zip(source_paths, (frame_path, target_path), strict=True):
            rgb = imaging.downscale_image(imaging.read_rgb(source_path), _FRAME_SIZE)
            blurred = np.rint(synthetic.apply_motion_blur(rgb.astype(np.float32), length, angle))
            Image.fromarray(blurred.astype(np.uint8)).save(path, quality=_FRAME_JPEG_QUALITY)
        frame_target_paths[frame_path] = target_path
    return frame_target_paths


def _print_quality(
    data_directory: Path,
    drawings_directory: Path | None,
    peers_directory: Path | None,
    work_directory: Path,
) -> None:
    # Each row has a metric, and the path of each image's ground truth.
    rows: dict[str, tuple[Callable, dict[Path, Path]]] = {}
    for directory in sorted((data_directory / "edges").iterdir()):
        image_paths = sorted(directory.glob("images/*"))
        target_paths = {path: directory / "masks" / f"{path.stem}.png" for path in image_paths}
        rows[f"{directory.name}, edge error"] = _compute_edge_error, target_paths
        frame_paths = _write_video_frames(target_paths, work_directory / f"{directory.name}_frames")
        rows[f"{directory.name} as video frames, edge error"] = _compute_edge_error, frame_paths
    for target_path in sorted(drawings_directory.glob("*_truth.png")) if drawings_directory else ():
        (image_path,) = target_path.parent.glob(target_path.name.replace("_truth.png", ".*"))
        rows[f"{image_path.stem}, IoU"] = _compute_iou, {image_path: target_path}

    image_paths = [path for _, target_paths in rows.values() for path in target_paths]
    input_directory = make_symlink_directory(image_paths, len(image_paths), work_directory / "all")
    predict_files(saljax.load, [input_directory], work_directory / "saljax", _CUTOUT_OPTIONS)
    methods = ["saljax"]
    if peers_directory:
        for peer in ("IS-Net", "u2netp"):
            _run_peer(peer, peers_directory, input_directory, work_directory / peer)
            methods.append(peer)
    print("| |", *(f"{method} |" for method in methods))
    for label, (compute_metric, target_paths) in rows.items():
        cells = []
        for method in methods:
            values = []
            for image_path, target_path in target_paths.items():
                cutout_name = f"{image_paths.index(image_path):05}_cutout.png"
                alpha = Image.open(work_directory / method / cutout_name).getchannel("A")
                target = Image.open(target_path).convert("L")
                values.append(compute_metric(np.asarray(alpha) / 255, np.asarray(target) / 255))
            cells.append(f"{np.mean(values):.3f} |")
        print(f"| {label} |", *cells, flush=True)


def _print_speed(data_directory: Path, peers_directory: Path, work_directory: Path) -> None:
    model, output_directory = saljax.load(), work_directory / "outputs"

    def write_cutouts(input_paths: list[Path]) -> None:
        for path in input_paths:
            predict_files(
                lambda: model, [path], output_directory / "saljax", _CUTOUT_OPTIONS, overwrite=True
            )

    print("| Seconds per image | saljax | Peer | Ratio |\n|---|--:|--:|--:|")
    sources = sorted((data_directory / "ECSSD/images").glob("*.jpg"))[::200]
    for shape, peer in (((1224, 1632), "IS-Net"), ((3000, 4000), "u2netp")):
        input_directory = work_directory / peer
        size_label = f"{shape[0] * shape[1] / 1e6:.0f} megapixels"
        write_upscaled_images(sources, shape, input_directory)
        image_paths = sorted(input_directory.iterdir())
        peer_timings = _run_peer(peer, peers_directory, input_directory, output_directory / peer)
        for mode, paths in (("one at a time", image_paths), ("as a directory", [input_directory])):
            seconds = measure_min_seconds(functools.partial(write_cutouts, paths), 2) / len(sources)
            _print_row(f"{size_label}, {mode}", seconds, peer, float(np.mean(peer_timings)))


def _print_row(label: str, seconds: float, peer: str, peer_seconds: float) -> None:
    ratio = peer_seconds / seconds
    print(f"| {label} | {seconds:.2f} | {peer} {peer_seconds:.2f} | {ratio:.1f}× |", flush=True)


def _run_peer(
    name: str, peers_directory: Path, input_directory: Path, output_directory: Path
) -> list[float]:
    """Writes the cutouts of the peer `name`, and returns the seconds that each image took."""
    output_directory.mkdir(parents=True)
    python = peers_directory / "rembg/bin/python"
    script = Path(__file__).with_name("peer_cutouts.py")
    command: list[str | Path] = [python, "-P", script, input_directory, output_directory]
    if name == "IS-Net":
        command.append(peers_directory / "isnet.onnx")
    return [float(line) for line in subprocess.check_output(command).split()]


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = make_parser(__doc__)
    parser.add_argument("--quality", action="store_true", help="score the datasets in DATA/edges")
    parser.add_argument(
        "--drawings", type=Path, help="also score this directory's images against NAME_truth.png"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        if args.quality:
            _print_quality(args.data, args.drawings, args.peers, Path(work_directory))
        else:
            _print_speed(args.data, args.peers, Path(work_directory))


if __name__ == "__main__":
    main()
