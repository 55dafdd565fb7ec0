"""Estimates full-resolution foreground colors and alpha from an alpha matte at the working size.

An edge pixel satisfies the compositing equation, alpha × foreground + (1 − alpha) × background.
With both colors estimated from nearby pixels, the equation gives the pixel's foreground color, and
the alpha detail that the working size lacks.
"""

import functools
import itertools
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageFilter

from saljax_common.imaging import Box, quantize_map
from saljax_common.runtime.parallel import map_on_threads

_BLOCK_SIZE = 192
_THREAD_COUNT = 2
_FULL_BOX = np.array([0, 0, 1, 1])
_COLOR_GRID_STRIDE = 3
_COARSER_LEVEL_WEIGHT = 0.2
_NOISE_VARIANCE = 30.0**2
"""Foreground and background colors whose squared distance is below this barely constrain alpha."""
_TEXTURE_WEIGHT = 30.0


def estimate_foreground(
    image: Image.Image,
    box: Box,
    working_image: Image.Image,
    working_alpha: Float[np.ndarray, "working_h working_w"],
    binarize: bool,
) -> Image.Image:
    """Estimates the foreground color and alpha of every pixel of `image`.

    Args:
        image: The full-resolution RGB image.
        box: The crop of `image` that contains the object, in pixels.
        working_image: That crop, resized to the working size.
        working_alpha: The alpha of `working_image`, float32 in [0, 1]; 1 is foreground.
        binarize: Whether to make each pixel either opaque or transparent.

    Returns:
        An RGBA image of the size of `image`, with straight alpha. Fully transparent pixels are
        black, so the background cannot be recovered from them.
    """
    width, height = box[2] - box[0], box[3] - box[1]
    coarse_alpha = Image.fromarray(quantize_map(working_alpha, working_alpha.shape))
    estimate_colors = functools.partial(_estimate_local_colors, working_image)
    guides = list(
        map_on_threads(estimate_colors, (working_alpha, 1 - working_alpha), _THREAD_COUNT)
    )
    if working_image.size != (width, height):
        guides.append(working_image)

    def estimate_block(block_box: Box) -> Image.Image | None:
        """Returns a block of the cutout, or None if it is transparent."""
        left, top, right, bottom = block_box
        relative_box, size = np.divide(block_box, 2 * (width, height)), (right - left, bottom - top)
        min_alpha, max_alpha = _get_region_extrema(coarse_alpha, relative_box)
        if max_alpha == 0:
            return None
        block = image.crop((box[0] + left, box[1] + top, box[0] + right, box[1] + bottom))
        if min_alpha == 255:
            return block
        block_alpha = _resize_region(coarse_alpha, relative_box, size)
        block.putalpha(block_alpha)
        blurred_alpha = np.asarray(block_alpha.filter(ImageFilter.BoxBlur(1))).ravel()
        block_guides = [np.asarray(_resize_region(guide, relative_box, size)) for guide in guides]
        return Image.fromarray(
            _solve_edge_pixels(np.array(block), blurred_alpha, block_guides, binarize)
        )

    cutout = Image.new("RGBA", image.size)
    corners = itertools.product(range(0, height, _BLOCK_SIZE), range(0, width, _BLOCK_SIZE))
    block_boxes = [
        (left, top, min(left + _BLOCK_SIZE, width), min(top + _BLOCK_SIZE, height))
        for top, left in corners
    ]
    blocks = map_on_threads(estimate_block, block_boxes, _THREAD_COUNT, prefetch=32)
    for (left, top, _, _), block in zip(block_boxes, blocks, strict=True):
        if block:
            cutout.paste(block, (box[0] + left, box[1] + top))
    return cutout


def _get_region_extrema(image: Image.Image, relative_box: np.ndarray) -> Any:
    """Returns the minimum and maximum of the pixels that `_resize_region` reads."""
    box = relative_box * (2 * image.size)
    left, top = np.maximum(np.floor(box[:2]) - 1, 0).tolist()
    right, bottom = np.minimum(np.ceil(box[2:]) + 1, image.size).tolist()
    return image.crop((left, top, right, bottom)).getextrema()


