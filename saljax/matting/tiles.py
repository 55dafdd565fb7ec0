"""Tiled inference with the bundled matting network, on the tiles that contain an edge."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from saljax import registry
from saljax.matting.components import select_seeded_components
from saljax.matting.config import CONTEXT_LAYERS
from saljax_common import imaging
from saljax_common.inference.devices import DeviceStage
from saljax_common.runtime.parallel import map_on_threads
from saljax_common.serialization import read_model

TILE_SIZE, TILE_OVERLAP = 224, 32
BAND_RADIUS, FADE_WIDTH = 24, 16
"""The network's weight is 1 within `BAND_RADIUS` pixels of an edge, and 0 `FADE_WIDTH` farther."""
THREAD_COUNT = 3  # One call is too small to saturate the cores.
_GRID_STRIDE = 4
_ALPHA_TOLERANCE = 0.04
_PIXEL_VALUES = np.arange(256)
_SHARPENING_TABLE = np.rint(
    255 * _PIXEL_VALUES**2 / (_PIXEL_VALUES**2 + _PIXEL_VALUES[::-1] ** 2)
).astype(np.uint8)
"""Doubles a map's logits, as the inputs of a network without context layers require."""


@functools.cache
def _load_stage() -> DeviceStage:
    params = read_model(registry.MATTING_DIRECTORY).params
    return DeviceStage(
        _predict_tiles, params, ["image", "coarse"], cpu_batch_size=1, accelerator_batch_size=16
    )


def _predict_tiles(params: Any, batch: Any) -> Any:
    from saljax.matting import network  # Imported here: a cached executable does not need Flax.

    return network.predict_alpha(params, batch)


def estimate_alpha(
    rgb: UInt8[np.ndarray, "h w 3"], coarse: UInt8[np.ndarray, "h w"]
) -> Float[np.ndarray, "h w"]:
    """Estimates the alpha matte of the objects in a coarse map.

    Args:
        rgb: The image, uint8 [h, w, 3] in sRGB.
        coarse: Its coarse map, uint8 [h, w]; 255 is foreground.

    Returns:
        Alpha, float32 [h, w] in [0, 1]; 1 is foreground.
    """
    network_weight = _compute_network_weight(coarse)
    sharpened = _SHARPENING_TABLE[coarse]
    has_context_layers = CONTEXT_LAYERS[0] in _load_stage().stored_params
    network_alpha = _predict_tiled_alpha(
        rgb, coarse if has_context_layers else sharpened, network_weight
    )
    alpha = network_weight * network_alpha + (1 - network_weight) * (coarse > 127)
    # Removes foreground that is not connected to an object of the coarse map.
    alpha *= select_seeded_components(alpha > _ALPHA_TOLERANCE, coarse > 127)
    # Fills semi-transparent specks that are not connected to the background or to a hole.
    is_background = (sharpened < 192) | (alpha < 0.1)
    return 1 - (1 - alpha) * select_seeded_components(alpha < 1 - _ALPHA_TOLERANCE, is_background)


def _predict_tiled_alpha(
    rgb: UInt8[np.ndarray, "h w 3"],
    coarse: UInt8[np.ndarray, "h w"],
    network_weight: Float[np.ndarray, "h w"],
) -> Float[np.ndarray, "h w"]:
    """Returns the blended alpha of the tiles that have a nonzero `network_weight`; 0 elsewhere."""
    stage, (height, width) = _load_stage(), coarse.shape
    padding = [(0, max(0, TILE_SIZE - size)) for size in coarse.shape]
    rgb, coarse = np.pad(rgb, [*padding, (0, 0)], "symmetric"), np.pad(coarse, padding, "symmetric")
    is_required = np.pad(network_weight > 0, padding)
    windows = [
        np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
        for top, rows in _cover_with_tiles(is_required.any(axis=1))
        for left, _ in _cover_with_tiles(is_required[rows].any(axis=0))
    ]
    tiles = ({"image": rgb[window], "coarse": coarse[window]} for window in windows)
    batches = itertools.batched(tiles, stage.batch_size)
    outputs = map_on_threads(lambda batch: stage(batch, stage.batch_size), batches, THREAD_COUNT)

    # A tile's weight falls toward its border, where it has the least context, to avoid seams.
    border_distance = np.minimum(np.arange(TILE_SIZE), np.arange(TILE_SIZE)[::-1]) + 0.5
    ramp = np.minimum(border_distance, TILE_OVERLAP) ** 2
    tile_weight = np.outer(ramp, ramp).astype(np.float32)
    alpha_sum, weight_sum = np.zeros((2, *coarse.shape), np.float32)
    for window, output in zip(windows, itertools.chain.from_iterable(outputs), strict=True):
        alpha_sum[window] += tile_weight * output["alpha"]
        weight_sum[window] += tile_weight
    return (alpha_sum / np.maximum(weight_sum, 1e-3))[:height, :width]


def _cover_with_tiles(is_required: Bool[np.ndarray, " length"]) -> Iterator[tuple[int, slice]]:
    """Yields the fewest tile offsets that cover `is_required`, each with the range that it covers.

    A tile does not cover the half of `TILE_OVERLAP` at either end, except at the image's border.
    """
    margin, max_offset, stop = TILE_OVERLAP // 2, len(is_required) - TILE_SIZE, 0
    while is_required[stop:].any():
        start = stop + int(is_required[stop:].argmax())
        offset = min(max(start - margin, 0), max_offset)
        stop = offset + TILE_SIZE - (margin if offset < max_offset else 0)
        yield offset, slice(start, stop)


def _compute_network_weight(coarse: UInt8[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    """Returns 1 near the edges, uncertain regions and holes of `coarse`, and 0 far from them.

    Holes are included because thin structures such as spokes may cross them.
    """
    grid = imaging.resize_image(coarse, tuple(-(-size // _GRID_STRIDE) for size in coarse.shape))
    is_uncertain = (ndimage.maximum_filter(grid, 3) > 24) & (ndimage.minimum_filter(grid, 3) < 232)
    is_uncertain |= ndimage.binary_fill_holes(grid > 127) & (grid <= 127)
    if not is_uncertain.any():
        return np.zeros(coarse.shape, np.float32)
    distance = _GRID_STRIDE * ndimage.distance_transform_edt(~is_uncertain).astype(np.float32)
    weight = np.clip((BAND_RADIUS + FADE_WIDTH - distance) / FADE_WIDTH, 0, 1)
    return imaging.resize_image(weight, coarse.shape)
