"""The contract of a registered backbone, and the fusion of a feature pyramid."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from deepshallow_jax import registry
from deepshallow_jax.config import NetworkConfig
from saljax_common.errors import UsageError
from saljax_common.inference.devices import get_result_dtype
from saljax_common.inference.network_stage import hash_traced_function, resize_batch
from saljax_common.nn import modules
from saljax_common.training.contracts import format_shapes, report_errors

PYRAMID_WIDTH = 128

Features = Float[Array, "batch h w channels"]


def create_backbone(config: NetworkConfig, dtype: Any) -> nn.Module:
    """Returns the module of `config.backbone`, which computes in `dtype`.

    Raises:
        UsageError: If the name is not registered, or its factory fails to return a Linen module.
    """
    contract = (
        f"The backbone {config.backbone!r} must be registered with a function of (config, dtype) "
        "that returns a Flax Linen module"
    )
    with report_errors(contract):
        module = registry.get_backbone(config.backbone)(config, dtype)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{contract}; it returned {format_shapes(module)}.")
    return module


def apply_backbone(
    name: str, backbone: nn.Module, images: Float[Array, "batch size size 3"], keys: Array | None
) -> list[Features]:
    """Calls a bound backbone, and checks its output.

    Args:
        name: The backbone's registered name.
        backbone: Its module.
        images: ImageNet-normalized RGB floats [batch, size, size, 3].
        keys: In training, one random key for each image.

    Returns:
        Its feature maps, from the highest resolution to the lowest.

    Raises:
        UsageError: If a custom backbone raises, or returns anything else than feature maps.
    """
    contract = (
        f"The backbone {name!r} ({type(backbone).__name__}) must map images {list(images.shape)} "
        f"and `keys` to features [{len(images)}, h, w, channels], or to a list of such arrays"
    )
    with contextlib.ExitStack() as stack:
        if registry.is_custom_backbone(name):  # `modules.apply_module` explains the ignored types.
            ignored_types = flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError
            stack.enter_context(report_errors(contract, *ignored_types))
        mode_arguments = modules.get_mode_arguments(backbone, keys is not None)
        output = backbone(images, **mode_arguments) if mode_arguments else backbone(images, keys)
    levels = list(output.values()) if isinstance(output, Mapping) else output
    levels = levels if isinstance(levels, list | tuple) else [levels]
    if not levels or not all(_is_feature_map(level, images) for level in levels):
        raise UsageError(f"{contract}; it returned {format_shapes(output)}.")
    return sorted(levels, key=lambda level: -level.shape[1])


def _is_feature_map(value: Any, images: Array) -> bool:
    shape: Any = getattr(value, "shape", ())
    if len(shape) != 4 or shape[0] != len(images) or 0 in shape:
        return False
    return shape[1] == shape[2] or shape[2] != shape[3]  # It rejects [batch, channels, h, w].


class PyramidFusion(nn.Module):
    """Merges feature maps from the lowest resolution to the highest, as a feature pyramid network.

    Attributes:
        grid_size: The output's height and width. None is that of the highest-resolution level.
        dtype: The compute dtype.
    """

    grid_size: int | None = None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, levels: Sequence[Features]) -> Features:
        """Returns [batch, h, w, PYRAMID_WIDTH] for `levels`, ordered by decreasing resolution."""
        conv = functools.partial(nn.Conv, PYRAMID_WIDTH, dtype=get_result_dtype(self.dtype))
        x = conv((1, 1), name=f"lateral{len(levels) - 1}")(levels[-1])
        for index in reversed(range(len(levels) - 1)):
            lateral = conv((1, 1), name=f"lateral{index}")(levels[index])
            x = lateral + resize_batch(x, *lateral.shape[1:3])
        if self.grid_size is None:
            return nn.relu(conv((3, 3), name="output")(x))
        # Each grid cell is projected from 4 × 4 samples, at any input size, which preserves detail.
        x = resize_batch(nn.relu(x), 4 * self.grid_size, 4 * self.grid_size)
        return conv((4, 4), 4, name="output")(x)


def hash_backbone(config: NetworkConfig) -> str:
    """Returns a digest of the computation of `config.backbone` in training, after checking it.

    Raises:
        UsageError: If the backbone is not registered, or violates its contract.
    """

    class Wrapper(nn.Module):
        @nn.compact
        def __call__(self, images: Array, keys: Array | None) -> list[Features]:
            backbone = create_backbone(config, jnp.float32)
            return apply_backbone(config.backbone, backbone, images, keys)

    def compute_features(params: Any, images: Array, keys: Array) -> Any:
        return modules.apply_module(Wrapper(), params, keys[0], images, keys)

    images = jax.ShapeDtypeStruct((2, config.size, config.size, 3), jnp.float32)
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0)))
    variables = jax.eval_shape(Wrapper().init, jax.random.key(0), images, None)
    params = modules.variables_to_params(variables)
    return hash_traced_function(compute_features, params, images, keys)
