"""A map and its ground truth, in the forms that the optional metrics share."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, UInt8

from saljax_common.datasets.encodings import SALIENT_THRESHOLD
from saljax_common.metrics import bitmaps
from saljax_common.metrics.bitmaps import Bitmap

_SOFT_MASK_THRESHOLD = (SALIENT_THRESHOLD + 0.5) / 255


@dataclasses.dataclass(frozen=True)
class MapPair:
    """Holds one image's map and ground truth. Each derived form is computed on first use.

    Attributes:
        saliency: Contiguous uint8 [H, W], from `min_value` to `max_value`. High values are salient.
        mask: Contiguous [H, W]: bool, or float32 in [0, 1] if it is soft. 1 is salient.
        min_value: The pixel value that is normalized to 0.
        max_value: The pixel value that is normalized to 1.
    """

    saliency: UInt8[np.ndarray, "h w"]
    mask: np.ndarray
    min_value: int
    max_value: int

    @functools.cached_property
    def normalized_values(self) -> Float[np.ndarray, " 256"]:
        """The normalized value of each pixel value, rounded as in the reference toolboxes."""
        low, high = self.min_value / 255, self.max_value / 255
        return (np.arange(256) / 255 - low) / (high - low)

    @functools.cached_property
    def predicted_bitmap(self) -> Bitmap:
        """The pixels whose normalized value exceeds 0.5."""
        threshold = int(self.normalized_values.searchsorted(0.5, "right"))
        return bitmaps.pack_mask(self.saliency >= threshold)

    @functools.cached_property
    def true_bitmap(self) -> Bitmap:
        """The salient pixels of the ground truth."""
        return bitmaps.pack_mask(binarize_mask(self.mask))

    @functools.cached_property
    def full_bitmap(self) -> Bitmap:
        """All pixels of the image."""
        return bitmaps.make_full_bitmap(self.mask.shape)

    def get_kernel_arguments(self) -> tuple[np.ndarray, np.ndarray, np.float32, np.float32]:
        """Returns read-only views of the map and the mask, `min_value`, and the value range."""
        offset, value_range = (
            np.float32(self.min_value),
            np.float32(self.max_value - self.min_value),
        )
        return to_kernel_array(self.saliency), to_kernel_array(self.mask), offset, value_range


def binarize_mask(mask: np.ndarray) -> Bool[np.ndarray, "h w"]:
    """Returns a bool `mask` unchanged, and thresholds a soft one in [0, 1] above 128 / 255."""
    return mask if mask.dtype == bool else mask > _SOFT_MASK_THRESHOLD


def to_kernel_array(array: np.ndarray) -> np.ndarray:
    """Returns a contiguous read-only view, with bool as uint8, to limit Numba's specializations."""
    view = np.ascontiguousarray(array).view(np.uint8 if array.dtype == bool else array.dtype)
    view.flags.writeable = False
    return view
