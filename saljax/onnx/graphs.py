"""Builds the exported graphs from `templates` and converted JAX functions."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from saljax import registry
from saljax.matting.network import predict_alpha
from saljax.matting.tiles import TILE_SIZE
from saljax.onnx import cutout, templates
from saljax.onnx.conversion import OPSET, convert_and_verify, convert_function, iterate_nodes
from saljax_common import hashing, imaging
from saljax_common.inference.network_stage import BLANK_RANGE, NetworkStage
from saljax_common.serialization import read_model

_HEADER = f'<ir_version: 10, opset_import: ["": {OPSET}, "local": 1, "jax": 1]>'


def build_image_graphs(
    network: NetworkStage, refinement_network: NetworkStage | None
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Builds the ONNX equivalents of `Model.apply` and of a cutout, for images of any size.

    Args:
        network: The model's network stage. It must have a single input.
        refinement_network: The network stage of its crop refinement, if it has one.

    Returns:
        Two graphs from "images", float32 [batch, height, width, 3] in [0, 1]: one to "maps" and
        one to "alpha". Both are float32 [batch, height, width] in [0, 1]; 1 is salient.

    Raises:
        SaljaxError: If an operation cannot be exported, or a graph's output differs from JAX's.
    """
    test_planes = _make_test_planes(network.input_size)
    functions = {"PredictMap": convert_and_verify(_bind_params(network), test_planes)}
    constants = {"input_size": network.input_size, "blank_range": BLANK_RANGE}
    model_graph = _assemble_graph(templates.MODEL, functions, constants)

    map_dimensions = functions["PredictMap"].graph.output[0].type.tensor_type.shape.dim
    map_shape = tuple(dimension.dim_value for dimension in map_dimensions)
    functions["ComputeCropMargins"] = convert_function(cutout.compute_crop_margins, map_shape)
    functions |= _convert_shared_functions()
    constants["canvas_size"] = cutout.CANVAS_SIZE
    if refinement_network:
        constants["crop_size"] = size = refinement_network.input_size
        shapes = 2 * [(1, size, size)] + 3 * [(2,)]
        functions["MergeMaps"] = convert_function(cutout.merge_maps, *shapes)
        predict_crop_map = _bind_params(refinement_network)
        functions["PredictCropMap"] = convert_function(predict_crop_map, (3, size, size))
    return model_graph, _assemble_graph(templates.CUTOUT, functions, constants)


@functools.cache
def build_matting_graph() -> onnx.ModelProto:
    """Builds the ONNX graph of the bundled matting network.

    Returns:
        A graph from the tiles "images" [batch, 224, 224, 3] and their maps "coarse"
        [batch, 224, 224] to the alpha "opacity" [batch, 224, 224]. All are float32 in [0, 1]; 1 is
        foreground.

    Raises:
        SaljaxError: If an operation cannot be exported, or the graph's output differs from JAX's.
    """
    params = read_model(registry.MATTING_DIRECTORY).params

    def predict_tile(image: Any, coarse: Any) -> Any:
        return predict_alpha(params, {"image": image[None], "coarse": coarse[None]})["alpha"][0]

    planes = _make_test_planes(TILE_SIZE)
    function = convert_and_verify(predict_tile, planes.transpose(1, 2, 0).copy(), planes[0])
    return _assemble_graph(templates.MATTING, {"PredictAlpha": function}, {"size": TILE_SIZE})


def read_provenance(path: Path) -> str | None:
    """Returns the `doc_string` of the file at `path`, or None if it is not a readable ONNX file."""
    with contextlib.suppress(OSError, DecodeError):
        return onnx.load_from_string(path.read_bytes()).doc_string if path.is_file() else None
    return None


def _bind_params(network: NetworkStage) -> Callable:
    """Returns a function from an image [3, input_size, input_size] to its map [1, h, w]."""
    params = jax.tree.map(lambda array: np.asarray(array, np.float32), network.get_pruned_params())

    def predict_map(planes: Any) -> Any:
        batch = {network.inputs[0]: planes.transpose(1, 2, 0)[None]}
        return network.float32_function(params, batch)["saliency"]

    return predict_map


@functools.cache
def _convert_shared_functions() -> Mapping[str, onnx.ModelProto]:
    """Returns the functions of the cutout graph that do not depend on the model."""
    params = read_model(registry.MATTING_DIRECTORY).params
    shape = cutout.CANVAS_SIZE, cutout.CANVAS_SIZE
    estimate_alpha = functools.partial(cutout.estimate_alpha, params)
    return {
        "ComputeWorkingSize": convert_function(cutout.compute_working_size, (2,)),
        "EstimateAlpha": convert_function(estimate_alpha, (3, *shape), (1, *shape)),
    }


def _assemble_graph(
    template: str, functions: Mapping[str, onnx.ModelProto], constants: Mapping[str, float]
) -> onnx.ModelProto:
    """Parses `template` with `constants`, and replaces its placeholders with `functions`."""
    model = onnx.parser.parse_model(_HEADER + templates.fill_template(template, constants))
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]
    body = onnx.helper.get_node_attr_value(model.graph.node[0], "body")
    nodes = []
    for node in body.node:
        if node.domain != "jax":
            nodes.append(node)
            continue
        graph = onnx.compose.add_prefix_graph(functions[node.op_type].graph, f"{node.op_type}/")
        for name, info in zip(node.input, graph.input, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [name], [info.name]))
        nodes.extend(graph.node)
        for name, info in zip(node.output, graph.output, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [info.name], [name]))
        body.initializer.extend(graph.initializer)
    del body.node[:]
    body.node.extend(nodes)
    _merge_equal_initializers(body)
    return model


def _merge_equal_initializers(graph: onnx.GraphProto) -> None:
    """Stores each distinct tensor once, so that both passes of a network share its params."""
    names_by_content: dict[tuple, str] = {}
    replacements = {}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        digest = hashing.hash_bytes(onnx.numpy_helper.to_array(tensor).tobytes())
        name = names_by_content.setdefault((tensor.data_type, *tensor.dims, digest), tensor.name)
        if name != tensor.name:
            replacements[tensor.name] = name
            del graph.initializer[index]
    for node in iterate_nodes(graph):
        node.input[:] = [replacements.get(name, name) for name in node.input]


def _make_test_planes(size: int) -> np.ndarray:
    """Returns float32 [3, size, size]: a red square on a smooth, low-saturation background."""
    grid = np.random.default_rng(0).integers(90, 140, (8, 8, 3), np.uint8)
    grid[2:5, 3:6] = 230, 40, 30
    return imaging.resize_image(grid, (size, size)).transpose(2, 0, 1).copy() / np.float32(255)
