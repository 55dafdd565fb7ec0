"""A jaxpr interpreter that rewrites the primitives that jax2onnx or a runtime mishandles."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

_CALL_JAXPR_PARAMS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""For each call primitive, the name of the parameter that holds the called jaxpr."""


def evaluate_jaxpr(jaxpr: Any, *inputs: Array) -> list[Array]:
    """Evaluates a jaxpr, inlining its calls and rewriting its unsupported primitives.

    Args:
        jaxpr: A `Jaxpr` or a `ClosedJaxpr`.
        *inputs: One value for each of its input variables.

    Returns:
        One value for each of its output variables.
    """
    jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read_values(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read_values(equation.invars)
        if jaxpr_param := _CALL_JAXPR_PARAMS.get(primitive.name):
            results = evaluate_jaxpr(equation.params[jaxpr_param], *operands)
        else:
            result = _REWRITES.get(primitive.name, primitive.bind)(*operands, **equation.params)
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read_values(jaxpr.outvars)


def _dilate_axis(x: Array, axis: int, dilation: int) -> Array:
    """Inserts `dilation - 1` zeros between adjacent elements along `axis`."""
    if dilation == 1:
        return x
    padding = [(0, (dilation - 1) * (index == axis + 1), 0) for index in range(x.ndim + 1)]
    padded = lax.pad(lax.expand_dims(x, [axis + 1]), np.zeros((), x.dtype), padding)
    dilated = lax.collapse(padded, axis, axis + 2)
    return lax.slice_in_dim(dilated, 0, (x.shape[axis] - 1) * dilation + 1, axis=axis)


def _rewrite_convolution(x: Array, kernel: Array, **params: Any) -> Array:
    """Computes a transposed convolution as an ordinary convolution of the dilated input."""
    dilations = params["lhs_dilation"]
    for axis, dilation in zip(params["dimension_numbers"].lhs_spec[2:], dilations, strict=True):
        x = _dilate_axis(x, axis, dilation)
    params["lhs_dilation"] = (1,) * len(dilations)
    return lax.conv_general_dilated_p.bind(x, kernel, **params)


def _rewrite_dot_general(left: Array, right: Array, dimension_numbers: Any, **_: Any) -> Array:
    """Computes a contraction as a product of matrices, or of equally long stacks of matrices."""
    (left_inner, right_inner), (left_batch, right_batch) = dimension_numbers
    if right.ndim == 2 and dimension_numbers == (((left.ndim - 1,), (0,)), ((), ())):
        return lax.dot_general(left, right, dimension_numbers)

    def to_matrices(x: Array, *axis_groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in axis_groups]
        transposed = lax.transpose(x, list(itertools.chain(*axis_groups)))
        return lax.reshape(transposed, sizes if left_batch else sizes[1:])

    left_outer = [axis for axis in range(left.ndim) if axis not in (*left_inner, *left_batch)]
    right_outer = [axis for axis in range(right.ndim) if axis not in (*right_inner, *right_batch)]
    product = lax.batch_matmul(
        to_matrices(left, left_batch, left_outer, left_inner),
        to_matrices(right, right_batch, right_inner, right_outer),
    )
    shape = [left.shape[axis] for axis in (*left_batch, *left_outer)]
    return lax.reshape(product, shape + [right.shape[axis] for axis in right_outer])


def _rewrite_max_pool(x: Array, **params: Any) -> Array:
    """Computes max pooling as the maximum of strided slices, one for each offset in the window."""
    if set(params["base_dilation"]) != {1}:
        return lax.reduce_window_max_p.bind(x, **params)
    x = lax.pad(x, np.finfo(x.dtype).min, [(low, high, 0) for low, high in params["padding"]])
    window = zip(params["window_dimensions"], params["window_dilation"], strict=True)
    axis_offsets = [range(0, size * dilation, dilation) for size, dilation in window]
    offsets = list(itertools.product(*axis_offsets))
    slice_shape = np.subtract(x.shape, offsets[-1])
    slices = (
        lax.slice(x, offset, (offset + slice_shape).tolist(), params["window_strides"])
        for offset in offsets
    )
    return functools.reduce(lax.max, slices)


def _rewrite_stack(*arrays: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis)


def _rewrite_unstack(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


_REWRITES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _rewrite_convolution,
    "dot_general": _rewrite_dot_general,
    "reduce_window_max": _rewrite_max_pool,
    "stack": _rewrite_stack,
    "unstack": _rewrite_unstack,
}
