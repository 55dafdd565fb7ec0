"""Skeletons by the parallel thinning of Zhang and Suen (CACM, 1984).

Only the pixels whose neighborhood has changed are examined, so the time is linear in the area.
"""

import numpy as np
from jaxtyping import Int

from saljax_common.metrics import bitmaps
from saljax_common.metrics.bitmaps import Bitmap
from saljax_common.runtime.kernels import compile_kernel

# The neighborhoods whose center each of the two alternating passes removes, in the variant of
# scikit-image, on which published HCE values depend. The bits go clockwise from the northwest.
_REMOVED_NEIGHBORHOODS = (
    (
        *(3, 6, 7, 10, 11, 12, 14, 15, 28, 30, 31, 40, 60, 112, 120, 124, 130, 131, 134, 135),
        *(143, 159, 160, 161, 193, 194, 195, 198, 199, 207, 225, 227, 231, 240, 241, 243),
    ),
    (
        *(7, 10, 15, 24, 26, 28, 30, 31, 40, 56, 60, 62, 63, 96, 104, 108, 112, 120, 124, 126),
        *(130, 135, 160, 176, 192, 193, 195, 199, 224, 225, 240, 241, 248, 249, 252),
    ),
)
_IS_REMOVED = np.array([np.isin(range(256), codes) for codes in _REMOVED_NEIGHBORHOODS])


def get_neighbor_offsets(bitmap: Bitmap) -> Int[np.ndarray, " 8"]:
    """Returns a pixel's neighbors in `bitmap` as position offsets, counterclockwise from east."""
    stride = bitmaps.get_stride(bitmap)
    return np.array([1, 1 - stride, -stride, -1 - stride, -1, stride - 1, stride, stride + 1])


def compute_skeleton(bitmap: Bitmap) -> Bitmap:
    """Returns the skeleton of `bitmap`."""
    pixels = bitmaps.unpack_bitmap(bitmap)
    contour = bitmaps.unpack_bitmap(bitmap ^ bitmaps.erode_with_square(bitmap, 1))
    offsets = get_neighbor_offsets(bitmap)[(3 - np.arange(8)) % 8]
    _thin_pixels(pixels, np.flatnonzero(contour.view(bool)), offsets)
    return np.packbits(pixels, bitorder="little").view("<u8").reshape(bitmap.shape)


@compile_kernel
def _thin_pixels(pixels: np.ndarray, contour: np.ndarray, offsets: np.ndarray) -> None:
    """Thins the unpacked `pixels` in place, starting at the positions `contour`."""
    candidates, removed = np.empty(len(pixels), np.int32), np.empty(len(pixels), np.int32)
    # Each pixel's neighborhood, and the number of passes that have yet to examine that.
    neighborhoods, pass_counts = np.empty(len(pixels), np.uint8), np.zeros(len(pixels), np.uint8)
    for position in range(len(pixels)):
        neighborhoods[position] = 255
    for index in range(len(contour)):
        position = candidates[index] = contour[index]
        pass_counts[position] = 2
        for bit in range(8):
            neighborhoods[position] ^= (1 - pixels[position + offsets[bit]]) << bit
    candidate_count, parity = len(contour), 0
    while candidate_count:
        kept_count = removed_count = 0
        for index in range(candidate_count):
            position = candidates[index]
            is_removed = _IS_REMOVED[parity, neighborhoods[position]]
            pass_counts[position] -= 1
            pixels[position] = not is_removed
            removed[removed_count] = candidates[kept_count] = position
            removed_count += is_removed
            kept_count += (pass_counts[position] > 0) & (not is_removed)
        for index in range(removed_count):
            for bit in range(8):
                position = removed[index] - offsets[bit]
                neighborhoods[position] ^= 1 << bit
                candidates[kept_count] = position
                kept_count += pixels[position] & (pass_counts[position] == 0)
                pass_counts[position] = 2
        candidate_count, parity = kept_count, 1 - parity
