"""The geometry of crops, canvases and thumbnails: an output's source region and its size."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from saljax.rendering.style import Canvas, Style
from saljax_common import imaging
from saljax_common.errors import PictureError
from saljax_common.imaging import Box, decoding
from saljax_common.inference.model import Saliency

SQUARE_CANVAS = Canvas(1, 1, is_exact=False)
_MIN_BOX_ALPHA = 16  # An object's bounding box ignores pixels with a lower 8-bit alpha.

Size = tuple[int, int]


class Frame(NamedTuple):
    """A mapping from a region of a source image to a region of an output image.

    Attributes:
        source: The region of the source, as (left, top, right, bottom) in pixels.
        target: The region of the output to which `source` is resized.
        size: The output's width and height.
    """

    source: Box
    target: Box
    size: Size

    def transform_image(self, image: Image.Image) -> Image.Image:
        """Returns the output for the source `image`; it is 0 in every channel outside `target`."""
        left, top, right, bottom = self.target
        region = image if self.source == (0, 0, *image.size) else image.crop(self.source)
        if region.size != (right - left, bottom - top):
            region = region.resize((right - left, bottom - top), Image.Resampling.LANCZOS)
        if region.size == self.size:
            return region
        return region.crop((-left, -top, self.size[0] - left, self.size[1] - top))

    def get_source_window(self) -> tuple[float, float, float, float]:
        """Returns the whole output's box in source pixels. It may extend past the source image."""
        source, target = np.reshape(self.source, (2, 2)), np.reshape(self.target, (2, 2))
        scale = (source[1] - source[0]) / (target[1] - target[0])
        (left, top), (right, bottom) = source[0] + ([(0, 0), self.size] - target[0]) * scale
        return left, top, right, bottom


def compute_cutout_frame(alpha: Image.Image, style: Style) -> Frame:
    """Computes the frame that applies `style.crop`, `style.canvas` and `style.margin` to a cutout.

    Args:
        alpha: The cutout's alpha, in mode "L"; 255 is foreground.
        style: The cutout's options.

    Returns:
        The frame. Without a crop or a canvas, it is the identity.

    Raises:
        PictureError: If the canvas would exceed `decoding.MAX_PIXELS`.
    """
    object_box = (0, 0, *alpha.size)
    if style.crop or style.canvas:
        object_box = alpha.point(lambda value: value >= _MIN_BOX_ALPHA).getbbox() or object_box
    frame = _compute_object_frame(object_box, alpha.size, style)
    if math.prod(frame.size) > decoding.MAX_PIXELS:
        raise PictureError(
            f"the canvas of {frame.size[0]} x {frame.size[1]} would exceed "
            f"{decoding.MAX_PIXELS // 10**6} megapixels: reduce margin or change canvas."
        )
    return frame


def get_max_canvas_pixels(size: Size, style: Style) -> int:
    """Returns an upper bound on the pixels of `style.canvas` for an image of `size`, or 0."""
    if not style.canvas:
        return 0
    frame = _compute_object_frame((0, 0, *size), size, style)
    return min(math.prod(frame.size), decoding.MAX_PIXELS)


def _compute_object_frame(object_box: Box, image_size: Size, style: Style) -> Frame:
    left, top, right, bottom = object_box
    object_size = np.array([right - left, bottom - top])
    is_percentage = isinstance(style.margin, str)
    margin = float(str(style.margin).rstrip("%"))
    if is_percentage:
        margin *= object_size.max() / 100
    if not style.canvas:
        padding = round(margin)
        right, bottom = min(right + padding, image_size[0]), min(bottom + padding, image_size[1])
        return _make_crop_frame((max(left - padding, 0), max(top - padding, 0), right, bottom))

    canvas_size = np.array(style.canvas[:2])
    if style.canvas.is_exact:
        if is_percentage:
            scale = np.min(canvas_size / (object_size + 2 * margin))
        else:
            scale = np.min((canvas_size - 2 * margin) / object_size)
        object_size = np.maximum(np.rint(scale * object_size), 1)
    else:
        canvas_size = np.rint(canvas_size * np.max((object_size + 2 * round(margin)) / canvas_size))
    canvas_width, canvas_height = map(int, canvas_size)
    x, y, width, height = map(int, [*(canvas_size - object_size) // 2, *object_size])
    return Frame(object_box, (x, y, x + width, y + height), (canvas_width, canvas_height))


def compute_thumbnail_frame(saliency: Saliency, size: Size, canvas: Canvas | None) -> Frame:
    """Computes the largest window of the canvas's aspect ratio that covers the most saliency.

    Args:
        saliency: The image's map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
        size: The image's width and height.
        canvas: The thumbnail's size or aspect ratio. None means a square.

    Returns:
        The frame from that window to the whole thumbnail.
    """
    canvas = canvas or SQUARE_CANVAS
    scale = min(size[0] / canvas.width, size[1] / canvas.height)
    width, height = (max(1, round(scale * length)) for length in canvas[:2])
    left = _find_window_offset(saliency.sum(axis=0), size[0], width)
    top = _find_window_offset(saliency.sum(axis=1), size[1], height)
    output_size = (int(canvas.width), int(canvas.height)) if canvas.is_exact else (width, height)
    return Frame((left, top, left + width, top + height), (0, 0, *output_size), output_size)


def _find_window_offset(weights: np.ndarray, length: int, window_length: int) -> int:
    """Returns the offset of the window with the largest sum of `weights`, resized to `length`.

    Among windows within 0.5% of that sum, it selects the one best centered on the object.
    """
    pixel_weights = imaging.resize_image(weights[None] + np.float32(1e-6), (1, length))
    prefix_sums = np.append(0, np.cumsum(pixel_weights, dtype=float))
    window_sums = prefix_sums[window_length:] - prefix_sums[:-window_length]
    offsets = np.flatnonzero(window_sums >= 0.995 * window_sums.max())
    center = np.mean(np.searchsorted(prefix_sums, prefix_sums[-1] * np.array([0.01, 0.99])))
    return int(offsets[np.abs(offsets + window_length / 2 - math.floor(center)).argmin()])


def _make_crop_frame(box: Box) -> Frame:
    size = box[2] - box[0], box[3] - box[1]
    return Frame(box, (0, 0, *size), size)
