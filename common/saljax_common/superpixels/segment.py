"""SLIC (Achanta et al., 2012): k-means over color and position, with local search windows."""

import math
from numbers import Integral, Real

import numpy as np
from jaxtyping import Float, Int, UInt8

from saljax_common.errors import UsageError
from saljax_common.runtime.kernels import compile_kernel
from saljax_common.superpixels.color import lab_planes
from saljax_common.superpixels.fragments import connect

ITERATION_COUNT = 10
MIN_SUBSAMPLED_CELL_SIZE = 7  # Subsampling keeps at least this many pixels across a grid cell.
SIMD_WIDTH = 8  # The number of float32 values in an AVX2 vector.


def slic(
    rgb: UInt8[np.ndarray, "h w 3"],
    count: int,
    compactness: float = 10.0,
    *,
    smooth: bool = False,
    min_size: float = 0.25,
) -> Int[np.ndarray, "h w"]:
    """Segments an image into superpixels.

    Args:
        rgb: The image, uint8 [H, W, 3]. It is processed at full resolution.
        count: The number of cells in the initial grid. The number of superpixels is close to it,
            but rarely equal.
        compactness: The Lab distance that has the same weight as a spatial distance of one grid
            cell, in (0, 1e6]. Higher values give squarer superpixels.
        smooth: Whether to blur the image first, with σ = 1.
        min_size: A fragment of at most this fraction of a grid cell, in [0, 1], is merged into the
            neighbor with the nearest mean color.

    Returns:
        4-connected labels, int32 [H, W], numbered from 0 in raster order.

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3], or another argument is out of range.

    >>> import numpy as np, saljax
    >>> print(saljax.slic(np.zeros((40, 60, 3), np.uint8), 6).max() + 1)
    6
    """
    return segment_lab_planes(lab_planes(rgb, smooth), count, compactness, min_size=min_size)


def segment_lab_planes(
    planes: Float[np.ndarray, "3 h w"],
    count: int,
    compactness: float = 10.0,
    *,
    min_size: float = 0.25,
) -> Int[np.ndarray, "h w"]:
    """Runs `slic` on Lab planes, so that several segmentations can share one color conversion.

    Args:
        planes: float32 [3, H, W], as from `lab_planes`.
        count: As for `slic`.
        compactness: As for `slic`.
        min_size: As for `slic`.

    Returns:
        4-connected labels, int32 [H, W], numbered from 0 in raster order.

    Raises:
        UsageError: If `planes` is not float32 [3, H, W], or another argument is out of range.
    """
    planes = np.asarray(planes)
    if planes.dtype != np.float32 or planes.ndim != 3 or len(planes) != 3 or not planes.size:
        raise UsageError(
            f"planes must be a non-empty float32 array [3, H, W], "
            f"got {planes.dtype} {list(planes.shape)}."
        )
    if not (isinstance(count, Integral) and count >= 1):
        raise UsageError(f"count must be a positive integer, got {count!r}.")
    if not (isinstance(compactness, Real) and 0 < compactness <= 1e6):
        raise UsageError(f"compactness must be above 0 and at most 1e6, got {compactness!r}.")
    if not (isinstance(min_size, Real) and 0 <= min_size <= 1):
        raise UsageError(f"min_size must be a fraction of a grid cell in [0, 1], got {min_size!r}.")
    planes = np.require(planes, requirements=["C", "A", "W"])
    row_count, column_count = _compute_grid_shape(planes.shape[1], planes.shape[2], int(count))
    clusters = _cluster_pixels(planes, row_count, column_count, float(compactness))
    return connect(clusters, planes, min_size * clusters.size / (row_count * column_count))


def _compute_grid_shape(height: int, width: int, cell_count: int) -> tuple[int, int]:
    """Returns the row and column counts of a grid of about `cell_count` nearly square cells."""
    min_dimension, max_dimension = sorted((height, width))
    cell_count = min(cell_count, height * width)
    minor_count = max(1, round(math.sqrt(cell_count * min_dimension / max_dimension)))
    major_count = min(max_dimension, round(cell_count / minor_count))
    return (minor_count, major_count) if height <= width else (major_count, minor_count)


