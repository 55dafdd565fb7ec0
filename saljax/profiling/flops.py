"""Counts the floating-point operations of a traced function, as papers count them.

XLA's cost analysis is no substitute: it depends on the device's algorithms, and counts the body of
a loop once.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_WINOGRAD_FUNCTION_NAME = "convolve_3x3"  # It counts as the direct convolution that it replaces.


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """Counts two operations for each multiply-add of a function's matmuls and convolutions.

    Args:
        function: A function that JAX can trace.
        *arguments: Pytrees of arrays, of which only the shapes and dtypes are used.

    Returns:
        The count, or NaN if it depends on the trip count of a `while` loop.
    """
    return 2 * _count_multiply_adds(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count_multiply_adds(jaxpr: core.Jaxpr) -> float:
    return sum(map(_count_equation, jaxpr.eqns))


def _count_equation(equation: core.JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    is_winograd = params.get("name") == _WINOGRAD_FUNCTION_NAME
    if name in ("dot_general", "conv_general_dilated") or is_winograd:
        *_, right_shape, output_shape = (
            variable.aval.shape  # type: ignore[attr-defined]
            for variable in (*equation.invars, *equation.outvars)
        )
        if name == "dot_general":
            (_, contracted_axes), _ = params["dimension_numbers"]
            term_count = math.prod(right_shape[axis] for axis in contracted_axes)
        else:
            feature_axis = -1 if is_winograd else params["dimension_numbers"].rhs_spec[0]
            term_count = math.prod(right_shape) // right_shape[feature_axis]
        # A transposed convolution's input is dilated with zeros, which take no multiplication.
        return math.prod(output_shape) * term_count / math.prod(params.get("lhs_dilation", ()))
    counts = [_count_multiply_adds(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    if name == "while" and any(counts):
        return math.nan
    if name == "cond":
        return max(counts)
    return sum(counts) * (params["length"] if name == "scan" else 1)
