"""Static-shape JAX equivalents of the host code in `saljax.matting`, for the cutout graph.

Distance transforms become dilations by a rectangle, and component labeling a bounded flood fill.
All arrays are float32. Maps and masks are in [0, 1], where 1 is foreground.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from saljax.matting import crop_refinement, matte, network, tiles

CANVAS_SIZE = 960
"""The height and width of the matting network's input, which contains the working image."""
_GRID_SIZE, _FILL_STEP_COUNT = 64, 16
_LOW_THRESHOLD = 64.5 / 255

Pair = Float[Array, "2"]
"""A value for rows and one for columns."""
Plane = Float[Array, "h w"]


def compute_crop_margins(saliency: Float[Array, "1 h w"]) -> tuple[Pair, Pair]:
    """Returns the fractions of the image that lie before and after the crop around the objects."""
    empty_fractions = []
    for axis in (1, 0):
        is_occupied = _threshold(saliency[0].max(axis=axis), _LOW_THRESHOLD)
        fractions = np.linspace(0, 1, len(is_occupied) + 1, dtype=np.float32)[1:]
        empty_fractions.append([1 - jnp.max(is_occupied * x) for x in (fractions[::-1], fractions)])
    before, after = (jnp.stack(pair) for pair in zip(*empty_fractions, strict=True))
    margin = jnp.maximum(matte.MARGIN_FRACTION * (1 - before - after), matte.MIN_MARGIN_FRACTION)
    return jnp.maximum(before - margin, 0), jnp.maximum(after - margin, 0)


def compute_working_size(crop_size: Pair) -> Pair:
    """Returns the working size for `crop_size` pixels, plus 0.5, so that a cast rounds it."""
    mean_size = jnp.sqrt(crop_size[:1] * crop_size[1:])
    scale = jnp.clip(mean_size, *map(float, matte.WORKING_SIZE_RANGE)) / mean_size
    scale = jnp.minimum(scale, CANVAS_SIZE / crop_size.max(keepdims=True))
    return jnp.maximum(scale * crop_size, 1) + 0.5


def merge_maps(
    initial_map: Float[Array, "1 h w"],
    refined_map: Float[Array, "1 h w"],
    before: Pair,
    after: Pair,
    image_size: Pair,
) -> Float[Array, "1 h w"]:
    """Approximates `crop_refinement.merge_maps`.

    Args:
        initial_map: The crop's map from the full image.
        refined_map: The map predicted from the crop alone.
        before: The first result of `compute_crop_margins`.
        after: Its second result.
        image_size: The full image's size in pixels. A small image keeps `initial_map`.
    """
    initial, refined = initial_map[0], refined_map[0]
    initial_grid, refined_grid = (_resize(x, (_GRID_SIZE,) * 2) for x in (initial, refined))
    initial_mask, refined_mask = _threshold(initial_grid), _threshold(refined_grid, _LOW_THRESHOLD)
    radii = crop_refinement.MAX_EDGE_SHIFT * _GRID_SIZE / jnp.maximum(1 - before - after, 0.01)
    is_dropped = initial_mask * (1 - _dilate(refined_mask, radii))
    is_added = refined_mask * (1 - _dilate(_threshold(initial_grid, _LOW_THRESHOLD), radii))

    first, last = np.eye(_GRID_SIZE, dtype=np.float32)[[0, -1]]
    borders = (
        _threshold(before, 0)[:, None] * first[None] + _threshold(after, 0)[:, None] * last[None]
    )
    is_crop_border = _threshold(borders[0][:, None] + borders[1][None])
    is_spurious = is_added * (1 - _flood_fill(refined_mask, initial_mask))
    is_spurious += _flood_fill(is_added, is_crop_border) + refined_mask * is_crop_border

    is_near_spurious, is_near_dropped = (
        _resize(_dilate(mask, 1.75 * radii), initial.shape) for mask in (is_spurious, is_dropped)
    )
    merged = jnp.minimum(refined, jnp.maximum(initial, 1 - is_near_spurious))
    merged = jnp.maximum(merged, jnp.minimum(initial, is_near_dropped))
    is_refined = _threshold(image_size.max(keepdims=True), crop_refinement.MIN_IMAGE_SIZE - 0.5)
    return (initial + is_refined[None] * (merged - initial))[None]


def estimate_alpha(
    params: Any, planes: Float[Array, "3 h w"], coarse: Float[Array, "1 h w"]
) -> Float[Array, "1 h w"]:
    """Approximates `tiles.estimate_alpha`, with one call of the network that has `params`."""
    coarse = coarse.clip(0, 1)
    batch = network.TileBatch(image=planes.transpose(1, 2, 0)[None], coarse=coarse)
    network_alpha = network.predict_alpha(params, batch)["alpha"][0]
    stride = tiles.FADE_WIDTH // 2
    grid = _resize(coarse[0], (len(coarse[0]) // stride,) * 2)
    radii = np.full(2, 1 + tiles.BAND_RADIUS / stride, np.float32)
    weight = _dilate(_threshold(grid, 24 / 255), radii) * _dilate(
        _threshold(-grid, -232 / 255), radii
    )
    weight = _resize(weight, network_alpha.shape)
    alpha = weight * network_alpha + (1 - weight) * _threshold(coarse[0])
    return (alpha * _threshold(coarse[0].max(keepdims=True)))[None]


def _threshold(values: Array, threshold: float = 0.5) -> Array:
    return (values > threshold).astype(jnp.float32)


def _resize(plane: Plane, shape: tuple[int, ...]) -> Plane:
    return jax.image.resize(plane, shape, "bilinear")


def _dilate(mask: Plane, radii: Pair | np.ndarray) -> Plane:
    """Dilates a square `mask` by a rectangle with the half-height and half-width `radii`."""
    indices = np.arange(len(mask), dtype=np.float32)
    distances = np.abs(indices[:, None] - indices)
    rows, columns = ((distances <= radius).astype(np.float32) for radius in radii)
    return jnp.minimum(rows @ mask @ columns, 1)


def _flood_fill(mask: Plane, seeds: Plane) -> Plane:
    """Returns the cells of `mask` that a path of `_FILL_STEP_COUNT` cells connects to `seeds`."""
    filled = mask * seeds
    for _ in range(_FILL_STEP_COUNT):
        filled = mask * _dilate(filled, np.ones(2, np.float32))
    return filled
