"""Removes from a view's foreground the objects that a box or erase strokes reject.

Every mask is bool [n, n] over the view's cells.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from saljax.corrections.edges import snap_to_edges
from saljax.corrections.token_graph import SEED_WEIGHT, TokenGraph, Tokens
from saljax.corrections.views import CELLS_PER_TOKEN, View, find_bounding_box
from saljax.matting.components import label_components

BOX_PRIOR = 0.02
"""The keep seed on every token in a box, relative to its degree."""
MAX_OUTLINE_AFFINITY = 0.75
"""A boundary with a higher `TokenGraph.measure_cut` runs through an object."""
BOX_GAP_PENALTY = 0.12
"""Lowers that limit, for each token by which the remaining object would fall short of the box."""
_MAX_BOX_GAP = 3
MAX_STROKE_COUNT = 32
"""Beyond this count, the smallest strokes are propagated as one."""
_REGION_WEIGHT = 0.1
_MAX_SPILL_FRACTION = 0.25
_MAX_SOLE_OBJECT_FRACTION = 0.75

Mask = Bool[np.ndarray, "n n"]


def select_foreground(
    view: View, foreground: Mask, inside: Mask, keep: Mask, erase: Mask, may_be_empty: bool
) -> Float[np.ndarray, "n n"]:
    """Selects the part of the foreground that agrees with the prompts.

    Args:
        view: The features.
        foreground: The cells of all candidate objects.
        inside: The cells in the box. All cells if there is no box.
        keep: The keep strokes.
        erase: The erase strokes.
        may_be_empty: Whether a short erase stroke may remove the whole foreground.

    Returns:
        A factor for the map: 1 on selected objects and 0 on rejected ones. A background cell has
        the value of the nearest object, whose soft edge it may hold.
    """
    selected = _drop_outside_components(foreground, inside, keep)
    erase = _drop_spill(erase, selected)
    graph = TokenGraph(view, selected)
    if len(graph.indices) and (erase | ~inside)[selected].any():
        keep_seeds, erase_seeds = graph.pool(keep & selected), graph.pool(erase & selected)
        scores = np.ones(len(graph.indices))
        if not inside[selected].all():
            scores = _propagate_box(graph, graph.pool(inside), keep_seeds, erase_seeds)
        if erase_seeds.any():
            strokes = np.array([graph.pool(stroke) for stroke in split_strokes(erase & selected)])
            max_fraction = 1 if may_be_empty else _MAX_SOLE_OBJECT_FRACTION
            scores = np.minimum(scores, _propagate_erase(graph, keep_seeds, strokes, max_fraction))
        stroke_signs = keep - 1.0 * erase
        selected = snap_to_edges(view.rgb, selected, graph.upsample(scores), stroke_signs)
    if np.array_equal(selected, foreground):
        return np.ones(foreground.shape, np.float32)
    nearest = ndimage.distance_transform_edt(
        ~foreground, return_distances=False, return_indices=True
    )
    return ndimage.uniform_filter(selected[tuple(nearest)].astype(np.float32), 3).round(3)


def split_strokes(strokes: Mask) -> list[Mask]:
    """Returns the connected components of `strokes`, largest first: at most `MAX_STROKE_COUNT`."""
    labels = label_components(strokes)
    order = 1 + np.argsort(-np.bincount(labels.ravel())[1:], kind="stable")
    groups = np.split(order, range(1, min(len(order), MAX_STROKE_COUNT)))
    return [np.isin(labels, group) for group in groups if len(group)]


def _drop_outside_components(foreground: Mask, inside: Mask, keep: Mask) -> Mask:
    """Drops the components that are mostly outside the box, unless the box is mostly theirs."""
    labels = label_components(foreground)
    areas, inside_areas, keep_areas = (
        np.bincount(labels.ravel(), (foreground & mask).ravel()) for mask in (True, inside, keep)
    )
    is_kept = (2 * inside_areas > areas) | (2 * inside_areas > inside_areas.max())
    return (is_kept | (keep_areas > 0))[labels] & foreground


def _drop_spill(erase: Mask, foreground: Mask) -> Mask:
    """Shortens the erase strokes that run along the background and only graze an object's body."""
    size = CELLS_PER_TOKEN + 1
    body = ndimage.maximum_filter(ndimage.minimum_filter(foreground, size), size)
    labels = label_components(erase)
    is_grazing = np.bincount(labels.ravel(), (body - _MAX_SPILL_FRACTION).ravel()) < 0
    return erase & ~(is_grazing[labels] & ndimage.maximum_filter(body, 5))


def _propagate_box(graph: TokenGraph, inside: Tokens, keep: Tokens, erase: Tokens) -> Tokens:
    """Returns negative scores on the objects that enter the box from outside."""
    is_outside = inside < 0.2
    keep_weights = BOX_PRIOR * graph.degrees * (inside > 0.5) + SEED_WEIGHT * keep
    scores = graph.propagate(keep_weights, SEED_WEIGHT * (is_outside + erase))
    is_kept = scores > 0
    if not is_kept.any():
        return np.ones_like(scores)
    # Where the box cuts through the object itself, the object is only clipped.
    labels = label_components(graph.to_grid(~is_kept)).ravel()[graph.indices]
    for label in range(1, labels.max() + 1):
        region = labels == label
        boxes = [
            np.array(find_bounding_box(graph.to_grid(nodes)))
            for nodes in (is_kept, is_kept | (region & (inside > 0.5)))
        ]
        gap = min(np.abs(boxes[0] - boxes[1]).max(), _MAX_BOX_GAP)
        if graph.measure_cut(region, is_kept) > MAX_OUTLINE_AFFINITY - BOX_GAP_PENALTY * gap:
            scores[region] = 1
    return scores


def _propagate_erase(
    graph: TokenGraph, keep: Tokens, strokes: Float[np.ndarray, "k tokens"], max_fraction: float
) -> Tokens:
    """Returns negative scores on the objects or parts under the erase `strokes`."""
    strokes = strokes[strokes.any(1)]
    is_erased = np.any(graph.grow_regions(strokes, keep, max_fraction), 0)
    erase_weights = SEED_WEIGHT * strokes.sum(0)
    if keep.any():
        # Competing strokes locate the boundary best, if they are on either side of it. Otherwise
        # they would divide one object in two.
        scores = graph.propagate(SEED_WEIGHT * keep, erase_weights)
        is_rejected = scores < -1e-3
        if 2 * graph.coverage[is_erased].sum() > graph.coverage[is_rejected].sum():
            return np.where(np.abs(scores) > 1e-3, scores, 1)
    region_weights = _REGION_WEIGHT * graph.degrees + 1e-3
    return graph.propagate(
        SEED_WEIGHT * keep + region_weights * ~is_erased, erase_weights + region_weights * is_erased
    )
