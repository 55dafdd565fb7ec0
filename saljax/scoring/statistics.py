"""Bootstrap confidence intervals and paired permutation tests over a dataset's images."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from saljax.scoring.result import Result

RESAMPLE_COUNT = 1000
# These two limits bound the memory. The number of pairs is quadratic in the number of methods.
_MAX_DRAWS_PER_BATCH = 1 << 18
_MAX_PAIRS_PER_BATCH = 32

Interval = tuple[float, float]


class Comparison(NamedTuple):
    """Holds a paired test of one metric between two methods. results.json stores these fields.

    Attributes:
        dataset: The dataset's name.
        method: The name of the method under test.
        baseline: The name of the method that it is compared with.
        score: The metric's name.
        images: The number of images that both methods scored. The test uses only those.
        difference: The metric of `method` minus that of `baseline`.
        interval: The 95% percentile bootstrap interval of `difference`.
        p_value: The p-value of a two-sided paired permutation test.
    """

    dataset: str
    method: str
    baseline: str
    score: str
    images: int
    difference: float
    interval: Interval
    p_value: float


def compute_intervals(result: Result) -> dict[str, Interval]:
    """Computes the 95% percentile bootstrap interval of each metric, with a fixed seed.

    Args:
        result: One method's result on one dataset.

    Returns:
        The lower and upper bound for each of `result.metric_names`; NaN for fewer than two images.
    """
    intervals = _compute_bootstrap_intervals(_drop_failed_rows(result.contributions))
    return dict(zip(result.metric_names, intervals, strict=True))


def compute_comparisons(results: Sequence[Result]) -> list[Comparison]:
    """Compares every pair of methods on one dataset, with fixed seeds.

    Args:
        results: The results on that dataset. In each pair, the earlier one is the baseline.

    Returns:
        A comparison for each metric and each pair that has a scored image in common.
    """
    # Pairs with the same scored images share their random draws, which saves time.
    pairs_by_images: dict[bytes, list[tuple[Result, Result]]] = {}
    for baseline, method in itertools.combinations(results, 2):
        is_scored = ~np.isnan(baseline.contributions[:, 0] + method.contributions[:, 0])
        if is_scored.any():
            key = np.packbits(is_scored).tobytes()
            pairs_by_images.setdefault(key, []).append((baseline, method))
    return [
        comparison
        for pairs in pairs_by_images.values()
        for batch in itertools.batched(pairs, _MAX_PAIRS_PER_BATCH)
        for comparison in _compare_pairs(batch)
    ]


def _compare_pairs(pairs: Sequence[tuple[Result, Result]]) -> Iterator[Comparison]:
    """Yields the comparisons of (baseline, method) pairs that have the same scored images."""
    differences = _drop_failed_rows(
        np.hstack([method.contributions - baseline.contributions for baseline, method in pairs])
    )
    means = differences.mean(axis=0).tolist()
    intervals, p_values = _compute_bootstrap_intervals(differences), _compute_p_values(differences)
    metric_names = pairs[0][0].metric_names
    for column, ((baseline, method), metric) in enumerate(itertools.product(pairs, metric_names)):
        yield Comparison(
            dataset=method.dataset,
            method=method.method,
            baseline=baseline.method,
            score=metric,
            images=len(differences),
            difference=means[column],
            interval=intervals[column],
            p_value=p_values[column],
        )


def _drop_failed_rows(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values[:, 0])]


def _compute_bootstrap_intervals(values: Float[np.ndarray, "images columns"]) -> list[Interval]:
    """Returns the 95% percentile bootstrap interval of each column's mean."""
    image_count = len(values)
    if image_count < 2:
        return [(np.nan, np.nan)] * values.shape[1]
    rng = np.random.default_rng(0)
    means = []
    for batch_size in _get_batch_sizes(image_count):
        indices = rng.integers(image_count, size=(batch_size, image_count), dtype=np.int32)
        weights = np.array([np.bincount(row, minlength=image_count) for row in indices], float)
        means.append(weights @ values / image_count)
    lower_bounds, upper_bounds = np.percentile(np.vstack(means), [2.5, 97.5], axis=0).tolist()
    return list(zip(lower_bounds, upper_bounds, strict=True))


def _compute_p_values(differences: Float[np.ndarray, "images columns"]) -> list[float]:
    """Returns each column's p-value in a two-sided permutation test.

    Under the null hypothesis, each paired difference is equally likely to have either sign.
    """
    image_count, column_count = differences.shape
    rng = np.random.default_rng(1)
    observed_sums = np.abs(differences.sum(axis=0)) * (1 - 1e-9)  # Ties count despite rounding.
    extreme_counts = np.ones(column_count)
    for batch_size in _get_batch_sizes(image_count):
        signs = 2.0 * rng.integers(2, size=(batch_size, image_count), dtype=bool) - 1
        extreme_counts += (np.abs(signs @ differences) >= observed_sums).sum(axis=0)
    return (extreme_counts / (RESAMPLE_COUNT + 1)).tolist()


def _get_batch_sizes(image_count: int) -> list[int]:
    """Returns the number of resamples in each batch. Their sum is `RESAMPLE_COUNT`."""
    size = max(1, _MAX_DRAWS_PER_BATCH // image_count)
    return [min(size, RESAMPLE_COUNT - start) for start in range(0, RESAMPLE_COUNT, size)]
