"""Applies a correction to a map: removes rejected objects, and adds those that the model missed."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image, ImageChops
from scipy import ndimage

from saljax.corrections import views
from saljax.corrections.edges import snap_to_edges
from saljax.corrections.prompts import Correction
from saljax.corrections.selection import select_foreground, split_strokes
from saljax.corrections.token_graph import TokenGraph
from saljax.corrections.views import View
from saljax.matting import crop_refinement
from saljax.matting.components import label_components, select_seeded_components
from saljax_common import imaging
from saljax_common.imaging import Box, DownscaledImage
from saljax_common.inference.model import Model, Saliency

FOREGROUND_THRESHOLD = 0.25
MIN_BOX_FIT = 0.5
"""A box is searched for a missed object if the selection spans less than this fraction of it."""
MIN_MISSED_FRACTION = 0.35
"""A keep stroke with a smaller fraction on the background only spills over an outline."""
SEARCH_SCALES = (1.5, 2.7, 5.0)
"""The sizes of the crops that are searched around a keep stroke, relative to the stroke's size."""
_MIN_STROKE_SIZE = 0.12  # As a fraction of the image's size.
_UNERASED_FLOOR = 1e-4  # Zero is reserved for erased pixels.

Mask = Bool[np.ndarray, "h w"]


@dataclasses.dataclass(frozen=True)
class _Prompts:
    """Holds a correction at the size of a `DownscaledImage`. Without a box, all is `inside`."""

    inside: Mask
    keep: Mask
    erase: Mask


def correct_map(
    correction: Correction, image: DownscaledImage, saliency: Saliency, model: Model | None
) -> Saliency:
    """Applies a box and strokes to a map. It is thread-safe, and caches the image's features.

    Args:
        correction: The prompts.
        image: The image.
        saliency: Its map, float32 in [0, 1] at any resolution; 1 is salient.
        model: The model that predicted `saliency`, or None to skip crop refinement. Refinement
            precedes the correction, so that it cannot restore a rejected object.

    Returns:
        The float32 map at the size of `image.rgb`, which is exactly 0 only on erased pixels.

    Raises:
        CorrectionError: If the box extends outside the image, or the hints have another size.
    """
    correction.check_shape(image.shape)
    rgb, shape = image.rgb, image.rgb.shape[:2]
    prompts = _resize_prompts(correction, image)
    plain_map = np.clip(imaging.resize_image(saliency, shape), 0, 1)
    corrected = plain_map = np.maximum(plain_map, _UNERASED_FLOOR)
    if object_box := views.find_bounding_box(plain_map > FOREGROUND_THRESHOLD):
        margins = np.maximum(0.1 * _get_box_size(object_box), np.multiply(0.03, shape[::-1]))
        crop_box = views.expand_box(object_box, margins, shape)
        if model and crop_refinement.should_refine(model, image.shape, None):
            plain_map = _refine_map(model, rgb, plain_map, crop_box)
        view = views.compute_view(rgb, crop_box, views.FINE_SIZE)
        may_be_empty = bool(_find_missed_strokes(prompts, plain_map))
        corrected = _select_objects(view, plain_map, prompts, may_be_empty)
    corrected = corrected * prompts.inside
    if correction.box:
        corrected = _search_box(rgb, corrected, prompts)
    for stroke in _find_missed_strokes(prompts, np.maximum(plain_map, corrected)):
        if np.mean(corrected[stroke] < 0.5) > MIN_MISSED_FRACTION:
            addition = _search_stroke(rgb, plain_map, stroke, prompts)
            corrected = np.maximum(corrected, addition * prompts.inside)
    corrected = corrected * ~(prompts.erase & (corrected < FOREGROUND_THRESHOLD))
    if image.alpha is not None:
        corrected = np.minimum(corrected, image.alpha / np.float32(imaging.MIN_VISIBLE_ALPHA))
    return corrected


def clear_erased_pixels(cutout: Image.Image, saliency: Saliency) -> None:
    """Removes whatever matting added where a correction erased.

    Args:
        cutout: An RGBA image, which is modified in place.
        saliency: The result of `correct_map` for it.
    """
    limit = Image.fromarray((saliency > 0) * np.uint8(255))
    limit = limit.resize(cutout.size, Image.Resampling.NEAREST)
    cutout.paste(0, mask=ImageChops.invert(limit))


def _resize_prompts(correction: Correction, image: DownscaledImage) -> _Prompts:
    shape = image.rgb.shape[:2]
    inside = np.full(shape, correction.box is None)
    if correction.box:
        scaled = np.multiply(correction.box, 2 * shape[::-1]) / (2 * image.shape[::-1])
        (left, top), (right, bottom) = np.floor(scaled[:2]), np.ceil(scaled[2:])
        inside[int(top) : int(bottom), int(left) : int(right)] = True
    if not correction.hints:
        return _Prompts(inside, np.zeros(shape, bool), np.zeros(shape, bool))
    keep, erase = (
        np.asarray(Image.fromarray(strokes).resize(shape[::-1], Image.Resampling.NEAREST))
        for strokes in (correction.hints.keep, correction.hints.erase)
    )
    return _Prompts(inside, keep & inside, erase)


def _get_box_size(box: Box) -> np.ndarray:
    return np.subtract(box[2:], box[:2])


