"""The metrics that are computed only on request."""

from collections.abc import Callable

from saljax_common.metrics import correction_effort, pixel_errors, segmentation
from saljax_common.metrics.pairs import MapPair

OPTIONAL_METRICS: dict[str, Callable[[MapPair], float]] = {
    "iou": segmentation.compute_iou,
    "dice": segmentation.compute_dice,
    "boundary_iou": segmentation.compute_boundary_iou,
    "mba": segmentation.compute_mean_boundary_accuracy,
    "hce": correction_effort.compute_correction_effort,
    "si_mae": pixel_errors.compute_size_invariant_mae,
    "sad": pixel_errors.compute_sad,
    "mse": pixel_errors.compute_mse,
    "grad": pixel_errors.compute_gradient_error,
    "conn": pixel_errors.compute_connectivity_error,
}
"""The function of one image for each metric's name. A dataset's value is the images' mean."""
