"""Resizes image arrays, and converts Pillow images to arrays."""

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels; right and bottom are exclusive."""

_PIXELS_PER_STRIP = 1 << 21


def resize_image(
    array: Shaped[np.ndarray, "h w *channels"], shape: tuple[int, ...]
) -> Shaped[np.ndarray, "height width *channels"]:
    """Resizes an array with antialiased bilinear interpolation.

    Args:
        array: uint8 [h, w] or [h, w, 3], or float32 [h, w].
        shape: The output (height, width). Further entries are ignored.

    Returns:
        A read-only array of the same dtype, or `array` itself if it already has that size.
    """
    if array.shape[:2] == shape[:2]:
        return array
    size = shape[1], shape[0]
    return np.asarray(Image.fromarray(array).resize(size, Image.Resampling.BILINEAR))


def downscale_image(
    rgb: UInt8[np.ndarray, "h w 3"], max_size: int
) -> UInt8[np.ndarray, "height width 3"]:
    """Downscales an image, preserving its aspect ratio.

    Args:
        rgb: uint8 [h, w, 3].
        max_size: The maximum height and width, in pixels.

    Returns:
        uint8 [height, width, 3], or `rgb` itself if it already fits.
    """
    scale = min(1.0, max_size / max(rgb.shape[:2]))
    return resize_image(rgb, tuple(max(1, round(size * scale)) for size in rgb.shape[:2]))


def to_array(image: Image.Image) -> UInt8[np.ndarray, "height width *channels"]:
    """Copies an image in strips, because `np.array` would hold three copies of it at once.

    Args:
        image: An image with 8 bits per sample.

    Returns:
        Writable uint8 [H, W] for one channel, and otherwise [H, W, C].
    """
    if image.width * image.height <= _PIXELS_PER_STRIP:
        return np.array(image)
    channel_count = len(image.getbands())
    channel_shape = (channel_count,) if channel_count > 1 else ()
    array = np.empty((image.height, image.width, *channel_shape), np.uint8)
    row_count = max(1, _PIXELS_PER_STRIP // image.width)
    for top in range(0, image.height, row_count):
        bottom = min(top + row_count, image.height)
        array[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return array
