"""Converts JAX functions to ONNX graphs."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

import jax
import jax2onnx
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import jaxpr_as_fun

from saljax.onnx import primitives
from saljax_common.errors import SaljaxError

OPSET = 20
TOLERANCE = 0.005
"""The maximum absolute difference between a graph's output and JAX's on the test image."""


def convert_function(function: Callable, *shapes: tuple[int, ...]) -> onnx.ModelProto:
    """Converts a JAX function to an ONNX graph with static shapes.

    Args:
        function: Maps float32 arrays to one such array, or to a tuple of them.
        *shapes: The shapes of its arguments.

    Raises:
        SaljaxError: If an operation cannot be exported.
    """
    # jax2onnx substitutes its own Flax layers and jax.image functions, which support fewer options.
    # Tracing first means that it sees only JAX primitives.
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with jax.default_matmul_precision("highest"):
        evaluate = functools.partial(primitives.evaluate_jaxpr, jax.make_jaxpr(function)(*inputs))
    with _translate_errors(), _silence_converter_logs():
        run_jaxpr = jaxpr_as_fun(jax.make_jaxpr(evaluate)(*inputs))
        model = jax2onnx.to_onnx(lambda *arrays: tuple(run_jaxpr(*arrays)), shapes, opset=OPSET)
    del model.graph.value_info[:]  # Some of these shapes are wrong, and runtimes infer them.
    for node in iterate_nodes(model.graph):
        _convert_einsum_to_matmul(node)
    _remove_unused_initializers(model.graph)
    return model


def convert_and_verify(function: Callable, *inputs: np.ndarray) -> onnx.ModelProto:
    """Converts a JAX function, and compares its output with ONNX Runtime's.

    Args:
        function: Maps float32 arrays to one such array.
        *inputs: The arguments with which both are run. They define the graph's shapes.

    Raises:
        SaljaxError: If an operation cannot be exported, or the graph's output differs from JAX's.
    """
    model = convert_function(function, *(array.shape for array in inputs))
    feed = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
    with _translate_errors():
        (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    with jax.default_matmul_precision("highest"):
        max_error = np.abs(actual - jax.jit(function)(*inputs)).max()
    if not max_error <= TOLERANCE:  # Also rejects NaN.
        raise SaljaxError(
            f"The ONNX graph's output differs from JAX's by {max_error:.3f}, above the tolerance "
            f"of {TOLERANCE}; no file was written."
        )
    return model


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of `graph` and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


def _convert_einsum_to_matmul(node: onnx.NodeProto) -> None:
    """Changes `node` to a MatMul if it is an Einsum, for which OpenCV has limited support.

    `primitives.evaluate_jaxpr` has rewritten every contraction as a matrix product.
    """
    if node.op_type == "Einsum":
        node.op_type = "MatMul"
        del node.attribute[:]


def _remove_unused_initializers(graph: onnx.GraphProto) -> None:
    """Removes the initializers that no node reads, about which ONNX Runtime would warn."""
    used_names = {name for node in iterate_nodes(graph) for name in node.input}
    used_names |= {output.name for output in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Raises a `SaljaxError` for any exception of jax2onnx or ONNX Runtime."""
    try:
        yield
    except Exception as error:  # Neither library has a base class for its exceptions.
        cause = " ".join(str(error).split())[:300]
        raise SaljaxError(
            f"The network has an operation that cannot be exported to ONNX: {cause}"
        ) from error


@contextlib.contextmanager
def _silence_converter_logs() -> Iterator[None]:
    """Suppresses the traceback that jax2onnx logs for each plugin that this JAX cannot load."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("jax2onnx", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