def _refine_map(model: Model, rgb: np.ndarray, saliency: Saliency, box: Box) -> Saliency:
    window, shape = views.get_slices(box), saliency.shape
    initial_map = imaging.quantize_map(saliency[window], saliency[window].shape)
    relative_box = tuple(np.divide(box, 2 * shape[::-1]).tolist())
    keys = views.hash_array(rgb[window]), views.hash_array(initial_map)
    refined_map = saliency.copy()
    refined_map[window] = _refine_crop(model, *keys, relative_box) / np.float32(255)
    return np.maximum(refined_map, _UNERASED_FLOOR)


@functools.lru_cache(views.CACHE_SIZE)
def _refine_crop(
    model: Model, rgb: views.HashedArray, initial_map: views.HashedArray, box: tuple[float, ...]
) -> UInt8[np.ndarray, "h w"]:
    return crop_refinement.refine_crop(model, rgb.array, initial_map.array, np.array(box), False)


def _select_objects(
    view: View, saliency: Saliency, prompts: _Prompts, may_be_empty: bool = False
) -> Saliency:
    """Returns `saliency`, a map of the whole image, without the objects that `prompts` reject."""
    foreground = view.crop(saliency) > FOREGROUND_THRESHOLD
    inside, keep, erase = (
        view.crop(mask) > 0 for mask in (prompts.inside, prompts.keep, prompts.erase)
    )
    factor = select_foreground(view, foreground, inside, keep, erase, may_be_empty)
    return saliency * view.paste(factor, saliency.shape, fill=1)


def _search_box(rgb: np.ndarray, selection: Saliency, prompts: _Prompts) -> Saliency:
    """Returns `selection`, or the map of the box's own crop if its object fits the box better."""
    box = views.find_bounding_box(prompts.inside)
    assert box
    fit = _measure_box_fit(selection, box)
    if fit >= MIN_BOX_FIT:
        return selection
    crop_box = views.expand_box(box, 0.15 * _get_box_size(box), selection.shape)
    view = views.compute_view(rgb, crop_box, views.COARSE_SIZE)
    crop_map = np.maximum(view.paste(view.saliency, selection.shape), _UNERASED_FLOOR)
    candidate = _select_objects(view, crop_map, prompts) * prompts.inside
    return candidate if _measure_box_fit(candidate, box) > 1.3 * fit else selection


def _measure_box_fit(saliency: Saliency, box: Box) -> float:
    """Returns the fraction of the rows of `box` that have an object, times that of its columns."""
    mask = saliency[views.get_slices(box)] > 0.5
    return float(mask.any(0).mean() * mask.any(1).mean())


def _find_missed_strokes(prompts: _Prompts, saliency: Saliency) -> list[Mask]:
    """Returns the background part of each keep stroke that lies substantially on the background."""
    is_missed = prompts.keep & (saliency < 0.5)
    if not is_missed.any():
        return []
    labels = label_components(prompts.keep)
    excess = np.bincount(labels[prompts.keep], is_missed[prompts.keep] - MIN_MISSED_FRACTION)
    return split_strokes(is_missed & (excess > 0)[labels])


def _search_stroke(
    rgb: np.ndarray, plain_map: Saliency, stroke: Mask, prompts: _Prompts
) -> Saliency:
    """Returns a map of the object or part under `stroke`, which `plain_map` does not contain."""
    box, shape = views.find_bounding_box(stroke), plain_map.shape
    assert box
    size, candidates = max(*_get_box_size(box), _MIN_STROKE_SIZE * max(shape)), []
    for scale in SEARCH_SCALES:
        crop_box = views.expand_box(box, (scale * size - _get_box_size(box)) / 2, shape)
        view = views.compute_view(rgb, crop_box, views.COARSE_SIZE)
        seeds, is_background = view.crop(stroke) > 0, view.crop(plain_map) < 0.5
        is_salient = imaging.resize_image(view.saliency, seeds.shape) > 0.5
        # The opening detaches the slivers in which the two maps' outlines differ.
        added = select_seeded_components(ndimage.binary_opening(is_salient & is_background), seeds)
        covers_stroke = added[seeds].sum() > 0.6 * seeds.sum()
        if covers_stroke and not _is_truncated(added, crop_box, shape):
            support = view.paste(ndimage.maximum_filter(added, 7), shape)
            return _select_objects(view, view.paste(view.saliency, shape) * support, prompts)
        candidates.append((view, seeds, is_background))
    view, seeds, is_background = candidates[1]
    region = _grow_stroke(view, is_background, seeds, view.crop(prompts.erase) > 0)
    # The region overlaps adjacent objects, so that no seam remains between them.
    is_seam = ndimage.binary_closing(region | ~is_background) & ndimage.maximum_filter(region, 5)
    return view.paste(region | is_seam, shape)


def _is_truncated(mask: np.ndarray, crop_box: Box, shape: tuple[int, ...]) -> bool:
    """Returns whether a crop's `mask` reaches a side of the crop that is not the image's."""
    is_inner_side = np.not_equal(crop_box, (0, 0, *shape[::-1]))
    sides = mask[:, 1], mask[1], mask[:, -2], mask[-2]
    return bool((np.mean(sides, 1) > 0.05)[is_inner_side].any())


def _grow_stroke(
    view: View, is_background: np.ndarray, seeds: np.ndarray, erase: np.ndarray
) -> np.ndarray:
    """Returns the background cells whose tokens resemble those under `seeds`."""
    graph = TokenGraph(view, is_background | seeds)
    seed_tokens = graph.pool(seeds)
    if not seed_tokens.any():
        return seeds
    (region,) = graph.grow_regions(seed_tokens[None], graph.pool(erase), max_fraction=0.5)
    scores = graph.upsample(np.where(region, 0.5, -0.5))
    return snap_to_edges(view.rgb, is_background | seeds, scores, seeds - 1.0 * erase)
