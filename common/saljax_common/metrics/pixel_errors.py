"""Metrics of the error at each pixel: the matting metrics, and size-invariant MAE.

The matting metrics (Rhemann et al., CVPR 2009) cover the whole image, as is usual without a trimap.
Lower is better for all. The kernels take `MapPair.get_kernel_arguments()`, and sum each column
separately, so that their loops compile to SIMD.
"""

import numpy as np

from saljax_common.metrics import bitmaps
from saljax_common.metrics.pairs import MapPair, to_kernel_array
from saljax_common.runtime.kernels import compile_kernel

_SUM_UNIT = 1000  # Papers report SAD, Grad and Conn in thousands.
_MIN_OBJECT_AREA = 50
_LEVEL_COUNT = 10
_MIN_CONNECTIVITY_DISTANCE = np.float32(0.15)
_ROUNDING_TOLERANCE = 1e-6

_SIGMA, _RADIUS = 1.4, 4
_OFFSETS = np.arange(-_RADIUS, _RADIUS + 1)
_GAUSSIAN = np.exp(-(_OFFSETS**2) / (2 * _SIGMA**2))
_SMOOTHING_TAPS, _DERIVATIVE_TAPS = (
    (taps / np.linalg.norm(taps)).astype(np.float32) for taps in (_GAUSSIAN, _OFFSETS * _GAUSSIAN)
)


def compute_mae(pair: MapPair) -> float:
    """Returns the mean absolute error of `pair`."""
    return _sum_image_errors(pair, is_squared=False) / pair.mask.size


def compute_sad(pair: MapPair) -> float:
    """Returns the sum of the absolute errors of `pair`, in thousands."""
    return _sum_image_errors(pair, is_squared=False) / _SUM_UNIT


def compute_mse(pair: MapPair) -> float:
    """Returns the mean squared error of `pair`."""
    return _sum_image_errors(pair, is_squared=True) / pair.mask.size


def compute_size_invariant_mae(pair: MapPair) -> float:
    """Returns the SI-MAE (Li et al., ICML 2024) of `pair`.

    The MAE in each object's bounding box has weight 1. That of the remaining pixels has the ratio
    of their area to the boxes' as its weight. The objects are the mask's 4-connected components of
    at least 50 pixels or, if there is none, the largest ones. An empty mask gives the MAE.
    """
    components = bitmaps.find_components(pair.true_bitmap, connects_diagonals=False)
    if not len(components.areas):
        return compute_mae(pair)
    boxes = components.boxes[components.areas >= min(_MIN_OBJECT_AREA, components.areas.max())]
    saliency, mask, offset, value_range = pair.get_kernel_arguments()
    is_boxed, box_error_sum = np.zeros(mask.shape, bool), 0.0
    outer_saliency, outer_mask = saliency.copy(), mask.copy()
    for top, left, bottom, right in boxes.tolist():
        box = np.s_[top:bottom, left:right]
        arrays = to_kernel_array(saliency[box]), to_kernel_array(mask[box])
        box_error_sum += _sum_errors(*arrays, offset, value_range, False) / arrays[0].size
        is_boxed[box], outer_saliency[box], outer_mask[box] = True, pair.min_value, 0
    arrays = to_kernel_array(outer_saliency), to_kernel_array(outer_mask)
    outer_error, boxed_area = (
        _sum_errors(*arrays, offset, value_range, False),
        np.count_nonzero(is_boxed),
    )
    total_weight = len(boxes) + (mask.size - boxed_area) / boxed_area
    return float((box_error_sum + outer_error / boxed_area) / total_weight)


def compute_gradient_error(pair: MapPair) -> float:
    """Returns the sum of the squared differences of gradient magnitudes in `pair`, in thousands.

    The gradients are Gaussian derivatives with σ = 1.4, whose filters have unit norm.
    """
    saliency, mask, _, value_range = pair.get_kernel_arguments()
    return _sum_gradient_errors(saliency, mask, value_range) / _SUM_UNIT


def compute_connectivity_error(pair: MapPair) -> float:
    """Returns the connectivity error of `pair`, in thousands.

    A pixel's level is the highest threshold, in steps of 0.1, up to which it stays in the largest
    4-connected region where both the map and the mask reach the threshold. Its disconnection is its
    value above that level, if that is at least 0.15. The error sums their absolute differences.
    """
    (height, width), stride = pair.mask.shape, bitmaps.get_stride(pair.full_bitmap)
    levels = np.zeros((height + 2) * stride, np.uint8)
    for level in range(_LEVEL_COUNT):
        threshold = (level + 1) / _LEVEL_COUNT - _ROUNDING_TOLERANCE
        is_above = pair.saliency >= int(pair.normalized_values.searchsorted(threshold))
        is_above &= pair.mask if pair.mask.dtype == bool else pair.mask >= threshold
        components = bitmaps.find_components(bitmaps.pack_mask(is_above), connects_diagonals=False)
        if not len(components.areas):
            break
        is_largest = components.labels == components.areas.argmax()
        _raise_levels(levels, components.starts[is_largest], components.stops[is_largest], level)
    level_rows = np.ascontiguousarray(levels.reshape(-1, stride)[1:-1, :width])
    return _sum_connectivity_errors(*pair.get_kernel_arguments(), level_rows) / _SUM_UNIT


