"""Robust Background Detection (Zhu, Liang, Wei and Sun, CVPR 2014): saliency without training.

The superpixel graphs have a few hundred nodes, so they are stored as dense matrices.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float, UInt8

from saljax_common import imaging
from saljax_common.errors import UsageError
from saljax_common.runtime import blas
from saljax_common.runtime.kernels import compile_kernel
from saljax_common.superpixels import (
    adjacency,
    check_rgb,
    on_border,
    region_centres,
    region_means,
    slic,
    to_lab,
)

MAX_IMAGE_SIZE = 400  # The paper's lengths in pixels assume images of this size.
CELL_AREA = 600
MAX_SUPERPIXEL_COUNT = 4000  # The all-pairs shortest paths take cubic time.
MIN_SUPERPIXEL_COUNT = 100  # Otherwise a thumbnail would have only a few, all on its border.
BORDER_WIDTH = 8
MAX_FRAME_WIDTH = 30
FRAME_EDGE_FRACTION = 0.6  # Over this fraction of a frame's inner boundary is edge pixels.
FRAME_UNIFORM_FRACTION = 0.9  # At least this fraction of a frame's outermost line is one color.
EDGE_THRESHOLD = 20  # Across an edge, a channel's 8-bit value changes by more than this.
JUST_NOTICEABLE_DIFFERENCE = 2.3  # In Lab units.
MIN_NEIGHBOR_SIGMA = 0.1  # In a drawing, most adjacent superpixels have identical colors.

PairwiseValues = Float[np.ndarray, "regions regions"]
AdjacencyMatrix = Bool[np.ndarray, "regions regions"]
RegionValues = Float[np.ndarray, " regions"]
RegionMask = Bool[np.ndarray, " regions"]


def rbd(
    rgb: UInt8[np.ndarray, "h w 3"],
    *,
    cell_area: float = CELL_AREA,
    compactness: float = 20.0,
    colour_sigma: float | None = None,
    boundary_sigma: float = 1.0,
    spatial_sigma: float = 0.4,
    neighbour_weight: float = 0.1,
    background_weight: float = 5.0,
    sure_connectivity: float = 3.0,
) -> Float[np.ndarray, "h w"]:
    """Computes a saliency map by Robust Background Detection.

    Args:
        rgb: The image, uint8 [H, W, 3].
        cell_area: Pixels per superpixel, after the image is downscaled to at most 400 pixels long.
        compactness: The compactness of `slic`.
        colour_sigma: σ_clr, in Lab units, of the geodesic distances and of the smoothness term.
            None estimates it from the image.
        boundary_sigma: σ_bndCon, which converts boundary connectivity to background probability.
        spatial_sigma: σ_spa, the spatial range of the contrast, as a fraction of the image size.
        neighbour_weight: μ, the minimum smoothness weight between adjacent superpixels.
        background_weight: The weight of the background term in the objective.
        sure_connectivity: A superpixel whose boundary connectivity exceeds this is constrained to
            a saliency of 0.

    Returns:
        float32 [H, W] in [0, 1], where 1 is salient. The map of a uniform image is 0.

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3], a keyword argument is not positive and finite,
            or `cell_area` gives more than 4,000 superpixels.

    >>> import numpy as np, deepshallow_jax
    >>> rgb = np.zeros((120, 160, 3), np.uint8)
    >>> rgb[40:80, 60:100] = 200, 30, 30
    >>> print(deepshallow_jax.rbd(rgb, spatial_sigma=0.25)[60, 80].round())
    1.0
    """
    options = {
        "colour_sigma": colour_sigma,
        "boundary_sigma": boundary_sigma,
        "spatial_sigma": spatial_sigma,
        "neighbour_weight": neighbour_weight,
        "background_weight": background_weight,
        "sure_connectivity": sure_connectivity,
    }
    for name, value in {"cell_area": cell_area, **options}.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be a finite number above 0, got {value!r}.")
    rgb = check_rgb(rgb)
    downscaled = imaging.downscale_image(rgb, MAX_IMAGE_SIZE)
    interior = inside_frame(downscaled)
    saliency = np.zeros(downscaled.shape[:2], np.float32)
    solve_graph = functools.partial(_compute_region_saliency, **options)  # type: ignore[arg-type]
    cropped = np.ascontiguousarray(downscaled[interior])
    saliency[interior] = _compute_pixel_saliency(cropped, cell_area, compactness, solve_graph)
    return np.require(imaging.resize_image(saliency, rgb.shape), requirements="W")


def inside_frame(rgb: UInt8[np.ndarray, "h w 3"]) -> tuple[slice, slice]:
    """Detects a uniformly colored frame around an image.

    Args:
        rgb: The image, uint8 [H, W, 3].

    Returns:
        The row and column slices of the frame's interior, or of the whole image if it has no frame.
    """
    transposed = rgb.swapaxes(0, 1)
    views = rgb, rgb[::-1], transposed, transposed[::-1]
    frame_widths = [_measure_top_frame(view) for view in views]
    if np.count_nonzero(frame_widths) < 2:  # A single edge is more often a horizon.
        return slice(None), slice(None)
    top, bottom, left, right = frame_widths
    return slice(top, rgb.shape[0] - bottom), slice(left, rgb.shape[1] - right)


def _measure_top_frame(rgb: np.ndarray) -> int:
    """Returns the row count from a uniform top row to the innermost edge row, or 0 if none."""
    top_row = rgb[0].astype(np.int16)
    median_color = np.sort(top_row, axis=0)[len(top_row) // 2]
    if _compute_differing_fraction(top_row, median_color) > 1 - FRAME_UNIFORM_FRACTION:
        return 0
    rows = rgb[: min(MAX_FRAME_WIDTH, len(rgb) // 10) + 2].astype(np.int16, order="C")
    edge_fractions = _compute_differing_fraction(rows[2:], rows[:-2])
    edge_rows = np.flatnonzero(edge_fractions > FRAME_EDGE_FRACTION)
    return int(edge_rows[-1]) + 1 if len(edge_rows) else 0


def _compute_differing_fraction(rows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns each row's fraction of pixels that differ from `reference` by > EDGE_THRESHOLD."""
    is_different = np.abs(rows - reference) > EDGE_THRESHOLD
    return (is_different[..., 0] | is_different[..., 1] | is_different[..., 2]).mean(axis=-1)


