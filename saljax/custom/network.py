"""A Linen or NNX network from images to logits, as pure functions of one params tree."""

import functools
import importlib
import logging
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from deepshallow_jax import inputs
from saljax_common.errors import UsageError
from saljax_common.inference.devices import to_unit_range
from saljax_common.inference.model import HostStage, Stage
from saljax_common.inference.network_stage import NetworkStage, hash_traced_function, resize_batch
from saljax_common.nn import modules
from saljax_common.nn.modules import COLLECTIONS
from saljax_common.serialization import StoredModel, check_param_shapes
from saljax_common.training import workdir as workdirs
from saljax_common.training.contracts import format_shapes

if TYPE_CHECKING:
    from flax import nnx

type Network = nn.Module | nnx.Module
Params = dict[str, Any]

_log = logging.getLogger("saljax")


def init_params(network: Network, size: int, key: PRNGKeyArray) -> Params:
    """Returns a Linen network's random initial params, or an NNX network's current params.

    Args:
        network: The Flax module.
        size: The height and width of its input images.
        key: The random key for Linen's initializers.
    """
    if not isinstance(network, nn.Module):
        return _import_nnx_state().get_params(network)
    mode_arguments = modules.get_mode_arguments(network, False)
    variables = network.init(key, jnp.zeros((1, size, size, 3)), **mode_arguments)
    return modules.variables_to_params(variables)


def get_param_shapes(network: Any, size: int) -> Params:
    """Returns the shapes and dtypes of the params of `network`, for images of `size` × `size`.

    Raises:
        UsageError: If `network` is not a Linen or NNX module instance.
    """
    module_classes: Any = nn.Module, getattr(sys.modules.get("flax.nnx"), "Module", ())
    if not isinstance(network, module_classes):
        raise UsageError(
            f"network must be a Flax module instance, such as UNet(), got {network!r}."
        )
    return jax.eval_shape(functools.partial(init_params, network, size), jax.random.key(0))


def get_initial_params(network: Network, variables: Mapping[str, Any] | None, size: int) -> Params:
    """Returns the params that the user supplied, as host arrays.

    Args:
        network: The Flax module.
        variables: Linen variables, a params tree, or None.
        size: The height and width of the network's input images.

    Returns:
        `variables` as a params tree. Without them, an NNX network's params, or {} for Linen.

    Raises:
        UsageError: If `network` is not a Flax module, or `variables` do not match it.
    """
    expected_shapes = get_param_shapes(network, size)
    if variables is None:
        if isinstance(network, nn.Module):
            return {}
        return jax.device_get(_import_nnx_state().get_params(network))
    params = modules.variables_to_params(variables) if "params" in variables else dict(variables)
    check_param_shapes(params, expected_shapes, "The variables tree")
    return jax.device_get(params)


def compute_logits(
    network: Network,
    params: Params,
    images: Float[Array, "batch size size 3"],
    key: PRNGKeyArray | None = None,
) -> tuple[list[Float[Array, "batch size size"]], Params]:
    """Applies a network to a batch.

    Args:
        network: The Flax module.
        params: Its params, with any other variables under `COLLECTIONS`.
        images: Float RGB images [batch, size, size, 3] in [0, 1].
        key: Seeds dropout and selects training mode. None is evaluation mode.

    Returns:
        Each output as float32 logits [batch, size, size], where positive is salient; and the
        updated collections, such as batch statistics.

    Raises:
        UsageError: If an output's shape is neither [batch, h, w] nor [batch, h, w, 1].
    """
    mode_arguments = modules.get_mode_arguments(network, key is not None)
    if isinstance(network, nn.Module):
        outputs, collections = modules.apply_module(network, params, key, images, **mode_arguments)
    else:
        nnx_state = _import_nnx_state()
        clone = nnx_state.clone_with_params(network, params, key)
        outputs = clone(images, **mode_arguments)
        collections = nnx_state.get_params(clone).get(COLLECTIONS, {})
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    logits = [_resize_logits(network, output, *images.shape[:2]) for output in outputs]
    return logits, collections


def predict_maps(network: Network, params: Params, batch: Mapping[str, Any]) -> dict[str, Array]:
    """Predicts saliency maps from a network's first output.

    Args:
        network: The Flax module.
        params: Its params.
        batch: Has "image": [batch, size, size, 3], as uint8 or as floats in [0, 1].

    Returns:
        "saliency": float32 maps [batch, size, size] in [0, 1], where 1 is salient.
    """
    outputs, _ = compute_logits(network, params, to_unit_range(batch["image"]))
    return {"saliency": jax.nn.sigmoid(outputs[0])}


def build_stages(network: Network, params: Params, size: int) -> tuple[Stage, ...]:
    """Returns stages that resize an image to `size` × `size` and apply `network` with `params`.

    Raises:
        UsageError: If `params` do not match `network`.
    """
    check_param_shapes(params, get_param_shapes(network, size), "The stored model")
    return (
        HostStage(functools.partial(inputs.prepare_inputs, size, None)),
        NetworkStage(functools.partial(predict_maps, network), params, ["image"], size),
    )


def hash_network(network: Network, params: Params, size: int) -> str:
    """Returns a digest of the prediction of `network`, traced with `params` at image `size`."""
    batch = {"image": np.zeros((1, size, size, 3), np.uint8)}
    return hash_traced_function(functools.partial(predict_maps, network), params, batch)


def describe_network(network: Network, size: int) -> dict[str, Any]:
    """Returns the JSON values by which `check_same_network` identifies `network` at `size`."""
    with jax.enable_x64(False), jax.default_matmul_precision(None):
        digest = hash_network(network, get_param_shapes(network, size), size)
    versions = workdirs.get_package_versions()
    return {"name": type(network).__name__, "digest": digest, "versions": versions}


def check_same_network(network: Network, stored: StoredModel) -> None:
    """Checks that a custom model was trained with a network that predicts as `network` does.

    The traced computations are compared. They are not comparable across package versions, so then
    only a different class name is detected, with a warning.

    Args:
        network: The Flax module.
        stored: The content of the model directory.

    Raises:
        UsageError: If the networks differ in their params or in their computation.
    """
    size = stored.config["size"]
    check_param_shapes(stored.params, get_param_shapes(network, size), "The stored model")
    if not (expected := stored.trained_on.get("network")):
        return
    actual = describe_network(network, size)
    if actual["digest"] == expected["digest"]:
        return
    if workdirs.has_current_versions(expected["versions"]):
        raise UsageError(
            f"This model was trained with another network ({expected['name']}): network="
            f"{actual['name']} has the same param shapes, but another computation. Pass the "
            "original network, or reuse the params with saljax.from_network and load_weights."
        )
    if actual["name"] != expected["name"]:
        _log.warning("this model was trained with %s, not %s", expected["name"], actual["name"])


def _resize_logits(
    network: Network, output: Any, batch_size: int, size: int
) -> Float[Array, "batch size size"]:
    """Checks the shape of one network output, and resizes it to `size` × `size` in float32."""
    shape: Any = getattr(output, "shape", ())
    if len(shape) < 3 or shape[0] != batch_size or shape[3:] not in ((), (1,)):
        raise UsageError(
            f"The network {type(network).__name__} must return logits [B, H, W] or [B, H, W, 1], "
            f"or a tuple of them, for images [{batch_size}, {size}, {size}, 3]; it returned "
            f"{format_shapes(output)}."
        )
    return resize_batch(output.reshape(shape[:3]).astype(jnp.float32), size, size)


def _import_nnx_state() -> Any:
    return importlib.import_module("saljax.custom.nnx_state")
