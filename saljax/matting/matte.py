"""The matting pipeline: crop refinement, the matting network, then foreground estimation."""

import math

import numpy as np
from PIL import Image, ImageChops
from scipy import ndimage

from saljax.matting import crop_refinement, foreground_estimation, tiles
from saljax_common import imaging
from saljax_common.imaging import Box, FullResolutionImage, color_profiles
from saljax_common.inference.model import Model, Saliency

WORKING_SIZE_RANGE = (160, 832)
"""The crop is resized so that the geometric mean of its width and height is in this range."""
MAX_WORKING_DIMENSION = 4096
MARGIN_FRACTION, MIN_MARGIN_FRACTION = 0.1, 0.03
"""The crop's margin as a fraction of the object's size, and its minimum as one of the image's."""


def extract_foreground(
    source: FullResolutionImage,
    saliency: Saliency,
    model: Model | None,
    threshold: float | None,
    single_object: bool,
) -> Image.Image:
    """Extracts the objects of a saliency map from an image, at full resolution.

    Args:
        source: The image. The result's alpha never exceeds the source's.
        saliency: Its map, float32 [h, w] in [0, 1] at any resolution; 1 is salient. It must
            contain an object.
        model: The model that predicted `saliency`, or None to skip crop refinement.
        threshold: The map value in (0, 1) at which to place a hard edge, or None for a soft edge.
        single_object: Whether crop refinement must not add separate objects.

    Returns:
        An RGBA image with straight alpha, in the source's size and color profile.
    """
    image = source.flatten_alpha()
    uint8_map = _center_threshold(imaging.quantize_map(saliency, saliency.shape), threshold)
    box = _compute_crop_box(uint8_map, image.size)
    relative_box, size = np.divide(box, 2 * image.size), _compute_working_size(box)
    working_image = image.resize(size, Image.Resampling.HAMMING, box, reducing_gap=2)
    rgb = np.asarray(color_profiles.convert_to_srgb(working_image, source.profile))
    map_box = tuple((relative_box * (2 * uint8_map.shape[::-1])).tolist())
    coarse = np.asarray(Image.fromarray(uint8_map).resize(size, Image.Resampling.BILINEAR, map_box))

    if model and crop_refinement.should_refine(model, image.size, threshold):
        coarse = crop_refinement.refine_crop(model, rgb, coarse, relative_box, single_object)
    alpha = tiles.estimate_alpha(rgb, coarse)
    if source.alpha is not None:
        source_alpha = source.alpha.resize(size, Image.Resampling.BOX, box)
        alpha = _dilate_near_transparency(alpha, source_alpha)
    cutout = foreground_estimation.estimate_foreground(
        image, box, working_image, alpha, binarize=threshold is not None
    )
    if source.alpha is not None:
        _apply_source_alpha(cutout, source.image, source.alpha)
    return cutout


def _center_threshold(uint8_map: np.ndarray, threshold: float | None) -> np.ndarray:
    """Remaps the values piecewise linearly, so that `threshold` becomes 128."""
    if threshold is None:
        return uint8_map
    lookup_table = np.interp(np.arange(256), [0, 255 * threshold, 255], [0, 128, 255])
    return lookup_table.astype(np.uint8)[uint8_map]


def _compute_crop_box(uint8_map: np.ndarray, size: tuple[int, int]) -> Box:
    """Returns the bounding box of all possible foreground plus a margin, in an image of `size`."""
    ((rows, columns),) = ndimage.find_objects((uint8_map > 64).view(np.uint8))
    map_size = uint8_map.shape[::-1]
    start, stop = np.divide([(columns.start, rows.start), (columns.stop, rows.stop)], map_size)
    margin = np.maximum(MARGIN_FRACTION * (stop - start), MIN_MARGIN_FRACTION)
    left, top = np.floor(np.maximum(start - margin, 0) * size).astype(int).tolist()
    right, bottom = np.ceil(np.minimum(stop + margin, 1) * size).astype(int).tolist()
    return left, top, right, bottom


def _compute_working_size(box: Box) -> tuple[int, int]:
    """Returns the width and height at which the matting network processes the crop `box`."""
    width, height = box[2] - box[0], box[3] - box[1]
    mean_size = math.sqrt(width * height)
    scale = float(np.clip(mean_size, *WORKING_SIZE_RANGE)) / mean_size
    scale = min(scale, MAX_WORKING_DIMENSION / max(width, height))
    return max(1, round(scale * width)), max(1, round(scale * height))


def _dilate_near_transparency(alpha: np.ndarray, source_alpha: Image.Image) -> np.ndarray:
    """Dilates `alpha` near transparent source pixels, so that the source's edge is preserved."""
    is_near = ndimage.minimum_filter(np.asarray(source_alpha), 9) < imaging.MIN_VISIBLE_ALPHA
    return np.where(is_near, ndimage.maximum_filter(alpha, 15), alpha)


def _apply_source_alpha(cutout: Image.Image, image: Image.Image, source_alpha: Image.Image) -> None:
    """Where the source is not opaque, restores its color in `cutout` and caps alpha at its own."""
    alpha = ImageChops.darker(cutout.getchannel("A"), source_alpha)
    cutout.paste(image, mask=source_alpha.point(lambda value: 255 * (value < 255)))
    cutout.putalpha(alpha)
    cutout.paste(0, mask=alpha.point(lambda value: 255 * (value == 0)))
