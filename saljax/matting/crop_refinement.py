"""Crop refinement: a second, higher-resolution pass of the model on the crop around the objects.

The pass refines outlines, holes and thin structures. It never removes an object.
"""

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from saljax.matting.components import select_seeded_components
from saljax_common import imaging
from saljax_common.inference.model import Model

MAX_EDGE_SHIFT = 0.05
"""The distance by which refinement may move an edge, as a fraction of the full image's size."""
MIN_IMAGE_SIZE = 224
"""In pixels, on the longer side. The initial pass already resolves a smaller image fully."""
_GRID_SIZE = 256
"""The resolution at which two maps are compared, in grid cells across the full image."""

UInt8Map = UInt8[np.ndarray, "h w"]
RelativeBox = Float[np.ndarray, "4"]
"""Left, top, right and bottom, as fractions of the image's width and height."""


def should_refine(model: Model, size: tuple[int, int], threshold: float | None) -> bool:
    """Returns whether crop refinement applies to an image.

    Args:
        model: The model that predicted the initial map.
        size: The image's width and height.
        threshold: The user's threshold, if any. It refers to the values of the initial map, which
            refinement would replace, so it disables refinement.
    """
    return bool(model.make_refinement_stages) and max(size) >= MIN_IMAGE_SIZE and threshold is None


def make_refinement_model(model: Model) -> Model:
    """Returns a model that runs the refinement stages of `model`, which must have them."""
    assert model.make_refinement_stages
    return Model(model.name, model.network.derive_stages(model.make_refinement_stages))


def refine_crop(
    model: Model,
    rgb: UInt8[np.ndarray, "h w 3"],
    initial_map: UInt8Map,
    box: RelativeBox,
    single_object: bool,
) -> UInt8Map:
    """Runs the model's refinement stages on a crop, and merges the result into the initial map.

    Args:
        model: The model that predicted `initial_map`. It must have refinement stages.
        rgb: The crop, uint8 [h, w, 3].
        initial_map: The initial map of the crop, uint8 [h, w]; 255 is salient.
        box: The crop's position in the full image.
        single_object: Whether to drop components that do not overlap the object of `initial_map`.

    Returns:
        The refined map of the crop, uint8 [h, w]; 255 is salient.
    """
    saliency = make_refinement_model(model).compute_state(rgb)["saliency"]
    merged_map = merge_maps(initial_map, imaging.quantize_map(saliency, initial_map.shape), box)
    if single_object:
        return merged_map * select_seeded_components(merged_map > 64, initial_map > 127)
    return merged_map


def merge_maps(initial_map: UInt8Map, refined_map: UInt8Map, box: RelativeBox) -> UInt8Map:
    """Restricts the changes of `refined_map` to the objects of `initial_map`.

    A large region that refinement dropped is restored. A large region that it added is kept only
    if it is connected to an object of `initial_map` and is not truncated by the crop.

    Args:
        initial_map: The crop's map from the full image, uint8 [h, w]; 255 is salient.
        refined_map: The map predicted from the crop alone, in the same format.
        box: The crop's position in the full image.

    Returns:
        The merged map, in the same format.
    """
    left, top, right, bottom = box
    grid_shape = tuple(max(2, round(_GRID_SIZE * size)) for size in (bottom - top, right - left))
    initial_grid = imaging.resize_image(initial_map, grid_shape)
    initial_mask = initial_grid > 127
    refined_mask = imaging.resize_image(refined_map, grid_shape) > 64
    is_dropped = initial_mask & (_compute_distance(refined_mask) > MAX_EDGE_SHIFT)
    is_added = refined_mask & (_compute_distance(initial_grid > 64) > MAX_EDGE_SHIFT)

    is_crop_border = np.zeros(grid_shape, bool)  # Excludes the borders of the full image.
    is_crop_border[0], is_crop_border[-1] = top > 0, bottom < 1
    is_crop_border[:, 0] |= left > 0
    is_crop_border[:, -1] |= right < 1
    is_spurious = is_added & ~select_seeded_components(refined_mask, initial_mask)
    is_spurious |= select_seeded_components(is_added, is_crop_border)
    is_spurious |= refined_mask & is_crop_border

    merged_map = refined_map
    if is_spurious.any():
        upper_bound = np.maximum(initial_map, 255 - _feather_mask(is_spurious, initial_map.shape))
        merged_map = np.minimum(merged_map, upper_bound)
    if is_dropped.any():
        lower_bound = np.minimum(initial_map, _feather_mask(is_dropped, initial_map.shape))
        merged_map = np.maximum(merged_map, lower_bound)
    return merged_map


def _compute_distance(mask: Bool[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Returns each grid cell's distance to `mask`, as a fraction of the full image's size."""
    if not mask.any():
        return np.full(mask.shape, np.inf)
    return ndimage.distance_transform_edt(~mask) / _GRID_SIZE


def _feather_mask(mask: Bool[np.ndarray, "rows columns"], shape: tuple[int, ...]) -> UInt8Map:
    """Returns a map that is 255 within 1.5 × `MAX_EDGE_SHIFT` of `mask`, and fades to 0 at 2 ×.

    `mask` marks only the core of a changed region; this covers the rest of it.
    """
    return imaging.quantize_map(4 - 2 * _compute_distance(mask) / MAX_EDGE_SHIFT, shape)
