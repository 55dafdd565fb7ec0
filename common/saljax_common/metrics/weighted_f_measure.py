"""The weighted F-measure (Margolin, Zelnik-Manor and Tal, CVPR 2014).

A false positive at distance `d` from the foreground has weight `2 - 2 ** (-d / 5)`. A foreground
pixel's error is capped at the Gaussian-weighted mean of the errors around it, in which each
background pixel takes the error of its nearest foreground pixel.

The Euclidean distance transform is separable: one pass along the columns, and then a search of each
row at increasing offsets until no required distance can decrease. The loops compile to SIMD.

The kernels share two int16 buffers for the current row. `vertical_squared` holds each column's
squared vertical distance to the foreground, after `_MAX_DISTANCE` entries of padding.
`nearest_squared` holds the smallest squared Euclidean distance found so far for each pixel.
"""

from typing import Any

import numpy as np
from jaxtyping import UInt8

from saljax_common.runtime.kernels import compile_kernel

_MAX_DISTANCE = 96  # Here the weight is 2 to a relative 1e-6, and squares still fit in int16.
_RADIUS = 3  # Of the 7 × 7 Gaussian.
_MAX_WINDOW_DISTANCE_SQUARED = 2 * _RADIUS**2
_OFFSETS_PER_PASS = 4  # The first pass is exact for every pixel within the Gaussian's window.
_SIMD_LANES = 64  # Each pass is rounded up to a multiple of this, to avoid a scalar remainder loop.
_FIXED_POINT_SCALE = 2**24

_to_int64: Any = np.int64  # Numba would specialize a kernel for each literal argument.
_to_index = np.uint64  # Numba omits the negative-index check for unsigned indices.

# The weight of a false positive by its squared distance, which is 0 only on the foreground.
_WEIGHTS = np.rint(
    _FIXED_POINT_SCALE * (2 - 0.5 ** (np.sqrt(np.arange(_MAX_DISTANCE**2 + 1)) / 5))
).astype(np.int32)
_WEIGHTS[0] = 0
_GAUSSIAN = np.exp(-(np.arange(-_RADIUS, _RADIUS + 1) ** 2) / (2 * 5**2))
_TAP_0, _TAP_1, _TAP_2, _TAP_3 = (_GAUSSIAN / _GAUSSIAN.sum()).astype(np.float32)[_RADIUS:]


@compile_kernel
def compute_weighted_f(
    saliency: UInt8[np.ndarray, "h w"],
    mask: UInt8[np.ndarray, "h w"],
    min_value: int,
    max_value: int,
) -> float:
    """Computes the weighted F-measure of one map.

    Args:
        saliency: uint8 [H, W], from `min_value` to `max_value`. High values are salient.
        mask: uint8 [H, W], 1 on the foreground and 0 on the background.
        min_value: The pixel value that is normalized to 0.
        max_value: The pixel value that is normalized to 1.

    Returns:
        A value in [0, 1], which is 0 for an empty mask. Higher is better.
    """
    height, width = saliency.shape
    column_distances, area = _compute_column_distances(mask)
    if area == 0:
        return 0.0
    errors = np.zeros((height + 2 * _RADIUS, width + 2 * _RADIUS), np.uint8)
    nearest_squared = np.zeros(width + _SIMD_LANES, np.int16)
    vertical_squared = np.empty(len(nearest_squared) + 2 * _MAX_DISTANCE, np.int16)
    for x in range(len(vertical_squared)):
        vertical_squared[x] = _MAX_DISTANCE**2
    false_positive_sum = 0.0
    for y in range(height):
        min_distance = np.uint8(_MAX_DISTANCE)
        for x in range(width):
            distance = column_distances[y, x]
            vertical_squared[_MAX_DISTANCE + x] = nearest_squared[x] = distance * distance
            min_distance = min(min_distance, distance)
        _update_distances(vertical_squared, nearest_squared, _to_int64(0), width, _to_int64(1))
        if min_distance <= _RADIUS:
            _fill_row_errors(
                saliency,
                mask,
                y,
                max_value,
                column_distances,
                vertical_squared,
                nearest_squared,
                errors,
            )
        false_positive_sum += _sum_false_positives(
            saliency[y], min_value, vertical_squared, nearest_squared, _to_int64(min_distance)
        )
    true_positives = area - _sum_false_negatives(errors, mask) / (max_value - min_value)
    false_positives = false_positive_sum / (max_value - min_value)
    return max(0.0, 2 * true_positives / (area + true_positives + false_positives))


