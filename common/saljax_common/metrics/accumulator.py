"""Aggregates per-image metrics into dataset metrics."""

import numpy as np
from jaxtyping import Float, Int

from saljax_common.metrics.formulas import BETA_SQUARED
from saljax_common.metrics.histograms import compute_curves
from saljax_common.metrics.names import CURVE_NAMES, MATLAB_MAX_F, METRIC_NAMES

# Integer sums do not depend on their order, so the result does not depend on the sharding.
_FIXED_POINT_SCALE = 2.0**36


class MetricAccumulator:
    """Running sums of metrics and curves, in constant memory.

    Attributes:
        image_count: The number of images added. While it is 0, every mean is NaN.
    """

    def __init__(self) -> None:
        self.image_count = 0
        self._metric_sums = np.zeros(len(METRIC_NAMES), np.int64)
        self._curve_sums = np.zeros((len(CURVE_NAMES), 256), np.int64)

    def add_images(
        self, metrics: Float[np.ndarray, "n 9"], histograms: Int[np.ndarray, "n 2 256"]
    ) -> None:
        """Adds the stacked results of `compute_image_metrics` for n images.

        Args:
            metrics: Floats [n, 9], in the order of `METRIC_NAMES`.
            histograms: Pixel counts [n, 2, 256], for the background and the foreground.
        """
        self.image_count += len(metrics)
        self._metric_sums += _sum_fixed_point(metrics)
        self._curve_sums += _sum_fixed_point(compute_curves(histograms))

    def compute_mean_curves(self) -> dict[str, Float[np.ndarray, " 256"]]:
        """Returns the mean of each of `CURVE_NAMES`: float64 [256], for thresholds 0 to 255."""
        return dict(zip(CURVE_NAMES, self._compute_mean(self._curve_sums), strict=True))

    def compute_mean_metrics(self) -> dict[str, float]:
        """Returns the dataset's value for each of `METRIC_NAMES`, and for `MATLAB_MAX_F`.

        Max F and max E use one threshold for all images. The others are means over the images.
        """
        precision, recall, f_curve, e_curve = self.compute_mean_curves().values()
        means = self._compute_mean(self._metric_sums).tolist()
        unscaled_f = precision * recall / np.maximum(BETA_SQUARED * precision + recall, 1e-30)
        return dict(zip(METRIC_NAMES, means, strict=True)) | {
            "max_f": float(f_curve.max()),
            "max_e": float(e_curve.max()),
            MATLAB_MAX_F: float((1 + BETA_SQUARED) * unscaled_f.max()),
        }

    def _compute_mean(self, sums: np.ndarray) -> np.ndarray:
        return sums / (_FIXED_POINT_SCALE * self.image_count or np.nan)


def _sum_fixed_point(values: np.ndarray) -> np.ndarray:
    return np.rint(values * _FIXED_POINT_SCALE).astype(np.int64).sum(axis=0)