def _cluster_pixels(
    planes: np.ndarray, row_count: int, column_count: int, compactness: float
) -> np.ndarray:
    """Returns each pixel's cluster index from 1, or 0 if it is outside every search window.

    A cluster may be disconnected.
    """
    _, height, width = planes.shape
    cell_shape = (height / row_count, width / column_count)
    spatial_weight = compactness**2 / (cell_shape[0] * cell_shape[1])
    stride = max(1, int(min(cell_shape) / MIN_SUBSAMPLED_CELL_SIZE))
    offset = stride // 2
    subsample = np.ascontiguousarray(planes[:, offset::stride, offset::stride])

    # The initial centers are the means of the grid cells.
    grid_rows = np.arange(offset, height, stride, dtype=np.int64) * row_count // height
    grid_columns = np.arange(offset, width, stride, dtype=np.int64) * column_count // width
    row_start_labels = (grid_rows[:, None] * column_count + 1).astype(np.int32)
    labels = row_start_labels + grid_columns.astype(np.int32)
    centers = np.zeros((row_count * column_count + 1, 6))
    radii = (cell_shape[0] / stride, cell_shape[1] / stride)
    buffers = _allocate_buffers(labels.shape)
    _fit_centers(subsample, labels, centers, spatial_weight * stride**2, *radii, *buffers)

    centers[:, 3:5] = centers[:, 3:5] * stride + offset
    labels = np.empty((height, width), np.int32)
    buffers = _allocate_buffers(labels.shape)
    _assign_pixels(planes, labels, centers, spatial_weight, *cell_shape, *buffers)
    return labels


def _allocate_buffers(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `min_distances` and `x_distances`. A kernel that allocates compiles much slower."""
    return np.empty(shape, np.float32), np.empty(shape[1], np.float32)


@compile_kernel
def _fit_centers(
    planes: np.ndarray,
    labels: np.ndarray,
    centers: np.ndarray,
    spatial_weight: float,
    radius_y: float,
    radius_x: float,
    min_distances: np.ndarray,
    x_distances: np.ndarray,
) -> None:
    """Runs Lloyd's algorithm from the initial `labels`, without the final assignment.

    The result is in `centers`, whose columns are L, a, b, y, x and the pixel count.
    """
    for iteration in range(ITERATION_COUNT):
        if iteration:
            _assign_pixels(
                planes,
                labels,
                centers,
                spatial_weight,
                radius_y,
                radius_x,
                min_distances,
                x_distances,
            )
        for k in range(len(centers)):
            for column in range(6):
                centers[k, column] = 0
        for y in range(labels.shape[0]):
            for x in range(labels.shape[1]):
                label = np.uint32(labels[y, x])
                centers[label, 0] += planes[0, y, x]
                centers[label, 1] += planes[1, y, x]
                centers[label, 2] += planes[2, y, x]
                centers[label, 3] += y
                centers[label, 4] += x
                centers[label, 5] += 1
        for k in range(len(centers)):
            for column in range(5):
                centers[k, column] /= max(centers[k, 5], 1.0)


@compile_kernel
def _assign_pixels(
    planes: np.ndarray,
    labels: np.ndarray,
    centers: np.ndarray,
    spatial_weight: float,
    radius_y: float,
    radius_x: float,
    min_distances: np.ndarray,
    x_distances: np.ndarray,
) -> None:
    """Writes to `labels` each pixel's nearest center among those whose search window contains it.

    The inner loop is written for LLVM to vectorize: it has only float32 values, no branches,
    unsigned indices (Numba checks signed ones for wraparound), and a window width that is a
    multiple of `SIMD_WIDTH`.
    """
    height, width = labels.shape
    for y in range(height):
        for x in range(width):
            labels[y, x] = 0
            min_distances[y, x] = np.inf
    window_width = min(width, int(2 * radius_x / SIMD_WIDTH + 1) * SIMD_WIDTH)
    for k in range(1, len(centers)):
        if centers[k, 5] == 0:
            continue
        center_l = np.float32(centers[k, 0])
        center_a, center_b = np.float32(centers[k, 1]), np.float32(centers[k, 2])
        center_y, center_x = centers[k, 3], centers[k, 4]
        left = max(0, min(int(center_x + 1 - window_width / 2), width - window_width))
        for i in range(window_width):
            x_distances[i] = spatial_weight * (left + i - center_x) * (left + i - center_x)
        top = max(0, int(center_y - radius_y + 1))
        bottom = min(height, int(center_y + radius_y + 1))
        for y in range(top, bottom):
            y_distance = np.float32(spatial_weight * (y - center_y) * (y - center_y))
            for i in range(window_width):
                row, column = np.uint64(y), np.uint64(left + i)
                dl = planes[0, row, column] - center_l
                da = planes[1, row, column] - center_a
                db = planes[2, row, column] - center_b
                distance = (dl * dl + da * da) + (db * db + (x_distances[i] + y_distance))
                min_distance, label = min_distances[row, column], labels[row, column]
                labels[row, column] = np.int32(k) if distance < min_distance else label
                min_distances[row, column] = distance if distance < min_distance else min_distance
