"""The F-, E- and S-measure, computed from pixel counts and moments.

The formulas are branchless, so the same code runs in Numba kernels and under JAX transformations.
The foreground is the ground truth's salient pixels, and an area is a pixel count.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable

BETA_SQUARED = 0.3
_EPSILON = 2.0**-52

Number = Any
"""A float, or a JAX array."""


class Moments(NamedTuple):
    """The statistics of a saliency map over a set of pixels.

    Attributes:
        area: The number of pixels.
        mean: The mean saliency, in [0, 1].
        variance: The sample variance of the saliency.
    """

    area: Number
    mean: Number
    variance: Number


@register_jitable
def safe_divide(numerator: Number, denominator: Number) -> Number:
    """Returns `numerator / denominator`, with a zero denominator replaced by 1: 0 / 0 is 0."""
    return numerator / (denominator + (denominator == 0))


@register_jitable
def compute_adaptive_threshold(mean: Number) -> Number:
    """Returns `min(2 * mean, 1)` for a map's `mean` saliency (Achanta et al., CVPR 2009)."""
    return _select_value(mean < 0.5, 2 * mean, 1.0)


@register_jitable
def compute_f_measure(
    true_positives: Number, false_positives: Number, foreground_area: Number
) -> Number:
    """Computes the F-measure (β² = 0.3) of a binary map.

    Args:
        true_positives: The number of foreground pixels predicted as salient.
        false_positives: The number of background pixels predicted as salient.
        foreground_area: The number of foreground pixels.

    Returns:
        A value in [0, 1]. Higher is better.
    """
    return safe_divide(
        (1 + BETA_SQUARED) * true_positives,
        BETA_SQUARED * foreground_area + true_positives + false_positives,
    )


@register_jitable
def compute_e_measure(
    true_positives: Number,
    false_positives: Number,
    foreground_area: Number,
    background_area: Number,
) -> Number:
    """Computes the enhanced-alignment measure (Fan et al., IJCAI 2018) of a binary map.

    The alignment is constant within each cell of the confusion matrix, so it has four terms.

    Args:
        true_positives: The number of foreground pixels predicted as salient.
        false_positives: The number of background pixels predicted as salient.
        foreground_area: The number of foreground pixels.
        background_area: The number of background pixels.

    Returns:
        A value in [0, 1]. Higher is better.
    """
    area = foreground_area + background_area
    map_mean = safe_divide(true_positives + false_positives, area)
    mask_mean = safe_divide(foreground_area, area)
    total = true_positives * _compute_alignment(1 - map_mean, 1 - mask_mean)
    total += false_positives * _compute_alignment(1 - map_mean, -mask_mean)
    total += (foreground_area - true_positives) * _compute_alignment(-map_mean, 1 - mask_mean)
    total += (background_area - false_positives) * _compute_alignment(-map_mean, -mask_mean)
    measure = _select_value(background_area == 0, map_mean, safe_divide(total, area))
    return _select_value(foreground_area == 0, 1 - map_mean, measure)


@register_jitable
def compute_s_measure(
    foreground: Moments, background: Moments, region_similarity: Number
) -> Number:
    """Computes the structure measure (Fan et al., ICCV 2017).

    It is the mean of an object-aware and a region-aware similarity.

    Args:
        foreground: The map's moments over the foreground.
        background: The map's moments over the background.
        region_similarity: The sum of `compute_region_similarity` over the four quadrants around
            the foreground's centroid.

    Returns:
        A value in [0, 1]. Higher is better.
    """
    foreground_similarity = _compute_object_similarity(foreground.mean, foreground.variance)
    background_similarity = _compute_object_similarity(1 - background.mean, background.variance)
    total = region_similarity + foreground.area * foreground_similarity
    total += background.area * background_similarity
    measure = (total > 0) * safe_divide(total, foreground.area + background.area) / 2
    measure = _select_value(background.area == 0, foreground.mean, measure)
    return _select_value(foreground.area == 0, 1 - background.mean, measure)


@register_jitable
def compute_region_similarity(region: Moments, foreground: Moments) -> Number:
    """Computes the structural similarity (SSIM) of a map and its mask within one region.

    Args:
        region: The map's moments over the whole region.
        foreground: The map's moments over the region's foreground pixels.

    Returns:
        The similarity multiplied by the region's area.
    """
    mask_mean = safe_divide(foreground.area, region.area)
    covariance = safe_divide(foreground.area * (foreground.mean - region.mean), region.area - 1)
    mask_variance = safe_divide(foreground.area * (1 - mask_mean), region.area - 1)
    denominator = (region.mean**2 + mask_mean**2) * (region.variance + mask_variance)
    numerator = 4 * region.mean * mask_mean * covariance
    return region.area * _select_value(denominator == 0, 1.0, numerator / (denominator + _EPSILON))


@register_jitable
def _compute_object_similarity(mean: Number, variance: Number) -> Number:
    # This form of the square root has a finite gradient at 0.
    standard_deviation = (variance > 0) * (variance + (variance == 0)) ** 0.5
    return 2 * mean / (mean * mean + 1 + standard_deviation)


@register_jitable
def _compute_alignment(map_bias: Number, mask_bias: Number) -> Number:
    """Returns a pixel's enhanced alignment, from its mean-centered map and mask values."""
    alignment = safe_divide(2 * map_bias * mask_bias, map_bias * map_bias + mask_bias * mask_bias)
    return (alignment + 1) ** 2 / 4


@register_jitable
def _select_value(condition: Any, if_true: Number, if_false: Number) -> Number:
    """Returns `if_true if condition else if_false` without branching. Both must be finite."""
    return condition * if_true + (1 - condition) * if_false
