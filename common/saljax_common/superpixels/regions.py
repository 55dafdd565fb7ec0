"""Statistics and adjacency of labeled regions.

Labels are non-negative integers [H, W]. Each result has `labels.max() + 1` rows; the row of a label
that no pixel has is zero.
"""

from numbers import Integral

import numpy as np
from jaxtyping import Bool, Float, Int, Real, UInt8

from saljax_common.errors import UsageError
from saljax_common.runtime.kernels import compile_kernel
from saljax_common.superpixels.color import check_rgb

MAX_GRAPH_REGIONS = 20_000  # A dense adjacency matrix of this size takes 400 MB.


def region_means(
    labels: Int[np.ndarray, "h w"], values: Real[np.ndarray, "h w *channels"]
) -> Float[np.ndarray, "regions *channels"]:
    """Computes the mean of `values` in each region.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.
        values: Numbers [H, W] or [H, W, C].

    Returns:
        float32 [regions] or [regions, C]; 0 for a label that no pixel has.

    Raises:
        UsageError: If `labels` is invalid, or `values` is not numeric or differs from it in size.
    """
    labels, region_count = _check_labels(labels)
    values = _check_values(values, labels)
    flat_values = np.require(values, np.float32, ["C", "A", "W"]).reshape(labels.size, -1)
    sums = np.zeros((region_count, flat_values.shape[1] + 1))
    _sum_by_label(labels.reshape(-1), flat_values, sums)
    means = sums[:, :-1] / np.maximum(sums[:, -1:], 1)
    return means.astype(np.float32).reshape(region_count, *values.shape[2:])


def region_centres(labels: Int[np.ndarray, "h w"]) -> Float[np.ndarray, "regions 2"]:
    """Computes the centroid of each region.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.

    Returns:
        The mean row and column, float32 [regions, 2]; 0 for a label that no pixel has.

    Raises:
        UsageError: If `labels` is invalid.
    """
    labels, _ = _check_labels(labels)
    positions = np.empty((*labels.shape, 2), np.float32)
    positions[..., 0] = np.arange(labels.shape[0], dtype=np.float32)[:, None]
    positions[..., 1] = np.arange(labels.shape[1], dtype=np.float32)
    return region_means(labels, positions)


