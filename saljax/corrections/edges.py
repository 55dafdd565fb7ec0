"""Moves a boundary of token resolution onto the image's edges, with a random walker over cells."""

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage, sparse
from scipy.sparse import linalg

BAND_RADIUS = 9
"""How far the boundary may move, in cells."""
EDGE_CONTRAST = 4.0
MIN_EDGE_WEIGHT = 0.001
SCORE_WEIGHT, STROKE_WEIGHT = 0.002, 0.02


def snap_to_edges(
    rgb: UInt8[np.ndarray, "n n 3"],
    mask: Bool[np.ndarray, "n n"],
    scores: Float[np.ndarray, "n n"],
    strokes: Float[np.ndarray, "n n"],
) -> Bool[np.ndarray, "n n"]:
    """Splits a mask near the zero crossing of its scores, where the color changes most.

    Args:
        rgb: The image, uint8 [n, n, 3].
        mask: The cells to split.
        scores: Floats in [-1, 1], which are positive on the cells to select.
        strokes: 1 on strokes that select, -1 on those that reject, and 0 elsewhere. They are soft
            constraints, so a stroke that crosses an edge slightly does not move the boundary.

    Returns:
        The selected cells of `mask`.
    """
    is_selected = scores >= 0
    near_selected, near_rejected = (
        ndimage.maximum_filter(mask & side, 2 * BAND_RADIUS + 1)
        for side in (is_selected | (strokes > 0), ~is_selected | (strokes < 0))
    )
    is_free = (mask & near_selected & near_rejected).ravel()
    indices = np.arange(mask.size).reshape(mask.shape)
    first = np.concatenate([indices[:-1], indices[:, :-1]], None)
    second = np.concatenate([indices[1:], indices[:, 1:]], None)
    is_edge = (is_free[first] | is_free[second]) & mask.ravel()[first] & mask.ravel()[second]
    if not is_edge.any():
        return is_selected & mask
    first, second, colors = first[is_edge], second[is_edge], rgb.reshape(-1, 3).astype(np.float32)
    differences = np.linalg.norm(colors[first] - colors[second], axis=1)
    scale = np.median(differences) + differences.mean() + 2
    weights = np.exp(-EDGE_CONTRAST * differences / scale) + MIN_EDGE_WEIGHT
    adjacency = sparse.coo_array((weights, (first, second)), shape=(mask.size, mask.size))
    adjacency = (adjacency + adjacency.T).tocsr()[is_free]

    values, strokes = np.where(is_selected, 1.0, -1.0).ravel(), strokes.ravel()[is_free]
    diagonal = adjacency.sum(1) + SCORE_WEIGHT + STROKE_WEIGHT * np.abs(strokes)
    sources = adjacency @ (values * ~is_free) + STROKE_WEIGHT * strokes
    sources += SCORE_WEIGHT * np.clip(2 * scores.ravel()[is_free], -1, 1)
    matrix = sparse.diags_array(diagonal) - adjacency[:, is_free]
    values[is_free] = linalg.spsolve(matrix.tocsc(), sources, "MMD_AT_PLUS_A")
    return (values.reshape(mask.shape) > 0) & mask
