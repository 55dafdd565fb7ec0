"""Validates the saliency maps that users pass, and converts between float and 8-bit maps."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from saljax_common.errors import UsageError
from saljax_common.imaging.resizing import resize_image

RANGE_TOLERANCE = 1e-3
"""How far rounding errors may push a probability outside [0, 1]."""


def to_float_map(values: Any, name: str = "map") -> Float[np.ndarray, "h w"]:
    """Validates a map, and converts it to floats.

    Args:
        values: An array [H, W], [H, W, 1] or [1, H, W] of floats in [0, 1], bool, or uint8 in
            [0, 255]. Integers that are all 0 or 1 are treated as bool.
        name: The name of `values` in error messages.

    Returns:
        float32 [H, W] in [0, 1].

    Raises:
        UsageError: If `values` has another shape, dtype or range.
    """
    array = to_2d_array(values, name)
    if _is_8_bit_map(array):
        return array / np.float32(255)
    float_map = array.astype(np.float32, copy=False)
    if not (float_map.min() >= -RANGE_TOLERANCE and float_map.max() <= 1 + RANGE_TOLERANCE):
        raise UsageError(
            f"Pass a {name} of floats from 0 to 1, or uint8 from 0 to 255, not {array.dtype} from "
            f"{float_map.min():g} to {float_map.max():g}. Apply a sigmoid to logits."
        )
    return float_map.clip(0, 1)


def to_uint8_map(values: Any, shape: tuple[int, ...]) -> UInt8[np.ndarray, "height width"]:
    """Validates a map, converts it to 8 bits and resizes it.

    Args:
        values: An array that `to_float_map` accepts.
        shape: The output (height, width).

    Returns:
        uint8 [height, width]. 255 is salient.

    Raises:
        UsageError: If `values` has an invalid shape, dtype or range.
    """
    array = to_2d_array(values, "map")
    if _is_8_bit_map(array):
        return resize_image(array, shape)
    return quantize_map(to_float_map(array), shape)


def to_2d_array(values: Any, name: str) -> np.ndarray:
    """Removes a singleton channel or batch axis.

    Args:
        values: A numeric array [H, W], [H, W, 1] or [1, H, W].
        name: The name of `values` in error messages.

    Returns:
        An array [H, W] of the same dtype.

    Raises:
        UsageError: If `values` has another shape, is empty, or is not real-valued.
    """
    array = np.asarray(values)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[..., 0] if array.shape[2] == 1 else array[0]
    if array.ndim != 2 or not array.size or array.dtype.kind in "OUSc":
        raise UsageError(
            f"Pass a {name} as numbers of shape [H, W], not {array.dtype} {list(array.shape)}."
        )
    return array


def quantize_map(
    saliency: Float[np.ndarray, "h w"], shape: tuple[int, ...]
) -> UInt8[np.ndarray, "height width"]:
    """Rounds a map to 8 bits and then resizes it, as `predict` and `evaluate` both do.

    Args:
        saliency: Floats [h, w], which are clipped to [0, 1].
        shape: The output (height, width).

    Returns:
        uint8 [height, width]. 255 is salient.
    """
    scaled = np.clip(saliency, 0.0, 1.0)
    scaled *= 255
    scaled += 0.5
    return resize_image(scaled.astype(np.uint8), shape)


def _is_8_bit_map(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.max() > 1
