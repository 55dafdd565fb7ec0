"""Motion blur."""

import numpy as np
from jaxtyping import Float
from scipy import ndimage


def apply_motion_blur(
    pixels: Float[np.ndarray, "h w *channels"], length: float, angle: float
) -> Float[np.ndarray, "h w *channels"]:
    """Averages an image along a line segment that is centered on each pixel.

    Args:
        pixels: A float image [h, w] or [h, w, channels].
        length: The segment's length in pixels.
        angle: The segment's direction in radians.

    Returns:
        An image of the same shape and dtype.
    """
    radius = int(length / 2) + 1
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    offsets = (x + 1j * y) * np.exp(-1j * angle)
    kernel = np.clip(1 - np.abs(offsets.imag), 0, 1)
    kernel *= np.clip(length / 2 + 0.5 - np.abs(offsets.real), 0, 1)
    return ndimage.convolve(pixels, kernel / kernel.sum(), axes=(0, 1))
