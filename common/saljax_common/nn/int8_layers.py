"""Dense and convolutional layers that multiply int8 kernels by dynamically quantized inputs.

Each token of a dense layer, and each image of a convolution, has its own scale, so an image's
output does not depend on the rest of its batch. The layers are not differentiable.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from saljax_common.nn.quantization import MAX_INT8, SCALE_NAME, SUM_NAME

_ROUNDING_OFFSET = np.float32(1.5 * 2**23)
_MIN_MAGNITUDE = 1e-20


def intercept_layer(call_method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Runs a layer in int8 if its kernel is quantized, as an interceptor of `nn.intercept_methods`.

    Args:
        call_method: The intercepted method, which is called for every other module.
        args: Its positional arguments. A quantized `nn.Conv` takes floats [batch, h, w, c].
        kwargs: Its keyword arguments.
        context: Identifies the module and the method.

    Returns:
        The method's result, which is float32 for a quantized layer.
    """
    layer = context.module
    is_layer_call = isinstance(layer, nn.Dense | nn.Conv) and context.method_name == "__call__"
    if not (is_layer_call and layer.has_variable("params", SCALE_NAME)):
        return call_method(*args, **kwargs)
    is_dense, params = isinstance(layer, nn.Dense), layer.variables["params"]
    x = args[0]
    if is_dense:  # Centering a skewed range, such as a GELU's, halves the rounding error.
        minimum, maximum = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        center = (maximum + minimum) / 2
        quantized, input_scale = _quantize_input(x - center, (maximum - minimum) / 2)
    else:  # A convolution pads with zeros, so its range stays centered on zero.
        quantized, input_scale = _quantize_input(x, jnp.abs(x).max((1, 2, 3), keepdims=True))
    operation = "dot_general" if is_dense else "conv_general_dilated"
    multiply = functools.partial(getattr(jax.lax, operation), preferred_element_type=jnp.int32)
    integer_layer = layer.clone(
        use_bias=False, promote_dtype=lambda *arrays, dtype: arrays, **{operation: multiply}
    )
    product = integer_layer.apply({"params": {"kernel": params["kernel"]}}, quantized)
    expand = functools.partial(jax.lax.broadcast_to_rank, rank=product.ndim)
    output = product.astype(jnp.float32) * input_scale * expand(params[SCALE_NAME])
    if is_dense:
        output += center * expand(params[SUM_NAME])
    return output + expand(params["bias"]) if layer.use_bias else output


def _quantize_input(x: Array, max_magnitude: Array) -> tuple[Array, Array]:
    """Returns `x`, which is within ±`max_magnitude`, as int8 values and their float32 scales."""
    max_magnitude = jnp.maximum(max_magnitude, _MIN_MAGNITUDE)
    # Adding the offset rounds to an integer, in the low bits of the float32 sum. That is faster
    # than `jnp.round` and a cast, which saturates and handles NaN.
    shifted = x * (MAX_INT8 / max_magnitude) + _ROUNDING_OFFSET
    quantized = jax.lax.bitcast_convert_type(shifted, jnp.int32).astype(jnp.int8)
    return quantized, max_magnitude / MAX_INT8
