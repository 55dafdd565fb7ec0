"""Renders masks, overlays, thumbnails and cutouts as PIL images.

Every `saliency` argument is a float32 [h, w] map in [0, 1] at any resolution; 1 is salient.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from saljax.rendering import backgrounds, framing
from saljax.rendering.style import DEFAULT_THRESHOLD, Canvas, Style, quantize_threshold
from saljax_common import imaging
from saljax_common.imaging import FullResolutionImage, color_profiles
from saljax_common.inference.model import Model, Saliency

_TINT_COLOR = (255, 0, 96)
_WARM_UP_SIZE = 256


def has_object(saliency: Saliency, threshold: float | None) -> bool:
    """Returns whether any 8-bit value of `saliency` is at least `threshold` (None means 0.5)."""
    return int(saliency.max() * 255 + 0.5) >= quantize_threshold(threshold)


def draw_mask(saliency: Saliency, shape: tuple[int, ...], threshold: float | None) -> Image.Image:
    """Resizes a map and binarizes it.

    Args:
        saliency: The map.
        shape: The mask's height and width.
        threshold: The minimum map value of an object pixel. None means 0.5.

    Returns:
        An image in mode "L" that is 255 on objects and 0 elsewhere.

    Raises:
        UsageError: If `threshold` is not in (0, 1).
    """
    min_value = quantize_threshold(threshold)
    map_image = Image.fromarray(imaging.quantize_map(saliency, shape))
    return map_image.point(lambda value: 255 * (value >= min_value))


def draw_overlay(
    source: FullResolutionImage, saliency: Saliency, threshold: float | None
) -> Image.Image:
    """Tints an image where it is salient.

    Args:
        source: The image.
        saliency: Its map.
        threshold: The map value from which to tint uniformly, or None for a proportional tint.

    Returns:
        An RGB image in the size and color profile of `source`.
    """
    shape = source.image.size[::-1]
    if threshold is None:
        coverage = Image.fromarray(imaging.quantize_map(saliency, shape))
    else:
        coverage = draw_mask(saliency, shape, threshold)
    tint_color = color_profiles.convert_color_from_srgb(_TINT_COLOR, source.profile)
    overlay = source.flatten_alpha().copy()
    overlay.paste(tint_color, mask=coverage.point(lambda value: value // 2))
    return overlay


def draw_thumbnail(
    source: FullResolutionImage, saliency: Saliency, canvas: Canvas | None
) -> Image.Image:
    """Crops an image to the window that covers the most saliency.

    Args:
        source: The image.
        saliency: Its map.
        canvas: The thumbnail's size or aspect ratio. None means a square.

    Returns:
        An RGB image in the color profile of `source`.
    """
    frame = framing.compute_thumbnail_frame(saliency, source.image.size, canvas)
    return frame.transform_image(source.flatten_alpha())


def draw_cutout(
    source: FullResolutionImage, saliency: Saliency, style: Style, model: Model | None
) -> tuple[Image.Image, bool]:
    """Extracts the salient objects from an image, frames them, and adds the background.

    Args:
        source: The image.
        saliency: Its map.
        style: The cutout's options.
        model: The model that predicted `saliency`, or None to skip crop refinement.

    Returns:
        The cutout in the color profile of `source`, and whether it contains an object. The cutout
        is RGBA with straight alpha, or RGB if `style` has a background.

    Raises:
        PictureError: If the canvas would exceed the pixel limit.
    """
    if (
        source.alpha is not None
        and not style.correction
        and _covers_visible_pixels(saliency, source.alpha)
    ):
        # The source is already a cutout, and its alpha is more accurate than an estimate.
        cutout = _attach_alpha(source.image, source.alpha, binarize=style.threshold is not None)
    elif has_object(saliency, style.threshold):
        # Imported here: map and mask outputs do not need SciPy.
        from saljax.matting.matte import extract_foreground

        single_object = style.keep is not None
        model = None if style.correction else model  # A corrected map is already refined.
        cutout = extract_foreground(source, saliency, model, style.threshold, single_object)
        if style.correction:
            from saljax.corrections.maps import clear_erased_pixels

            clear_erased_pixels(cutout, saliency)
    else:
        cutout = Image.new("RGBA", source.image.size)
    alpha = cutout.getchannel("A")
    max_source_alpha = 255 if source.alpha is None else np.max(source.alpha.getextrema())
    contains_object = bool(2 * np.max(alpha.getextrema()) > max_source_alpha)
    frame = framing.compute_cutout_frame(alpha, style)
    cutout = frame.transform_image(cutout)
    if style.background is None:
        return cutout, contains_object
    composite = backgrounds.draw_background(style.background, source, alpha, frame)
    composite.paste(cutout, mask=cutout)
    return composite, contains_object


def start_cutout_warm_up(model: Model) -> None:
    """Renders a small cutout on another thread, to load the refinement and matting executables.

    Args:
        model: The model that will predict the maps. Its own first call can run meanwhile.
    """
    # JAX also imports SciPy lazily, and importing it on two threads at once can raise a deadlock
    # error. All other imports of the two threads start at the same modules.
    import scipy.linalg  # noqa: F401

    import saljax.matting.matte  # noqa: F401

    saliency = np.pad(np.ones((8, 8), np.float32), 4)
    source = FullResolutionImage(Image.new("RGB", (_WARM_UP_SIZE, _WARM_UP_SIZE)), None, None)
    executor = ThreadPoolExecutor(1)
    executor.submit(draw_cutout, source, saliency, Style(), model)  # Any error recurs in the job.
    executor.shutdown(wait=False)


def _covers_visible_pixels(saliency: Saliency, alpha: Image.Image) -> bool:
    """Returns whether more than 99.9% of the pixels that are visible in `alpha` are salient."""
    resized_alpha = np.asarray(alpha.resize(saliency.shape[::-1], Image.Resampling.BILINEAR))
    visible_values = saliency[resized_alpha >= imaging.MIN_VISIBLE_ALPHA]
    return visible_values.size > 0 and bool(np.mean(visible_values >= DEFAULT_THRESHOLD) > 0.999)


def _attach_alpha(image: Image.Image, alpha: Image.Image, binarize: bool) -> Image.Image:
    """Returns `image` as RGBA with `alpha`. Fully transparent pixels become black."""
    if binarize:
        alpha = alpha.point(lambda value: 255 * (value >= 128))
    cutout = Image.new("RGBA", image.size)
    cutout.paste(image, mask=alpha.point(lambda value: 255 * (value > 0)))
    cutout.putalpha(alpha)
    return cutout
