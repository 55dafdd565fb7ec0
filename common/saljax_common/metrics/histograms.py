"""The metrics that can be computed from histograms of pixel values: all except weighted F.

One pass builds a background and a foreground histogram for each of the S-measure's four quadrants.
The remaining cost does not depend on the image size.
"""

import numpy as np
from jaxtyping import Float, Int, UInt8

from saljax_common.metrics import formulas
from saljax_common.metrics.formulas import Moments
from saljax_common.metrics.names import CURVE_NAMES, METRIC_NAMES
from saljax_common.runtime.kernels import compile_kernel

MAE, MAX_F, MEAN_F, ADAPTIVE_F, WEIGHTED_F, S_MEASURE, MAX_E, MEAN_E, ADAPTIVE_E = range(
    len(METRIC_NAMES)
)
PRECISION, RECALL, F_CURVE, E_CURVE = range(len(CURVE_NAMES))


@compile_kernel
def compute_histogram_metrics(
    saliency: UInt8[np.ndarray, "h w"], mask: UInt8[np.ndarray, "h w"], normalize: bool
) -> tuple[Float[np.ndarray, " 9"], Int[np.ndarray, "2 256"], int, int]:
    """Computes every metric of one map except weighted F.

    Args:
        saliency: uint8 [H, W]. 255 is salient.
        mask: uint8 [H, W], 1 on the foreground and 0 on the background.
        normalize: Whether to apply min-max normalization to `saliency`.

    Returns:
        A tuple of the metrics, float64 [9] in the order of `METRIC_NAMES` with weighted F left at
        0; the background and foreground histograms of the normalized map, uint32 [2, 256]; and the
        two pixel values that are normalized to 0 and to 1.
    """
    quadrant_counts = _compute_quadrant_histograms(saliency, mask)
    counts = np.zeros((2, 256), np.int64)
    min_value, max_value = 255, 0
    for value in range(256):
        for quadrant in range(4):
            for label in range(2):
                counts[label, value] += quadrant_counts[quadrant, label, value]
        if counts[0, value] + counts[1, value]:
            min_value, max_value = min(min_value, value), value
    if not normalize or min_value == max_value:
        min_value, max_value = 0, 255

    # The operations match the reference toolboxes', because rounding decides each value's bin.
    normalized = np.zeros(256)
    histograms = np.zeros((2, 256), np.uint32)
    for value in range(min_value, max_value + 1):
        normalized[value] = (value / 255 - min_value / 255) / (max_value / 255 - min_value / 255)
        for label in range(2):
            histograms[label, int(normalized[value] * 255)] += counts[label, value]

    background = _compute_moments(counts[0], normalized)
    foreground = _compute_moments(counts[1], normalized)
    area = background.area + foreground.area
    mean = (background.area * background.mean + foreground.area * foreground.mean) / area
    false_positives = true_positives = 0.0
    for value in range(min_value, max_value + 1):
        if normalized[value] >= formulas.compute_adaptive_threshold(mean):
            false_positives += counts[0, value]
            true_positives += counts[1, value]

    metrics = np.zeros(9)
    error_sum = background.area * background.mean + foreground.area * (1 - foreground.mean)
    metrics[MAE] = error_sum / area
    curves = np.empty((4, 256))
    _fill_curves(histograms, curves)
    for threshold in range(256):
        metrics[MAX_F] = max(metrics[MAX_F], curves[F_CURVE, threshold])
        metrics[MEAN_F] += curves[F_CURVE, threshold] / 256
        metrics[MAX_E] = max(metrics[MAX_E], curves[E_CURVE, threshold])
        metrics[MEAN_E] += curves[E_CURVE, threshold] / 256
    metrics[ADAPTIVE_F] = formulas.compute_f_measure(
        true_positives, false_positives, foreground.area
    )
    metrics[ADAPTIVE_E] = formulas.compute_e_measure(
        true_positives, false_positives, foreground.area, background.area
    )
    region_similarity, total_counts = 0.0, np.empty(256, np.int64)
    for quadrant in range(4):
        for value in range(256):
            total_counts[value] = (
                quadrant_counts[quadrant, 0, value] + quadrant_counts[quadrant, 1, value]
            )
        region_similarity += formulas.compute_region_similarity(
            _compute_moments(total_counts, normalized),
            _compute_moments(quadrant_counts[quadrant, 1], normalized),
        )
    metrics[S_MEASURE] = formulas.compute_s_measure(foreground, background, region_similarity)
    return metrics, histograms, min_value, max_value