def _compute_pixel_saliency(
    rgb: np.ndarray, cell_area: float, compactness: float, solve_graph: Callable[..., RegionValues]
) -> np.ndarray:
    """Segments a frameless image, and assigns each pixel the saliency of its superpixel."""
    height, width, _ = rgb.shape
    superpixel_count = max(MIN_SUPERPIXEL_COUNT, round(height * width / cell_area))
    if superpixel_count > MAX_SUPERPIXEL_COUNT:
        raise UsageError(
            f"cell_area={cell_area} gives more than {MAX_SUPERPIXEL_COUNT} superpixels; "
            "increase it."
        )
    labels = slic(rgb, superpixel_count, compactness, min_size=0.25)
    color_distances = _compute_distances(to_lab(region_means(labels, rgb)))
    # Min-max normalization would amplify imperceptible noise into an object.
    if color_distances.max() < JUST_NOTICEABLE_DIFFERENCE:
        return np.zeros(labels.shape, np.float32)
    centers = region_centres(labels) / np.array([height, width], np.float32)
    spatial_distances = _compute_distances(centers)
    cell_scale = math.sqrt(height * width / superpixel_count / CELL_AREA)
    is_on_border = on_border(labels, max(1, round(BORDER_WIDTH * cell_scale)))
    saliency = solve_graph(color_distances, spatial_distances, adjacency(labels), is_on_border)
    return saliency.take(labels)


def _compute_region_saliency(
    color_distances: PairwiseValues,
    spatial_distances: PairwiseValues,
    is_adjacent: AdjacencyMatrix,
    is_on_border: RegionMask,
    colour_sigma: float | None,
    boundary_sigma: float,
    spatial_sigma: float,
    neighbour_weight: float,
    background_weight: float,
    sure_connectivity: float,
) -> RegionValues:
    """Returns the saliency in [0, 1] of two or more superpixels, with the options of `rbd`."""
    unit_costs = np.where(is_adjacent, np.float32(1), np.float32(np.inf))
    hop_counts = _compute_shortest_paths(unit_costs, 2)
    is_border_pair = is_on_border[:, None] & is_on_border
    noise_floor, geodesic_sigma, neighbor_sigma = _estimate_color_scales(
        color_distances, is_adjacent, hop_counts == 2
    )

    edge_costs = np.maximum(color_distances - noise_floor, 0)
    connectivity = _compute_boundary_connectivity(
        np.where(is_adjacent | is_border_pair, edge_costs, np.inf),
        is_on_border,
        colour_sigma or geodesic_sigma,
    )
    background = 1 - np.exp(-((connectivity / boundary_sigma) ** 2) / 2)
    foreground = _compute_weighted_contrast(
        color_distances, spatial_distances, background, spatial_sigma
    )
    is_linked = (hop_counts <= 2) | is_border_pair
    smoothness = _apply_gaussian(color_distances, colour_sigma or neighbor_sigma) * is_linked
    smoothness += np.float32(neighbour_weight) * is_adjacent
    background[connectivity > sure_connectivity] = 1000
    saliency = _optimize_saliency(smoothness, background_weight * background, foreground)
    return _normalize_min_max(saliency).astype(np.float32)


