"""Human correction efforts (HCE; Qin et al., ECCV 2022): the mouse clicks that would fix a mask.

An error region that borders on what it should become takes a click for each dominant point of that
border. Any other takes one click. Errors thinner than the tolerance of five pixels are ignored,
except on the ground truth's skeleton. Positions are those of `bitmaps`.
"""

import numpy as np

from saljax_common.metrics import bitmaps
from saljax_common.metrics.bitmaps import Bitmap
from saljax_common.metrics.pairs import MapPair
from saljax_common.metrics.skeletons import compute_skeleton, get_neighbor_offsets
from saljax_common.runtime.kernels import compile_kernel

_TOLERANCE = 5
_SQUARED_POLYGON_TOLERANCE = 4.0
_CROSS = (1, 0)
_EAST, _WEST = 0, 4  # Indices of `get_neighbor_offsets`.


def compute_correction_effort(pair: MapPair) -> float:
    """Returns the HCE of the map in `pair`, thresholded at 0.5. Lower is better."""
    predicted, expected, full = pair.predicted_bitmap, pair.true_bitmap, pair.full_bitmap
    diamond = range(_TOLERANCE, -1, -1)
    eroded_union = full ^ bitmaps.dilate_bitmap(full ^ (predicted | expected), full, diamond)

    def relax_errors(first: Bitmap, second: Bitmap) -> Bitmap:
        """Returns the pixels only in `first` that are within the tolerance of `eroded_union`."""
        errors = first & ~second & eroded_union
        for _ in range(_TOLERANCE):
            errors = bitmaps.dilate_bitmap(errors, full, _CROSS) & ~second
        return errors & first

    false_positives = relax_errors(predicted, expected)
    false_negatives = relax_errors(expected, predicted)
    false_negatives |= compute_skeleton(expected) & ~predicted
    foreground = (predicted & expected) | false_negatives
    background = full ^ (foreground | false_positives)
    shape = pair.mask.shape
    return float(
        _count_clicks(false_positives, foreground, full, shape)
        + _count_clicks(false_negatives, background, full, shape)
    )


def _count_clicks(errors: Bitmap, neighbors: Bitmap, full: Bitmap, shape: tuple[int, ...]) -> int:
    """Counts the dominant points along `neighbors`, and the regions of `errors` that touch none."""
    regions = bitmaps.find_components(errors, connects_diagonals=True)
    gaps = bitmaps.find_components(full ^ errors, connects_diagonals=False)
    is_hole = (gaps.boxes[:, :2] > 0).all(axis=1) & (gaps.boxes[:, 2:] < shape).all(axis=1)
    # A pixel on two contours counts for the first, so their order is that of the reference.
    starts = np.concatenate([regions.first_positions, gaps.first_positions[is_hole][::-1] - 1])
    directions = np.where(np.arange(len(starts)) < len(regions.areas), _WEST, _EAST)
    border = errors & bitmaps.dilate_bitmap(neighbors, full, _CROSS)
    point_counts = _count_dominant_points(
        bitmaps.unpack_bitmap(errors),
        bitmaps.unpack_bitmap(border),
        bitmaps.count_pixels(border),
        starts,
        directions,
        get_neighbor_offsets(errors),
    )
    labels = regions.labels[regions.starts.searchsorted(starts, "right") - 1]
    return int(np.maximum(np.bincount(labels, point_counts), 1).sum())