def _estimate_local_colors(image: Image.Image, coverage: Float[np.ndarray, "h w"]) -> Image.Image:
    """Returns the local color statistics of the nearest pixels whose `coverage` is close to 1.

    The result is downscaled by `_COLOR_GRID_STRIDE`. Its channels are the mean red, green and blue,
    and the standard deviation of the color.
    """
    weight = np.square(np.square(np.square(np.square(coverage)))) + np.float32(1e-9)
    size = -(-image.width // _COLOR_GRID_STRIDE), -(-image.height // _COLOR_GRID_STRIDE)
    channels = [np.asarray(channel, np.float32) for channel in image.split()]
    squared_norm = sum(channel * channel for channel in channels)
    weight_sum, *weighted_sums = (
        _sum_pyramid_levels(Image.fromarray(plane).resize(size, Image.Resampling.BOX))
        for plane in (weight, *(weight * channel for channel in (*channels, squared_norm)))
    )
    *means, mean_square = np.stack(weighted_sums) / weight_sum
    deviation = np.sqrt(np.clip(mean_square - np.sum(np.square(means), axis=0), 0, 255**2))
    statistics = np.rint(np.dstack([*means, deviation])).astype(np.uint8)
    # In RGBA mode, Pillow would treat the deviation as alpha when resizing.
    return Image.frombytes("CMYK", size, statistics.tobytes())


def _sum_pyramid_levels(plane: Image.Image) -> np.ndarray:
    """Returns `plane` plus its upsampled pyramid levels, with geometrically decaying weights."""
    if max(plane.size) == 1:
        return np.asarray(plane)
    coarser_sum = Image.fromarray(_sum_pyramid_levels(plane.reduce(2)))
    upsampled_sum = np.asarray(_resize_region(coarser_sum, _FULL_BOX, plane.size))
    return plane + _COARSER_LEVEL_WEIGHT * upsampled_sum


def _resize_region(
    image: Image.Image, relative_box: np.ndarray, size: tuple[int, int]
) -> Image.Image:
    """Resizes the region `relative_box`, in fractions of the width and height, to `size`."""
    left, top, right, bottom = (relative_box * (2 * image.size)).tolist()
    resample = Image.Resampling.BOX if right - left > size[0] else Image.Resampling.BILINEAR
    return image.resize(size, resample, (left, top, right, bottom))


def _solve_edge_pixels(
    rgba: UInt8[np.ndarray, "h w 4"],
    blurred_alpha: UInt8[np.ndarray, " h*w"],
    guides: list[np.ndarray],
    binarize: bool,
) -> UInt8[np.ndarray, "h w 4"]:
    """Solves the compositing equation for the pixels on or next to an edge.

    Args:
        rgba: A block of the image with its upsampled alpha. It is updated in place.
        blurred_alpha: The mean alpha of each pixel's 3 × 3 neighborhood.
        guides: At the block's size: the foreground's color statistics, the background's, and the
            working image if it has another resolution than the block.
        binarize: Whether to round alpha to 0 or 255.

    Returns:
        `rgba`, with foreground colors and corrected alpha.
    """
    pixels = rgba.reshape(-1, 4)
    is_edge = ((blurred_alpha | pixels[:, 3]) > 0) & ((blurred_alpha & pixels[:, 3]) < 255)
    (edge_indices,) = np.nonzero(is_edge)
    edge_rgba, foreground, background, *working_colors = (
        array.reshape(len(pixels), -1).take(edge_indices, 0).T.astype(np.float32, order="C")
        for array in (rgba, *guides)
    )
    texture_variance = foreground[3] ** 2 + background[3] ** 2
    foreground, background = foreground[:3], background[:3]
    color, alpha, difference = edge_rgba[:3], edge_rgba[3] / 255, foreground - background
    contrast = np.sum(difference**2, axis=0) + _NOISE_VARIANCE
    mean_alpha = blurred_alpha[edge_indices] / np.float32(255)
    edge_weight = np.minimum(16 * mean_alpha * (1 - mean_alpha), 1)
    if working_colors:
        detail = np.sum((color - working_colors[0]) * difference, axis=0) / contrast
        alpha += np.minimum(16 * alpha * (1 - alpha), 1) * detail
    # Between two flat colors, the compositing equation is more accurate than the network. The alpha
    # that corrects the color is regularized less, since a halo is more visible than an alpha error.
    residual = np.sum((color - background - alpha * difference) * difference, axis=0)
    alpha, color_alpha = (
        np.clip(alpha + edge_weight * residual / (contrast + weight * texture_variance), 0, 1)
        for weight in (_TEXTURE_WEIGHT, 1)
    )
    # The minimum-norm change to the foreground and background colors that satisfies the equation.
    gain = color_alpha / (color_alpha**2 + (1 - color_alpha) ** 2)
    edge_rgba[:3] = foreground + gain * (color - background - color_alpha * difference)
    edge_rgba[3] = 255 * (alpha >= 0.5 if binarize else 1.02 * alpha - 0.01)
    pixels[edge_indices] = np.rint(edge_rgba.T).clip(0, 255)
    pixels.view(np.uint32)[pixels[:, 3] == 0] = 0
    return rgba