def _estimate_color_scales(
    color_distances: PairwiseValues, is_adjacent: AdjacencyMatrix, is_two_hops: AdjacencyMatrix
) -> tuple[float, float, float]:
    """Returns the noise floor of color distances, the geodesic σ and the smoothness σ."""
    nearest_distance = _compute_mean_nearest_distance(color_distances, is_adjacent)
    noise_floor = _compute_mean_nearest_distance(color_distances, is_two_hops)
    edge_distances = np.sort(color_distances[is_adjacent])
    top_count = max(1, round(len(edge_distances) / 100))
    top_distance = float(edge_distances[-top_count:].mean())
    geodesic_sigma = max(5, min(10, 3 * nearest_distance, top_distance / 10))
    neighbor_sigma = max(MIN_NEIGHBOR_SIGMA, min(3 * nearest_distance, top_distance / 5, 20))
    return noise_floor, geodesic_sigma, neighbor_sigma


def _compute_boundary_connectivity(
    edge_costs: PairwiseValues, is_on_border: RegionMask, sigma: float
) -> RegionValues:
    """Returns BndCon: the border length of each superpixel's soft region, over √(its area)."""
    membership = _apply_gaussian(_compute_shortest_paths(edge_costs, 3 * sigma), sigma)
    return (membership * is_on_border).sum(axis=1) / np.sqrt(membership.sum(axis=1))


def _compute_weighted_contrast(
    color_distances: PairwiseValues,
    spatial_distances: PairwiseValues,
    background: RegionValues,
    sigma: float,
) -> RegionValues:
    """Returns the contrast with the nearby background, in [0, 1] and 0 below Otsu's threshold."""
    pairwise_contrast = color_distances * _apply_gaussian(spatial_distances, sigma) * background
    contrast = _normalize_min_max(pairwise_contrast.sum(axis=1))
    return np.where(contrast < _compute_otsu_threshold(contrast), 0, contrast)


def _optimize_saliency(
    smoothness: PairwiseValues, background: RegionValues, foreground: RegionValues
) -> RegionValues:
    """Minimizes Σ background s² + Σ foreground (s − 1)² + Σ smoothness (sᵢ − sⱼ)² over s."""
    matrix = np.negative(smoothness, dtype=np.float64, order="C")
    matrix[np.diag_indices_from(matrix)] += background + foreground - matrix.sum(axis=1)
    with blas.limit_to_one_thread():
        return scipy.linalg.cho_solve(scipy.linalg.cho_factor(matrix), foreground)


def _compute_shortest_paths(edge_costs: PairwiseValues, max_length: float) -> PairwiseValues:
    """Returns all-pairs path lengths, exact up to `max_length`. An infinite cost means no edge."""
    lengths = np.array(edge_costs, np.float32, order="C")
    np.fill_diagonal(lengths, 0)
    _run_floyd_warshall(lengths, float(max_length))
    return lengths


def _compute_distances(points: Float[np.ndarray, "regions axes"]) -> PairwiseValues:
    return np.sqrt(sum(np.square(axis[:, None] - axis) for axis in np.ascontiguousarray(points.T)))


def _apply_gaussian(distances: PairwiseValues, sigma: float) -> PairwiseValues:
    """Returns exp(−d² / 2σ²), truncated to 0 beyond 3σ."""
    exponent = np.square(np.minimum(distances, 3 * sigma)) * (-0.5 / sigma**2)
    return np.exp(exponent) * (distances <= 3 * sigma)


def _compute_mean_nearest_distance(distances: PairwiseValues, graph: AdjacencyMatrix) -> float:
    """Returns the mean distance from a node to its nearest neighbor in `graph`, or 0 if none."""
    min_distances = np.where(graph, distances, np.inf).min(axis=1)[graph.any(axis=1)]
    return float(min_distances.mean()) if len(min_distances) else 0.0


def _normalize_min_max(values: RegionValues) -> RegionValues:
    return (values - values.min()) / (np.ptp(values) or 1)


def _compute_otsu_threshold(values: RegionValues) -> float:
    """Returns the minimum of the upper class in the split of maximum between-class variance."""
    sorted_values = np.sort(values).astype(np.float64)
    lower_counts = np.arange(1, len(sorted_values))
    lower_deviations = np.cumsum(sorted_values - sorted_values.mean())[:-1]
    variances = lower_deviations**2 / (lower_counts * lower_counts[::-1])
    return float(sorted_values[variances.argmax() + 1])


@compile_kernel
def _run_floyd_warshall(lengths: np.ndarray, max_length: float) -> None:
    """Updates `lengths` in place, without extending paths that already exceed `max_length`."""
    node_count = len(lengths)
    for via in range(node_count):
        for source in range(node_count):
            prefix_length = lengths[via, source]
            if prefix_length <= max_length and source != via:
                for target in range(node_count):
                    current = lengths[source, target]
                    candidate = prefix_length + lengths[via, target]
                    lengths[source, target] = candidate if candidate < current else current
