"""Compares SLIC, RBD and MSSF with scikit-image's SLIC on one thread: speed, or --quality."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage
from skimage import segmentation

from benchmarks import inputs
from benchmarks.timing import measure_min_seconds
from deepshallow_jax.background_detection import rbd
from deepshallow_jax.superpixel_fusion import mssf
from saljax_common import imaging
from saljax_common.datasets import open_dataset
from saljax_common.superpixels import slic

_SUPERPIXEL_COUNT = 250


def compute_boundary_recall(labels: np.ndarray, mask: np.ndarray) -> float:
    """Computes the fraction of a mask's boundary within two pixels of a superpixel boundary.

    Args:
        labels: Integer superpixel labels [H, W].
        mask: The bool ground truth [H, W].

    Returns:
        The recall, in [0, 1]. Higher is better.
    """
    is_near_boundary = ndimage.maximum_filter(_find_boundaries(labels), 5)
    return float(is_near_boundary[_find_boundaries(mask)].mean())


def compute_undersegmentation_error(labels: np.ndarray, mask: np.ndarray) -> float:
    """Computes Neubert and Protzel's undersegmentation error.

    Args:
        labels: Non-negative integer superpixel labels [H, W].
        mask: The bool ground truth [H, W].

    Returns:
        Twice the fraction of pixels in their superpixel's minority class. Lower is better.
    """
    areas, salient_areas = np.bincount(labels.ravel()), np.bincount(labels.ravel(), mask.ravel())
    return float(2 * np.minimum(salient_areas, areas - salient_areas).sum() / labels.size)


def _find_boundaries(labels: np.ndarray) -> np.ndarray:
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[:-1] |= labels[1:] != labels[:-1]
    is_boundary[:, :-1] |= labels[:, 1:] != labels[:, :-1]
    return is_boundary


def _run_skimage_slic(
    rgb: np.ndarray, count: int = _SUPERPIXEL_COUNT, **options: float
) -> np.ndarray:
    return segmentation.slic(rgb, count, start_label=0, **options)


def _print_speed(size_label: str, images: list[np.ndarray], repeats: int) -> None:
    maps = [rbd(rgb) for rgb in images]
    functions: dict[str, Callable[[np.ndarray, np.ndarray], object]] = {
        "peer": lambda rgb, _: _run_skimage_slic(rgb),
        "SLIC": lambda rgb, _: slic(rgb, _SUPERPIXEL_COUNT),
        "RBD, end to end": lambda rgb, _: rbd(rgb),
        "MSSF, end to end": mssf,
    }
    mean_seconds = dict.fromkeys(functions, 0.0)
    for rgb, saliency in zip(images, maps, strict=True):
        for name, function in functions.items():
            seconds = measure_min_seconds(partial(function, rgb, saliency), repeats)
            mean_seconds[name] += seconds / len(images)
    peer_seconds = mean_seconds.pop("peer")
    for name, seconds in mean_seconds.items():
        print(
            f"| {name}, {size_label} | {seconds * 1e3:.1f} ms | one scikit-image SLIC, "
            f"{peer_seconds * 1e3:.0f} ms | {peer_seconds / seconds:.1f}× |",
            flush=True,
        )


def _print_quality(examples: list[tuple[np.ndarray, np.ndarray]]) -> None:
    run_slic = partial(slic, count=_SUPERPIXEL_COUNT)
    segmenters: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "saljax": run_slic,
        "scikit-image": _run_skimage_slic,
        "scikit-image, 360 requested": partial(_run_skimage_slic, count=360),
        "saljax, smoothed, minimum size 0.1": partial(run_slic, smooth=True, min_size=0.1),
        "scikit-image, smoothed, minimum size 0.1": partial(
            _run_skimage_slic, sigma=1, min_size_factor=0.1
        ),
    }
    print("| SLIC | Superpixels | Boundary recall | Undersegmentation |\n|---|---|---|---|")
    for name, segment_image in segmenters.items():
        rows = []
        for rgb, mask in examples:
            labels = segment_image(rgb)
            recall = compute_boundary_recall(labels, mask)
            rows.append((labels.max() + 1, recall, compute_undersegmentation_error(labels, mask)))
        print("| {} | {:.0f} | {:.3f} | {:.4f} |".format(name, *np.mean(rows, axis=0)))
    mae = np.mean([np.abs(mssf(rgb, mask) - mask).mean() for rgb, mask in examples])
    print(f"\nMAE of MSSF, with the ground truth as its input: {mae:.4f}")


def main() -> None:
    """Runs the benchmark, and prints the rows of a Markdown table."""
    parser = inputs.make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=40, help="the number of images")
    parser.add_argument("--quality", action="store_true", help="measure accuracy instead of speed")
    args = parser.parse_args()
    dataset = open_dataset(args.data / "ECSSD")
    indices = range(0, len(dataset), max(1, len(dataset) // args.photos))[: args.photos]
    images = [imaging.read_rgb(dataset.image(index)) for index in indices]
    if args.quality:
        _print_quality(list(zip(images, map(dataset.mask, indices), strict=True)))
    else:
        _print_speed("0.1 megapixels", images, repeats=3)
        _print_speed("12 megapixels", [imaging.resize_image(images[0], (3000, 4000))], repeats=1)


if __name__ == "__main__":
    main()
