"""Quantizes samples of more than 8 bits, by the range that their data type declares."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Shaped, UInt8

from saljax_common.errors import PictureError

Samples = Shaped[np.ndarray, "height width *channels"]
QuantizedSamples = UInt8[np.ndarray, "height width *channels"]
QuantizeFunction = Callable[[Samples], QuantizedSamples]

_MAX_OVERSHOOT = 0.25  # Resampling and sharpening can push floats this fraction out of range.
_MAX_HIGHLIGHT_FRACTION = 0.25
_MIN_GAIN = 16
_ROWS_PER_STRIP = 256


def quantize_image_samples(samples: Samples) -> QuantizedSamples:
    """Quantizes an image. White is the maximum of an integer type, and 1 for floats.

    Args:
        samples: Integers or floats, [H, W] or [H, W, C]. Non-finite values count as 0, and
            highlights above white are clipped.

    Returns:
        uint8 of the same shape, with white at 255.

    Raises:
        PictureError: If `samples` has negative values, or over a quarter of its nonzero values
            are above white.
    """
    return _scale_to_uint8(*_find_image_white_point(samples))


def normalize_image_samples(samples: Samples) -> QuantizedSamples:
    """Returns `quantize_image_samples(samples)` for a model's input, amplified if it is very dark.

    A camera's 10 or 12 bits in a 16-bit file would otherwise keep at most 16 distinct values.
    """
    samples, white_point = _find_image_white_point(samples)
    # An image that was converted from 8 bits loses nothing, and must give the same map.
    is_from_8_bit = white_point == 255 or (
        white_point == 65_535 and not any((row % np.uint16(257)).any() for row in samples)
    )
    gain = 1 if is_from_8_bit else _compute_gain(samples, white_point)
    return _scale_to_uint8(samples, white_point / gain)


def quantize_map_samples(samples: Samples) -> QuantizedSamples:
    """Quantizes a saliency map by the range of its data type.

    Args:
        samples: Integers or floats, [H, W] or [H, W, C].

    Returns:
        uint8 of the same shape. 255 is salient.

    Raises:
        PictureError: If `samples` has non-finite values, or values outside that range.
    """
    white_point = _get_white_point(samples)
    _check_range(samples, white_point)
    return _scale_to_uint8(samples, white_point)


def normalize_map_samples(samples: Samples) -> QuantizedSamples:
    """Returns `quantize_map_samples(samples)`, amplified if it is faint, for min-max normalization.

    The normalization cancels the gain, which only preserves the precision of a faint map.
    """
    white_point = _get_white_point(samples)
    _check_range(samples, white_point)
    return _scale_to_uint8(samples, white_point / _compute_gain(samples, white_point))


def quantize_mask_samples(samples: Samples) -> QuantizedSamples:
    """Returns `quantize_map_samples(samples)`, except that integers are labels.

    Labels up to 255 keep their values in any integer type, and no label is rounded to 0.
    """
    if samples.dtype.kind == "f":
        return quantize_map_samples(samples)
    if samples.min() >= 0 and samples.max() <= 255:
        return samples.astype(np.uint8)
    return np.maximum(quantize_map_samples(samples), samples > 0)


def _get_white_point(samples: Samples) -> int:
    """Returns the value of white for the data type of `samples`.

    Floats and wide signed integers are also the types to which Pillow and NumPy cast 8-bit pixels
    without scaling. Such a copy holds only integers up to 255. Other int32 images have 16 bits.
    """
    kind, byte_count = samples.dtype.kind, samples.dtype.itemsize
    if kind == "u" or (kind == "i" and byte_count < 4):
        return int(np.iinfo(samples.dtype).max)
    if kind == "i":
        return 255 if samples.max() <= 255 else 65_535
    return 255 if 1 < samples.max() <= 255 and not (samples % 1).any() else 1


def _find_image_white_point(samples: Samples) -> tuple[Samples, int]:
    """Returns `samples` with non-finite values set to 0, and their validated white point."""
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
    white_point = _get_white_point(samples)
    has_only_highlights = samples.dtype.kind == "f" and (
        np.count_nonzero(samples > white_point * (1 + _MAX_OVERSHOOT))
        <= _MAX_HIGHLIGHT_FRACTION * np.count_nonzero(samples)
    )
    _check_range(samples, white_point, check_maximum=not has_only_highlights)
    return samples, white_point


def _check_range(samples: Samples, white_point: int, check_maximum: bool = True) -> None:
    min_value, max_value = float(samples.min()), float(samples.max())
    tolerance = white_point * _MAX_OVERSHOOT if samples.dtype.kind == "f" else 0
    if not min_value >= -tolerance or (check_maximum and max_value > white_point + tolerance):
        raise PictureError(
            f"the pixel values range from {min_value:g} to {max_value:g}, with no known black and "
            "white points (as in HDR or raw data): scale them to [0, 1]"
        )


def _compute_gain(samples: Samples, white_point: int) -> int:
    """Returns the largest integer gain that clips no sample, or 1 if it is below `_MIN_GAIN`."""
    gain = int(white_point // (max(float(samples.max()), 0) or white_point))
    return gain if gain >= _MIN_GAIN else 1


def _scale_to_uint8(samples: Samples, white_point: float) -> QuantizedSamples:
    pixels = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), _ROWS_PER_STRIP):  # Avoids a full-size float copy.
        rows = slice(top, top + _ROWS_PER_STRIP)
        strip = np.multiply(samples[rows], 255 / white_point, dtype=np.float32)
        pixels[rows] = np.rint(strip).clip(0, 255)
    return pixels