def _sum_image_errors(pair: MapPair, is_squared: bool) -> float:
    return _sum_errors(*pair.get_kernel_arguments(), is_squared)


@compile_kernel
def _sum_errors(
    saliency: np.ndarray,
    mask: np.ndarray,
    offset: np.float32,
    value_range: np.float32,
    is_squared: bool,
) -> float:
    """Returns the sum of the absolute errors, or of their squares."""
    height, width = saliency.shape
    column_sums, total = np.zeros(width, np.float32), 0.0
    for y in range(height):
        for x in range(width):
            error = abs(np.float32(saliency[y, x]) - offset - np.float32(mask[y, x]) * value_range)
            column_sums[x] += error * error if is_squared else error
        if y % 128 == 127 or y == height - 1:  # For a binary mask, float32 is exact until here.
            for x in range(width):
                total += column_sums[x]
                column_sums[x] = 0
    return total / float(value_range) ** (2 if is_squared else 1)


@compile_kernel
def _sum_gradient_errors(saliency: np.ndarray, mask: np.ndarray, value_range: np.float32) -> float:
    height, width = saliency.shape
    buffers = np.empty((2, width + 2 * _RADIUS), np.float32)
    magnitudes, column_sums = np.empty((2, width), np.float32), np.zeros(width)
    scale = np.float32(1 / value_range)
    for y in range(height):
        _fill_gradient_magnitudes(saliency, y, buffers[0], buffers[1], magnitudes[0])
        _fill_gradient_magnitudes(mask, y, buffers[0], buffers[1], magnitudes[1])
        for x in range(width):
            error = magnitudes[0, x] * scale - magnitudes[1, x]
            column_sums[x] += error * error
    return _sum_values(column_sums)


@compile_kernel
def _fill_gradient_magnitudes(
    image: np.ndarray, y: int, smoothed: np.ndarray, derivative: np.ndarray, output: np.ndarray
) -> None:
    """Writes row `y` to `output`, using two padded row buffers. The border is replicated."""
    height, width = image.shape
    center = image[y]
    for x in range(width):
        smoothed[x + _RADIUS] = _SMOOTHING_TAPS[_RADIUS] * np.float32(center[x])
        derivative[x + _RADIUS] = 0
    for distance in range(1, _RADIUS + 1):
        above, below = image[max(y - distance, 0)], image[min(y + distance, height - 1)]
        weight, slope = _SMOOTHING_TAPS[_RADIUS + distance], _DERIVATIVE_TAPS[_RADIUS + distance]
        for x in range(width):
            smoothed[x + _RADIUS] += weight * (np.float32(below[x]) + np.float32(above[x]))
            derivative[x + _RADIUS] += slope * (np.float32(below[x]) - np.float32(above[x]))
    for x in range(_RADIUS):
        smoothed[x], smoothed[-1 - x] = smoothed[_RADIUS], smoothed[-1 - _RADIUS]
        derivative[x], derivative[-1 - x] = derivative[_RADIUS], derivative[-1 - _RADIUS]
    for x in range(width):
        horizontal = vertical = np.float32(0)
        for tap in range(2 * _RADIUS + 1):
            horizontal += _DERIVATIVE_TAPS[tap] * smoothed[x + tap]
            vertical += _SMOOTHING_TAPS[tap] * derivative[x + tap]
        output[x] = np.sqrt(horizontal * horizontal + vertical * vertical)


@compile_kernel
def _raise_levels(levels: np.ndarray, starts: np.ndarray, stops: np.ndarray, level: int) -> None:
    """Increments the entries of the flat array `levels` that are in a run and equal `level`."""
    for run in range(len(starts)):
        values = levels[starts[run] : stops[run]]
        for x in range(len(values)):
            values[x] += values[x] == np.uint8(level)


@compile_kernel
def _sum_connectivity_errors(
    saliency: np.ndarray,
    mask: np.ndarray,
    offset: np.float32,
    value_range: np.float32,
    levels: np.ndarray,
) -> float:
    height, width = saliency.shape
    column_sums = np.zeros(width)
    min_distance = np.float32(_MIN_CONNECTIVITY_DISTANCE - _ROUNDING_TOLERANCE)
    for y in range(height):
        for x in range(width):
            level = np.float32(levels[y, x]) / np.float32(_LEVEL_COUNT)
            predicted = (np.float32(saliency[y, x]) - offset) / value_range - level
            expected = np.float32(mask[y, x]) - level
            predicted = predicted if predicted >= min_distance else np.float32(0)
            expected = expected if expected >= min_distance else np.float32(0)
            column_sums[x] += abs(predicted - expected)
    return _sum_values(column_sums)


@compile_kernel
def _sum_values(values: np.ndarray) -> float:
    """Returns `values.sum()`, which Numba is slower to compile."""
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total