@compile_kernel
def _count_dominant_points(
    pixels: np.ndarray,
    is_pending: np.ndarray,
    pending_count: int,
    starts: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
) -> np.ndarray:
    """Follows each contour (Suzuki and Abe, 1985), and simplifies its spans of pending pixels.

    Args:
        pixels: The unpacked regions.
        is_pending: The contour pixels to count, each of which is cleared at its first visit.
        pending_count: The number of those pixels.
        starts: The position at which each contour starts.
        directions: For each start, the index in `offsets` of a neighbor outside the region.
        offsets: The result of `get_neighbor_offsets`.

    Returns:
        The number of dominant points on each contour.
    """
    stride, counts = offsets[6], np.zeros(len(starts), np.int64)
    points = np.empty((2 * pending_count, 2), np.int64)
    span_starts = np.empty(pending_count + 1, np.int64)
    for contour in range(len(starts)):
        position = start = last = starts[contour]
        direction = directions[contour]
        for _ in range(7):
            direction = (direction - 1) & 7
            if pixels[start + offsets[direction]]:
                last = start + offsets[direction]
                break
        point_count, span_count, is_in_span = 0, 0, False
        while True:
            if is_pending[position]:
                if not is_in_span:
                    span_starts[span_count] = point_count
                    span_count += 1
                points[point_count, 0], points[point_count, 1] = (
                    position % stride,
                    position // stride,
                )
                point_count += 1
            is_in_span, is_pending[position] = is_pending[position] != 0, 0
            if last == start:  # The region is a single pixel.
                break
            direction = (direction + 1) & 7
            while not pixels[position + offsets[direction]]:
                direction = (direction + 1) & 7
            if position == last and position + offsets[direction] == start:
                break
            position, direction = position + offsets[direction], (direction + 4) & 7
        span_starts[span_count], first_span = point_count, 0
        if span_count > 1:
            gap_x = abs(points[0, 0] - points[point_count - 1, 0])
            if max(gap_x, abs(points[0, 1] - points[point_count - 1, 1])) == 1:
                # The first span continues the last. The reference appends it in reverse.
                for index in range(span_starts[1]):
                    for axis in range(2):
                        points[point_count + index, axis] = points[span_starts[1] - 1 - index, axis]
                span_starts[span_count], first_span = point_count + span_starts[1], 1
        for span in range(first_span, span_count):
            counts[contour] += _simplify_polyline(points[span_starts[span] : span_starts[span + 1]])
    return counts


@compile_kernel
def _simplify_polyline(points: np.ndarray) -> int:
    """Returns the number of distinct `points` [n, 2] that the Douglas-Peucker algorithm keeps.

    As in OpenCV, which the reference uses, a final pass drops vertices of nearly straight joints.
    """
    if len(points) < 3:
        return len(points)
    vertices, ends = np.zeros(len(points), np.int64), np.empty(len(points), np.int64)
    vertex_count, ends[0], end_count = 1, len(points) - 1, 1
    while end_count:
        first, last = vertices[vertex_count - 1], ends[end_count - 1]
        dx, dy = points[last, 0] - points[first, 0], points[last, 1] - points[first, 1]
        squared_length, max_distance, farthest = dx * dx + dy * dy, 0, first
        for index in range(first + 1, last):
            x, y = points[index, 0] - points[first, 0], points[index, 1] - points[first, 1]
            projection = x * dx + y * dy
            overshoot = max(0, -projection, projection - squared_length)
            # The squared distance to the segment, times `squared_length`.
            distance = (x * dy - y * dx) ** 2 + overshoot**2
            if distance > max_distance:
                max_distance, farthest = distance, index
        if max_distance > _SQUARED_POLYGON_TOLERANCE * squared_length:
            ends[end_count], end_count = farthest, end_count + 1
        else:
            vertices[vertex_count], vertex_count, end_count = last, vertex_count + 1, end_count - 1
    kept_count, index = vertex_count, 1
    while index < vertex_count - 1:
        previous, following = points[vertices[index - 1]], points[vertices[index + 1]]
        dx, dy = following[0] - previous[0], following[1] - previous[1]
        x, y = points[vertices[index], 0] - previous[0], points[vertices[index], 1] - previous[1]
        is_near = 2 * (x * dy - y * dx) ** 2 <= _SQUARED_POLYGON_TOLERANCE * (dx * dx + dy * dy)
        if is_near and dx != 0 and dy != 0 and x * (dx - x) + y * (dy - y) >= 0:
            kept_count, index = kept_count - 1, index + 1
        index += 1
    return kept_count
