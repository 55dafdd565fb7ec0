"""Matmuls that accumulate in the fastest dtype for the hardware.

On a CPU, XLA uses bfloat16 instructions only for matmuls that accumulate in float32. It upcasts
every other bfloat16 operation, which is slower than computing in float32 throughout.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from saljax_common.inference.devices import get_result_dtype


def make_dense(features: int, dtype: Any, **options: Any) -> nn.Dense:
    """Creates a dense layer that multiplies in `dtype`.

    Args:
        features: The number of output features.
        dtype: The dtype to which the input and the params are cast.
        **options: Other arguments of `nn.Dense`.

    Returns:
        A layer whose output has the dtype `get_result_dtype(dtype)`.
    """
    matmul = functools.partial(jax.lax.dot_general, preferred_element_type=get_result_dtype(dtype))
    return nn.Dense(features, dtype=dtype, dot_general=matmul, **options)


def einsum(subscripts: str, left: Array, right: Array, dtype: Any) -> Array:
    """Contracts two arrays, multiplying in `dtype`.

    Args:
        subscripts: The contraction, as for `jnp.einsum`.
        left: The first operand.
        right: The second operand.
        dtype: The dtype to which the operands are cast.

    Returns:
        The contraction, in the dtype `get_result_dtype(dtype)`.
    """
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, preferred_element_type=get_result_dtype(dtype))