@compile_kernel
def _compute_column_distances(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the vertical distances to the foreground, capped at `_MAX_DISTANCE`, and its area."""
    height, width = mask.shape
    distances = np.empty((height, width), np.uint8)
    previous_row = np.empty(width, np.uint8)
    area = 0
    for x in range(width):
        previous_row[x] = _MAX_DISTANCE
    for y in range(height):
        for x in range(width):
            distance = min(np.uint8(previous_row[x] + 1), np.uint8(_MAX_DISTANCE))
            distances[y, x] = previous_row[x] = distance & (mask[y, x] - 1)  # 0 on the foreground.
        row_area = np.int32(0)
        for x in range(width):
            row_area = np.int32(row_area + mask[y, x])
        area += _to_int64(row_area)
    for y in np.arange(height - 1, -1, -1):  # LLVM does not vectorize under a descending `range`.
        row = distances[y]
        for x in range(width):
            row[x] = previous_row[x] = min(row[x], np.uint8(previous_row[x] + 1))
    return distances, area


@compile_kernel
def _update_distances(
    vertical_squared: np.ndarray, nearest_squared: np.ndarray, start: int, stop: int, offset: int
) -> None:
    """Lowers `nearest_squared[start:stop]` using the columns `offset` to `offset + 3` away."""
    left, right = _MAX_DISTANCE - offset - 3, _MAX_DISTANCE + offset
    for index in range((stop - start + _SIMD_LANES - 1) // _SIMD_LANES * _SIMD_LANES):
        x = start + index
        minimum = nearest_squared[_to_index(x)]
        for step in range(_OFFSETS_PER_PASS):
            candidate = min(
                vertical_squared[_to_index(left + x + 3 - step)],
                vertical_squared[_to_index(right + x + step)],
            )
            minimum = min(minimum, np.int16(candidate + (offset + step) ** 2))
        nearest_squared[_to_index(x)] = minimum


@compile_kernel
def _fill_row_errors(
    saliency: np.ndarray,
    mask: np.ndarray,
    y: int,
    max_value: int,
    column_distances: np.ndarray,
    vertical_squared: np.ndarray,
    nearest_squared: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Writes row `y` of the padded `errors`, on the foreground and within the window around it.

    Ties for the nearest foreground pixel are broken leftward and then upward, as in SciPy.
    """
    width = saliency.shape[1]
    for x in range(width):
        errors[_to_index(y + _RADIUS), x + _RADIUS] = max_value - saliency[_to_index(y), x]
    for x in range(width):
        if np.uint16(nearest_squared[x] - 1) < _MAX_WINDOW_DISTANCE_SQUARED:  # 0 wraps around.
            column = x
            for offset in range(_OFFSETS_PER_PASS, -_OFFSETS_PER_PASS - 1, -1):
                candidate = vertical_squared[_to_index(_MAX_DISTANCE + x + offset)] + offset**2
                column = x + offset if candidate == nearest_squared[x] else column
            distance = _to_int64(column_distances[y, column])
            row = y - distance if y >= distance and mask[y - distance, column] else y + distance
            errors[y + _RADIUS, x + _RADIUS] = max_value - saliency[row, column]


@compile_kernel
def _sum_false_positives(
    saliency_row: np.ndarray,
    min_value: int,
    vertical_squared: np.ndarray,
    nearest_squared: np.ndarray,
    min_distance: int,
) -> float:
    """Returns the distance-weighted sum of one row's background values above `min_value`.

    Only those pixels need an exact distance. `min_distance` is the row's minimum vertical distance.
    """
    width = len(saliency_row)
    for x in range(width):
        nearest_squared[x] = nearest_squared[x] * (saliency_row[x] != np.uint8(min_value))
    sum_start, sum_stop = _trim_span(nearest_squared, _to_int64(0), width, _to_int64(0))
    start, stop = sum_start, sum_stop
    for offset in range(1 + _OFFSETS_PER_PASS, _MAX_DISTANCE, _OFFSETS_PER_PASS):
        start, stop = _trim_span(nearest_squared, start, stop, offset**2 + min_distance**2)
        if start == stop:
            break
        _update_distances(vertical_squared, nearest_squared, start, stop, offset)
    total = 0
    for x in range(sum_start, sum_stop):
        weight = _WEIGHTS[_to_index(nearest_squared[_to_index(x)])]
        total += weight * (saliency_row[_to_index(x)] - min_value)
    return total / _FIXED_POINT_SCALE


@compile_kernel
def _trim_span(nearest_squared: np.ndarray, start: int, stop: int, bound: int) -> tuple[int, int]:
    """Returns (`start`, `stop`) without the pixels at either end that are at most `bound`."""
    while start < stop and nearest_squared[_to_index(start)] <= bound:
        start += 1
    while start < stop and nearest_squared[_to_index(stop - 1)] <= bound:
        stop -= 1
    return start, stop


@compile_kernel
def _sum_false_negatives(errors: np.ndarray, mask: np.ndarray) -> float:
    """Returns the sum over the foreground of min(error, Gaussian-blurred error)."""
    height, width = mask.shape
    vertical_blur = np.empty(width + 2 * _RADIUS, np.float32)
    column_sums = np.zeros(width)
    for y in range(height):
        mask_row, error_row = mask[y], errors[y + _RADIUS, _RADIUS:]
        max_error = np.uint8(0)
        for x in range(width):
            max_error = max(max_error, np.uint8(error_row[x] * mask_row[x]))
        if max_error == 0:
            continue
        rows = errors[y : y + 7]
        for x in range(len(vertical_blur)):
            vertical_blur[x] = (
                _TAP_0 * np.float32(rows[3, x])
                + _TAP_1 * (np.float32(rows[2, x]) + np.float32(rows[4, x]))
                + _TAP_2 * (np.float32(rows[1, x]) + np.float32(rows[5, x]))
                + _TAP_3 * (np.float32(rows[0, x]) + np.float32(rows[6, x]))
            )
        for x in range(width):
            blurred_error = (
                _TAP_0 * vertical_blur[x + 3]
                + _TAP_1 * (vertical_blur[x + 2] + vertical_blur[x + 4])
                + _TAP_2 * (vertical_blur[x + 1] + vertical_blur[x + 5])
                + _TAP_3 * (vertical_blur[x] + vertical_blur[x + 6])
            )
            column_sums[x] += min(blurred_error, np.float32(error_row[x])) * np.float32(mask_row[x])
    total = 0.0
    for x in range(width):
        total += column_sums[x]
    return total
