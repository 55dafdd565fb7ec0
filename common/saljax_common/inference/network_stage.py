"""A network with a square input, as a pipeline stage and as a pure function of any image size."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from saljax_common import hashing
from saljax_common.errors import UsageError
from saljax_common.imaging.images import MAX_BLANK_RANGE
from saljax_common.inference.devices import (
    DeviceStage,
    leave_caller_context,
    run_with_highest_precision,
    to_unit_range,
)
from saljax_common.inference.model import Stage
from saljax_common.runtime.parallel import check_not_forked
from saljax_common.serialization import check_param_shapes

BLANK_RANGE = (MAX_BLANK_RANGE + 0.5) / 255
"""An image gets a zero map if every channel's range is smaller, as in `DownscaledImage`."""


class NetworkStage(DeviceStage):
    """Implements `Model.params` and `Model.apply` for a network with a square input.

    Attributes:
        input_size: The height and width of the network's input, in pixels.
        float32_function: The float32 equivalent of `function`, which the ONNX export traces.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Mapping[str, Any]],
        params: Any,
        inputs: Sequence[str],
        input_size: int,
        cpu_batch_size: int = 4,
        float32_function: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        compact_params: Callable[[Any], Any] | None = None,
        quantize_params: Callable[[Any], Any] | None = None,
    ) -> None:
        """Creates the stage, and transfers its params to the devices.

        Args:
            function: A pure `function(params, batch)` whose outputs include "saliency".
            params: A pytree of arrays.
            inputs: The state key of the resized image, followed by that of the prior, if any.
            input_size: The height and width of those inputs, in pixels.
            cpu_batch_size: The default batch size for each CPU device.
            float32_function: The float32 equivalent of `function`, if that uses a narrower dtype.
            compact_params: Maps `params` to equivalent params with which `function` runs faster.
            quantize_params: Maps the compacted params to the int8 params that batches run with.
                `apply` does not use it, and so remains differentiable.

        Raises:
            UsageError: If this process was forked after JAX started.
        """
        super().__init__(
            function,
            params,
            inputs,
            cpu_batch_size,
            compact_params=compact_params,
            quantize_params=quantize_params,
        )
        self.input_size, self.float32_function = input_size, float32_function or function

    def get_params(self) -> Any:
        """Returns the params as new nested dicts of float32 arrays, not committed to a device."""
        return jax.tree.map(lambda array: array, self._float32_params)

    @functools.cached_property
    def _float32_params(self) -> Any:
        check_not_forked()
        with leave_caller_context():  # The first access may be under the caller's `jit` or mesh.
            return jax.tree.map(
                lambda array: jnp.asarray(np.asarray(array, np.float32)), self.stored_params
            )

    def with_params(self, params: Any) -> Self:
        """Returns a copy of this stage with other params.

        Args:
            params: Nested dicts of arrays, which are cast to the dtypes of `stored_params`.

        Raises:
            UsageError: If the paths or shapes of `params` differ from those of `stored_params`.
        """
        check_param_shapes(params, self.stored_params, "`params`")
        stage = copy.copy(self)
        stage.stored_params = jax.tree.map(
            lambda array, stored: np.array(array, stored.dtype), params, self.stored_params
        )
        return stage

    def hash_params(self) -> str:
        """Returns 16 hexadecimal digits that identify the values in `stored_params`."""
        return hash_params(self.stored_params)

    def derive_stages(self, build: Callable[[Any], tuple[Stage, ...]]) -> tuple[Stage, ...]:
        """Returns `build(self.stored_params)`, which is cached for the lifetime of this stage."""
        cache = self._derived_stages
        return cache.get(build) or cache.setdefault(build, build(self.stored_params))

    @functools.cached_property
    def _derived_stages(self) -> dict[Callable, tuple[Stage, ...]]:
        return {}  # As a cached property, it is omitted from copies and pickles.

    def apply(self, params: Any, images: Any, prior: Any = None) -> Float[Array, "*batch h w"]:
        """Resizes images to `input_size`, runs the network, and resizes its maps back.

        Args:
            params: Nested dicts of arrays, as `get_params` returns them.
            images: RGB [*batch, h, w, 3]: uint8, or floats in [0, 1].
            prior: For a network that takes one, a prior map of any size for each image.

        Returns:
            Float32 maps [*batch, h, w] in [0, 1], where 1 is salient.

        Raises:
            UsageError: If an argument is invalid, or this process was forked after JAX started.
        """
        check_not_forked()
        _check_images(images)
        if len({jax.tree.structure(tree) for tree in (params, self.stored_params)}) > 1:
            raise UsageError("params must be `model.params`, or nested dicts with the same keys.")
        check_prior(len(self.inputs) > 1, images, prior)
        return self._jitted_apply(params, images, prior)

    def predict_square_maps(self, params: Any, *inputs: Array) -> Float[Array, "batch y x"]:
        """Runs the network without resizing.

        Args:
            params: Nested dicts of arrays, which are cast to the dtypes of `stored_params`.
            *inputs: RGB images [batch, input_size, input_size, 3], followed by any priors
                [batch, input_size, input_size], as floats in [0, 1].

        Returns:
            Maps in [0, 1] at the network's output resolution, where 1 is salient.
        """
        params = jax.tree.map(
            lambda array, stored: array.astype(stored.dtype), params, self.stored_params
        )
        batch = dict(zip(self.inputs, inputs, strict=True))
        return run_with_highest_precision(self.function, params, batch)["saliency"]

    @functools.cached_property
    def _jitted_apply(self) -> Callable[..., Array]:
        size = self.input_size

        @jax.enable_x64(False)  # `jax.image.resize` would compute its weights in float64.
        def apply(params: Any, images: Array, prior: Array | None) -> Array:
            *batch_shape, height, width, _ = images.shape
            inputs = [to_unit_range(images).reshape(-1, height, width, 3)]
            if prior is not None:
                inputs.append(to_unit_range(prior).reshape(-1, *prior.shape[-2:]))
            # The height is resized first, because XLA would otherwise transpose a large image.
            resized = (resize_batch(resize_batch(x, size, x.shape[2]), size, size) for x in inputs)
            maps = self.predict_square_maps(params, *resized)
            is_blank = jnp.ptp(inputs[0], axis=(1, 2)).max(axis=1) < BLANK_RANGE
            maps = resize_batch(jnp.where(is_blank[:, None, None], 0, maps), height, width)
            return maps.clip(0, 1).reshape(*batch_shape, height, width)

        def apply_with_auto_sharding(params: Any, images: Array, prior: Array | None) -> Array:
            """Lets XLA shard the network, whose reshapes are ambiguous on explicit mesh axes."""
            sharding = jax.typeof(images).sharding
            if not (axes := sharding.mesh.explicit_axes):
                return apply(params, images, prior)
            map_sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:-1]))
            sharded_apply = jax.sharding.auto_axes(apply, axes=axes, out_sharding=map_sharding)
            return sharded_apply(params, images, prior)

        return jax.jit(apply_with_auto_sharding)


def resize_batch(images: Float[Array, "batch h w *channels"], height: int, width: int) -> Array:
    """Resizes images with an antialiased bilinear filter, like `imaging.resize_image` on the host.

    Args:
        images: Floats [batch, h, w] or [batch, h, w, channels].
        height: The output height.
        width: The output width.

    Returns:
        Floats [batch, height, width] or [batch, height, width, channels].
    """
    return jax.image.resize(images, (len(images), height, width, *images.shape[3:]), "bilinear")


def hash_params(params: Any) -> str:
    """Returns 16 hexadecimal digits that identify the values in the pytree `params`."""
    return hashing.hash_chunks(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))[:16]


def hash_traced_function(function: Callable[..., Any], *arguments: Any) -> str:
    """Hashes the StableHLO module that a function lowers to for a CPU.

    Args:
        function: A function that JAX can trace. Its name does not affect the digest.
        *arguments: Pytrees of arrays, of which only the shapes and dtypes are used.

    Returns:
        16 hexadecimal digits.
    """
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    traced = jax.jit(lambda *args: function(*args)).trace(*shapes)
    module_text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return hashing.hash_bytes(module_text.encode())[:16]


def check_prior(takes_prior: bool, images: Any, prior: Any, description: str = "a prior") -> None:
    """Checks that there is one prior for each image, or none if the network takes none.

    Args:
        takes_prior: Whether the network takes a prior.
        images: RGB images [*batch, h, w, 3].
        prior: Prior maps [*batch, y, x], or None.
        description: How the error message refers to the network's prior.

    Raises:
        UsageError: If `prior` is missing, is unexpected or has the wrong shape.
    """
    if takes_prior and prior is None:
        raise UsageError(
            f"This network takes {description}, which is computed on the host: pass `prior`, with "
            "one map for each image, such as deepshallow_jax.rbd(image)."
        )
    if not takes_prior and prior is not None:
        raise UsageError("This network takes no prior: omit `prior`.")
    if takes_prior and (np.ndim(prior) < 2 or prior.shape[:-2] != images.shape[:-3]):
        raise UsageError(
            f"prior must have one map [H, W] for each image, got shape {list(np.shape(prior))}."
        )


def _check_images(images: Any) -> None:
    requirement = "images must be an array [B, H, W, 3] of floats from 0 to 1 or of uint8"
    if not isinstance(images, np.ndarray | jax.Array):
        raise UsageError(f"{requirement}, got {type(images).__name__}.")
    is_valid_dtype = images.dtype == np.uint8 or jnp.issubdtype(images.dtype, jnp.floating)
    if not (is_valid_dtype and images.ndim >= 3 and images.shape[-1] == 3 and images.size):
        raise UsageError(f"{requirement}, got {images.dtype} {list(images.shape)}.")
    # Reading a JAX array's values would block on the device, and is impossible under `jit`.
    if isinstance(images, np.ndarray) and images.dtype != np.uint8 and images.max() > 2:
        raise UsageError(f"{requirement}, got floats up to {images.max():g}.")