@compile_kernel
def compute_curves(histograms: Int[np.ndarray, "n 2 256"]) -> Float[np.ndarray, "n 4 256"]:
    """Computes the precision, recall, F and E curves of n images.

    Args:
        histograms: The stacked histograms from `compute_histogram_metrics`, [n, 2, 256].

    Returns:
        float64 [n, 4, 256] in [0, 1], in the order of `CURVE_NAMES`, for thresholds 0 to 255.
    """
    curves = np.empty((len(histograms), 4, 256))
    for index in range(len(histograms)):
        _fill_curves(histograms[index], curves[index])
    return curves


@compile_kernel
def _compute_quadrant_histograms(
    saliency: np.ndarray, mask: np.ndarray
) -> Int[np.ndarray, "4 2 256"]:
    """Counts pixels by quadrant around the foreground's centroid, mask label and saliency value."""
    height, width = saliency.shape
    column_areas = np.zeros(width, np.int32)
    area = row_moment = column_moment = 0
    for y in range(height):
        row_area = np.int32(0)
        for x in range(width):
            row_area = np.int32(row_area + mask[y, x])
            column_areas[x] += mask[y, x]
        area += int(row_area)
        row_moment += int(row_area) * y
    for x in range(width):
        column_moment += column_areas[x] * x
    split_y = int(np.rint(row_moment / max(area, 1))) + 1
    split_x = int(np.rint(column_moment / max(area, 1))) + 1

    # Adjacent pixels use four separate counters, so that an increment need not wait for the last.
    lane_counts = np.zeros((4, 2, 256, 4), np.int32)
    for y in range(height):
        for is_right in range(2):
            quadrant = 2 * (y >= split_y) + is_right
            for x in range(is_right * split_x, width if is_right else split_x):
                column = np.uint64(x)
                lane = column & np.uint64(3)
                lane_counts[quadrant, mask[y, column], saliency[y, column], lane] += 1
    counts = np.zeros((4, 2, 256), np.int64)
    flat_lane_counts = lane_counts.reshape(-1)
    for index in range(len(flat_lane_counts)):
        counts.flat[index // 4] += flat_lane_counts[index]
    return counts


@compile_kernel
def _compute_moments(counts: np.ndarray, values: np.ndarray) -> Moments:
    """Returns the moments of `values` weighted by `counts`. A constant has variance exactly 0."""
    area = mean = squared_deviation_sum = 0.0
    for index in range(256):
        area += counts[index]
    for index in range(256):
        mean += counts[index] / max(area, 1.0) * values[index]
    for index in range(256):
        squared_deviation_sum += counts[index] * (values[index] - mean) ** 2
    return Moments(area, mean, squared_deviation_sum / max(area - 1, 1.0))


@compile_kernel
def _fill_curves(histograms: np.ndarray, curves: np.ndarray) -> None:
    """Writes one image's `curves` [4, 256] from its `histograms` [2, 256]."""
    foreground_area = background_area = true_positives = false_positives = 0.0
    for threshold in range(256):
        foreground_area += histograms[1, threshold]
        background_area += histograms[0, threshold]
    for threshold in range(255, -1, -1):
        false_positives += histograms[0, threshold]
        true_positives += histograms[1, threshold]
        curves[PRECISION, threshold] = true_positives / max(true_positives + false_positives, 1.0)
        curves[RECALL, threshold] = true_positives / max(foreground_area, 1.0)
        curves[F_CURVE, threshold] = formulas.compute_f_measure(
            true_positives, false_positives, foreground_area
        )
        curves[E_CURVE, threshold] = formulas.compute_e_measure(
            true_positives, false_positives, foreground_area, background_area
        )
