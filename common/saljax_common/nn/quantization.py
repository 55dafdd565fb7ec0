"""Post-training int8 quantization of a network's kernels, for inference on a CPU.

`int8_layers` runs the quantized layers. This module is separate from it, so that a process that
loads a cached executable does not import Flax.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int8

from saljax_common.serialization import MIN_QUANTIZED_SIZE

MAX_INT8 = 127
SCALE_NAME = "kernel_scale"
"""The name of the param that holds the scale of each output channel of an int8 kernel."""
SUM_NAME = "kernel_sum"
"""The name of the param that holds a dense layer's product with a vector of ones."""
_SAMPLED_ROW_COUNT = 8
_MAX_ROUNDING_ERROR = 1e-3


def is_quantization_lossless(params: Mapping[str, Any], quantized: Mapping[str, Any]) -> bool:
    """Returns whether `quantized`, from `quantize_layers`, keeps the large kernels of `params`.

    That holds for a model that was exported in int8. The first rows of each kernel are compared by
    their median error, because the export's error diffusion can change a channel's maximum.
    """
    if SCALE_NAME in quantized and quantized["kernel"].size >= MIN_QUANTIZED_SIZE:
        rows = np.s_[:_SAMPLED_ROW_COUNT]
        errors = params["kernel"][rows] / quantized[SCALE_NAME] - quantized["kernel"][rows]
        return bool(np.median(np.abs(errors)) <= _MAX_ROUNDING_ERROR)
    return all(
        is_quantization_lossless(child, quantized[name])
        for name, child in params.items()
        if isinstance(child, Mapping)
    )


def quantize_layers(
    layer_patterns: Sequence[str], params: Mapping[str, Any], path: str = ""
) -> dict[str, Any]:
    """Quantizes the kernels of selected `nn.Dense` and `nn.Conv` layers.

    Args:
        layer_patterns: Glob patterns for the slash-separated paths of those layers.
        params: Nested dicts of arrays, which are not modified.
        path: The path of `params` in the network's params.

    Returns:
        `params`, in which each selected layer has an int8 "kernel" and a float32 `SCALE_NAME`,
        and each dense one also a float32 `SUM_NAME`.
    """
    if "kernel" in params and any(fnmatch.fnmatch(path, pattern) for pattern in layer_patterns):
        kernel = np.asarray(params["kernel"], np.float32)
        quantized, scale = quantize_kernel(kernel)
        # The sum must be of the rounded kernel, or an input's center multiplies the rounding error.
        sums = (
            {SUM_NAME: quantized.sum(axis=0, dtype=np.float32) * scale} if kernel.ndim == 2 else {}
        )
        return {**params, "kernel": quantized, SCALE_NAME: scale, **sums}
    return {
        name: quantize_layers(layer_patterns, child, f"{path}/{name}".lstrip("/"))
        if isinstance(child, Mapping)
        else child
        for name, child in params.items()
    }


def quantize_kernel(
    kernel: Float[np.ndarray, "*inputs features"],
) -> tuple[Int8[np.ndarray, "*inputs features"], Float[np.ndarray, " features"]]:
    """Returns the int8 values and the float32 scales whose product is closest to `kernel`."""
    magnitudes = np.abs(kernel)
    max_magnitude = magnitudes.reshape(-1, kernel.shape[-1]).max(axis=0)
    scale = np.maximum(max_magnitude / MAX_INT8, np.finfo(np.float32).tiny)
    scaled = np.multiply(kernel, 1 / scale, out=magnitudes)
    return np.rint(scaled, out=scaled).astype(np.int8), scale
