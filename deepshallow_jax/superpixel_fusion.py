"""Multi-scale superpixel level saliency map fusion (Zhang et al., 2017, section 2.4)."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, UInt8

from saljax_common import imaging
from saljax_common.errors import UsageError
from saljax_common.superpixels import check_rgb, lab_planes, region_medians, segment_lab_planes

SUPERPIXEL_COUNTS = (100, 200, 300, 400)
MAX_IMAGE_SIZE = 1024
COMPACTNESS = 5.0
MIN_FRAGMENT_SIZE = 0.1  # A higher value would merge the superpixels of thin structures.


def mssf(
    rgb: UInt8[np.ndarray, "h w 3"],
    saliency: Float[np.ndarray, "y x"],
    counts: Sequence[int] = SUPERPIXEL_COUNTS,
    compactness: float = COMPACTNESS,
) -> Float[np.ndarray, "h w"]:
    """Aligns a saliency map with the edges of an image, by averaging the maps of `mssf_scales`.

    Args:
        rgb: The image, uint8 [H, W, 3]. It is segmented at a size of at most 1,024 pixels.
        saliency: A 2-D map of any size: floats in [0, 1], bool or uint8. High is salient.
        counts: The approximate number of superpixels at each scale.
        compactness: The compactness of `slic`.

    Returns:
        float32 [H, W] in [0, 1], where 1 is salient.

    Raises:
        UsageError: If an argument has an invalid shape, dtype or range, or `counts` is empty.

    >>> import numpy as np, deepshallow_jax
    >>> rgb = np.zeros((60, 80, 3), np.uint8)
    >>> deepshallow_jax.mssf(rgb, np.eye(8), counts=(50, 100)).shape
    (60, 80)
    """
    total, *other_maps = _compute_median_maps(rgb, saliency, counts, compactness)
    for median_map in other_maps:
        total += median_map
    return _resize_to_image(total / len(counts), rgb)


def mssf_scales(
    rgb: UInt8[np.ndarray, "h w 3"],
    saliency: Float[np.ndarray, "y x"],
    counts: Sequence[int] = SUPERPIXEL_COUNTS,
    compactness: float = COMPACTNESS,
) -> list[Float[np.ndarray, "h w"]]:
    """Replaces a saliency map by its median in each superpixel, at several scales.

    Args:
        rgb: The image, uint8 [H, W, 3]. It is segmented at a size of at most 1,024 pixels.
        saliency: A 2-D map of any size: floats in [0, 1], bool or uint8. High is salient.
        counts: The approximate number of superpixels at each scale.
        compactness: The compactness of `slic`.

    Returns:
        One map for each of `counts`: float32 [H, W] in [0, 1], where 1 is salient.

    Raises:
        UsageError: If an argument has an invalid shape, dtype or range, or `counts` is empty.
    """
    median_maps = _compute_median_maps(rgb, saliency, counts, compactness)
    return [_resize_to_image(median_map, rgb) for median_map in median_maps]


def _compute_median_maps(
    rgb: np.ndarray, saliency: np.ndarray, counts: Sequence[int], compactness: float
) -> Iterator[np.ndarray]:
    """Yields the map of each scale, at the size of the downscaled image."""
    if np.ndim(counts) != 1 or not len(counts):
        raise UsageError(
            f"counts must be a non-empty sequence of superpixel counts, such as "
            f"{SUPERPIXEL_COUNTS}, got {counts!r}."
        )
    saliency = imaging.to_float_map(saliency)
    planes = lab_planes(imaging.downscale_image(check_rgb(rgb), MAX_IMAGE_SIZE), smooth=True)
    saliency = imaging.resize_image(saliency, planes.shape[1:])
    for count in counts:
        labels = segment_lab_planes(planes, count, compactness, min_size=MIN_FRAGMENT_SIZE)
        yield region_medians(labels, saliency).take(labels)


def _resize_to_image(saliency: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Returns `saliency` as a writable array with the height and width of `rgb`."""
    return np.require(imaging.resize_image(saliency, np.shape(rgb)), requirements="W")
