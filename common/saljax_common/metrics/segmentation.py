"""Metrics of a map that is thresholded at 0.5: IoU, Dice, Boundary IoU and mean boundary accuracy.

Each is in [0, 1], and higher is better. An overlap of two empty masks is 0, as in PySODMetrics.
"""

import math

from saljax_common.metrics.bitmaps import Bitmap, count_pixels, dilate_bitmap, erode_with_square
from saljax_common.metrics.pairs import MapPair

_BOUNDARY_DIAGONAL_FRACTION = 0.02
_RADIUS_COUNT = 5


def compute_iou(pair: MapPair) -> float:
    """Returns the intersection over union of the thresholded map and the mask in `pair`."""
    return _compute_bitmap_iou(pair.predicted_bitmap, pair.true_bitmap)


def compute_dice(pair: MapPair) -> float:
    """Returns the Dice coefficient of the thresholded map and the mask in `pair`."""
    iou = compute_iou(pair)
    return 2 * iou / (1 + iou)


def compute_boundary_iou(pair: MapPair) -> float:
    """Returns the Boundary IoU (Cheng et al., CVPR 2021) of `pair`.

    It is the IoU of each mask's pixels within 2% of the image's diagonal of its contour, in the
    chessboard distance. The image's border counts as a contour.
    """
    distance = max(1, round(_BOUNDARY_DIAGONAL_FRACTION * math.hypot(*pair.mask.shape)))
    predicted_boundary, true_boundary = (
        bitmap ^ erode_with_square(bitmap, distance)
        for bitmap in (pair.predicted_bitmap, pair.true_bitmap)
    )
    return _compute_bitmap_iou(predicted_boundary, true_boundary)


def compute_mean_boundary_accuracy(pair: MapPair) -> float:
    """Returns the mBA (Cheng et al., CascadePSP, CVPR 2020) of `pair`.

    It is the pixel accuracy within a radius of the mask's contour, averaged over five radii from 1
    toward (height + width) / 300. If the mask has no contour, it is the accuracy of all pixels.
    """
    full, mask = pair.full_bitmap, pair.true_bitmap
    errors, radius_range = mask ^ pair.predicted_bitmap, sum(pair.mask.shape) / 300 - 1
    radii = [1 + int(radius_range / _RADIUS_COUNT * index) for index in range(_RADIUS_COUNT)]
    accuracies = {}
    for radius in set(radii):
        disk = [round(math.sqrt(radius**2 - y**2)) for y in range(radius + 1)]
        band = dilate_bitmap(mask, full, disk) & dilate_bitmap(full ^ mask, full, disk)
        band = band if band.any() else full
        accuracies[radius] = 1 - count_pixels(errors & band) / count_pixels(band)
    return sum(accuracies[radius] for radius in radii) / _RADIUS_COUNT


def _compute_bitmap_iou(first: Bitmap, second: Bitmap) -> float:
    return count_pixels(first & second) / max(count_pixels(first | second), 1)