def region_medians(
    labels: Int[np.ndarray, "h w"], values: Real[np.ndarray, "h w"]
) -> Float[np.ndarray, " regions"]:
    """Computes the median of `values` in each region.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.
        values: Numbers [H, W].

    Returns:
        float32 [regions]: the mean of the two middle values for an even pixel count, and 0 for a
        label that no pixel has.

    Raises:
        UsageError: If `labels` is invalid, or `values` is not numeric or differs from it in shape.
    """
    labels, region_count = _check_labels(labels)
    values = _check_values(values, labels)
    if values.ndim != 2:
        raise UsageError(f"values must have one channel, [H, W], got {list(values.shape)}.")
    # One sort orders all regions: a 64-bit key has the label above the bits of the value.
    keys = np.left_shift(labels.reshape(-1), 32, dtype=np.int64)
    keys += _flip_negatives(np.ascontiguousarray(values, np.float32).reshape(-1).view(np.int32))
    keys.sort()
    bounds = np.searchsorted(keys, (np.arange(region_count + 1, dtype=np.int64) << 32) - (1 << 31))
    starts, ends = bounds[:-1], bounds[1:]
    middle_keys = keys.take([(starts + ends - 1) // 2, (starts + ends) // 2], mode="clip")
    lower, upper = _flip_negatives(middle_keys.astype(np.int32)).view(np.float32)
    return np.where(ends > starts, lower / 2 + upper / 2, 0)


def region_histograms(
    labels: Int[np.ndarray, "h w"], rgb: UInt8[np.ndarray, "h w 3"], bins: int
) -> Float[np.ndarray, "regions 3*bins"]:
    """Computes the red, green and blue histograms of each region.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.
        rgb: The image, uint8 [H, W, 3].
        bins: The number of bins per channel, from 1 to 256.

    Returns:
        The three histograms concatenated, float32 [regions, 3 * bins]. Each sums to 1, or to 0 for
        a label that no pixel has.

    Raises:
        UsageError: If an argument is invalid, or `rgb` and `labels` differ in size.
    """
    labels, region_count = _check_labels(labels)
    rgb = np.require(_check_values(check_rgb(rgb), labels, "rgb"), requirements=["C", "W"])
    if not (isinstance(bins, Integral) and 1 <= bins <= 256):
        raise UsageError(f"bins must be an integer from 1 to 256, got {bins!r}.")
    counts = np.zeros((region_count, 3, bins), np.int64)
    _accumulate_histograms(labels.reshape(-1), rgb.reshape(-1, 3), counts)
    fractions = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
    return fractions.astype(np.float32).reshape(region_count, -1)


def adjacency(labels: Int[np.ndarray, "h w"]) -> Bool[np.ndarray, "regions regions"]:
    """Computes the adjacency matrix of the regions, under 4-connectivity.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.

    Returns:
        Symmetric bool [regions, regions] with a False diagonal.

    Raises:
        UsageError: If `labels` is invalid or has more than 20,000 regions.
    """
    labels, region_count = _check_labels(labels)
    if region_count > MAX_GRAPH_REGIONS:
        raise UsageError(
            f"labels must have at most {MAX_GRAPH_REGIONS} regions, got {region_count}."
        )
    is_adjacent = np.zeros((region_count, region_count), bool)
    _mark_neighbors(labels, is_adjacent)
    np.fill_diagonal(is_adjacent, False)
    return is_adjacent | is_adjacent.T


def on_border(labels: Int[np.ndarray, "h w"], width: int) -> Bool[np.ndarray, " regions"]:
    """Finds the regions that touch the image border.

    Args:
        labels: Each pixel's region index, integers [H, W] from 0.
        width: The width of the border in pixels, at least 1.

    Returns:
        bool [regions], True for a region with a pixel in the outer `width` rows or columns.

    Raises:
        UsageError: If `labels` or `width` is invalid.
    """
    labels, region_count = _check_labels(labels)
    if not (isinstance(width, Integral) and width >= 1):
        raise UsageError(f"width must be a positive integer, got {width!r}.")
    is_on_border = np.zeros(region_count, bool)
    for view in (labels, labels[::-1], labels.T, labels.T[::-1]):
        is_on_border[view[:width]] = True
    return is_on_border


def _check_labels(labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns `labels` in the dtype and layout of the kernels, and the number of regions."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "iu" or labels.ndim != 2 or not labels.size:
        raise UsageError(
            f"labels must be a non-empty array of integers [H, W], "
            f"got {labels.dtype} {list(labels.shape)}."
        )
    min_label, max_label = int(labels.min()), int(labels.max())
    if min_label < 0 or max_label > labels.size:
        raise UsageError(
            f"labels must range from 0 to at most the pixel count ({labels.size}), "
            f"got {min_label} to {max_label}."
        )
    return np.require(labels, np.int32, ["C", "A", "W"]), max_label + 1


def _check_values(values: np.ndarray, labels: np.ndarray, name: str = "values") -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf" or values.shape[:2] != labels.shape or not values.size:
        raise UsageError(
            f"{name} must be a numeric array with the height and width of labels, "
            f"{list(labels.shape)}, got {values.dtype} {list(values.shape)}."
        )
    return values


def _flip_negatives(bits: np.ndarray) -> np.ndarray:
    """Maps float32 bit patterns to int32s with the same sort order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@compile_kernel
def _sum_by_label(labels: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    """Accumulates each label's channel sums in `sums`, and its pixel count in the last column."""
    channel_count = values.shape[1]
    for i in range(len(labels)):
        label = np.uint32(labels[i])
        for channel in range(channel_count):
            sums[label, channel] += values[i, channel]
        sums[label, channel_count] += 1


@compile_kernel
def _accumulate_histograms(labels: np.ndarray, rgb: np.ndarray, counts: np.ndarray) -> None:
    bin_count = counts.shape[2]
    for i in range(len(labels)):
        for channel in range(3):
            counts[np.uint32(labels[i]), channel, np.uint32(rgb[i, channel] * bin_count >> 8)] += 1


@compile_kernel
def _mark_neighbors(labels: np.ndarray, is_adjacent: np.ndarray) -> None:
    """Sets `is_adjacent` from each pixel's label to the labels to its left and above it."""
    height, width = labels.shape
    for y in range(height):
        y_above = max(y - 1, 0)
        left_label = np.uint32(labels[y, 0])
        for x in range(width):
            label = np.uint32(labels[y, x])
            is_adjacent[label, left_label] = True
            is_adjacent[label, np.uint32(labels[y_above, x])] = True
            left_label = label
