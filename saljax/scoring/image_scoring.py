"""Computes the record of one image: the default metrics, and any additional ones."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from saljax.scoring.metric_registry import Metric, compute_custom_metric
from saljax.scoring.result_cache import ImageRecord
from saljax_common.metrics.host import compute_image_metrics
from saljax_common.metrics.optional import OPTIONAL_METRICS


def score_image(
    saliency: UInt8[np.ndarray, "h w"], mask: np.ndarray, normalize: bool, metrics: Sequence[Metric]
) -> ImageRecord:
    """Scores one map.

    Args:
        saliency: uint8 [h, w], where 255 is salient. It is resized to the shape of `mask`.
        mask: The ground truth [H, W]: bool, or float32 in [0, 1] if it is soft. 1 is salient.
        normalize: Whether to apply min-max normalization to `saliency`.
        metrics: The metrics to compute besides the default ones.

    Raises:
        UsageError: If a custom metric fails.
    """
    default_values, histograms, pair = compute_image_metrics(saliency, mask, normalize)
    values = {}
    for metric in metrics:
        if metric.function:
            normalized_map = pair.normalized_values.astype(np.float32)[pair.saliency]
            values[metric.name] = compute_custom_metric(metric, normalized_map, mask)
        else:
            values[metric.name] = OPTIONAL_METRICS[metric.name](pair)
    return ImageRecord(default_values, histograms, values)
