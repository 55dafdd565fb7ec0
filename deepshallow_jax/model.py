"""A trained Deep-Shallow network as pipeline stages."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import deepshallow_jax
from deepshallow_jax import inputs, registry
from deepshallow_jax.block_stacking import stack_blocks
from deepshallow_jax.config import VIT_WIDTHS, NetworkConfig
from deepshallow_jax.pruned_units import remove_pruned_units
from saljax_common import hashing, imaging
from saljax_common.inference.devices import get_compute_dtype, get_result_dtype, prefers_int8
from saljax_common.inference.model import HostStage, LoadOptions, Stage
from saljax_common.inference.network_stage import NetworkStage, hash_traced_function
from saljax_common.nn.quantization import is_quantization_lossless, quantize_layers

REFINEMENT_SIZE = 364

_INT8_LAYERS = {
    "dinov2-small": ("backbone/block*", "head/projection", "head/mix/*", "shallow/mix[36]*"),
    "resnet18": ("backbone/stage[234]*",),
}
"""For each backbone whose accuracy in int8 has been validated, the layers that are faster in it."""


def build_stages(config: NetworkConfig, params: dict, options: LoadOptions) -> tuple[Stage, ...]:
    """Builds the stages of a Deep-Shallow model, without MSSF.

    Args:
        config: The network's architecture.
        params: The params of `DeepShallow(config)`, as NumPy arrays.
        options: `precision` selects the compute dtype, and `intermediates` adds the "deep" map.

    Returns:
        A host stage that resizes the image and computes the prior, and the network's stage.

    Raises:
        UsageError: If the backbone, the prior or the precision is unknown.
    """
    registry.get_backbone(config.backbone)  # Raises for an unknown name before any image is read.
    prior, dtype = registry.get_prior(config.prior), get_compute_dtype(options.precision)
    uses_int8 = config.backbone in _INT8_LAYERS and prefers_int8(options.precision)
    network_stage = NetworkStage(
        functools.partial(
            _predict_maps, config=config, dtype=dtype, with_deep=options.intermediates
        ),
        params if uses_int8 else _cast_kernels(dtype, params),
        inputs=["image", "prior"] if prior else ["image"],
        input_size=config.input_size,
        cpu_batch_size=_choose_cpu_batch_size(config),
        float32_function=functools.partial(_predict_maps, config=config),
        compact_params=remove_pruned_units if config.backbone in VIT_WIDTHS else None,
        quantize_params=functools.partial(_quantize_params, config, dtype) if uses_int8 else None,
    )
    input_stage = HostStage(functools.partial(inputs.prepare_inputs, config.input_size, prior))
    return input_stage, network_stage


def _cast_kernels(dtype: Any, params: dict) -> dict:
    """Casts the kernels in advance, so that their layers do not cast them in every call."""

    def cast_kernel(path: Any, array: np.ndarray) -> np.ndarray:
        kernel_dtype = dtype if array.ndim == 2 else get_result_dtype(dtype)
        return array.astype(kernel_dtype, copy=False) if path[-1].key == "kernel" else array

    return jax.tree.map_with_path(cast_kernel, params)


def _quantize_params(config: NetworkConfig, dtype: Any, params: dict) -> dict:
    """Returns int8 params if they are exact, since rounding would undo a short fine-tuning."""
    quantized = quantize_layers(_INT8_LAYERS[config.backbone], params)
    if not is_quantization_lossless(params, quantized):
        return _cast_kernels(dtype, params)
    return stack_blocks(quantized) if config.backbone in VIT_WIDTHS else quantized


def _predict_maps(params: Any, batch: Any, **options: Any) -> Any:
    """Calls `predict` through the lazy export, so that a cached executable never imports Flax."""
    return deepshallow_jax.predict(params, batch, **options)


def _choose_cpu_batch_size(config: NetworkConfig) -> int:
    """Returns 4 up to size 200, and less where the activations would exceed the CPU cache."""
    return int(np.clip(4 * (200 / config.size) ** 2, 1, 4))


def get_refinement_builder(
    config: NetworkConfig, options: LoadOptions
) -> Callable[[dict], tuple[Stage, ...]] | None:
    """Returns the function that builds the stages for crop refinement, at `REFINEMENT_SIZE`.

    Args:
        config: The network's architecture.
        options: The options that the model is loaded with.

    Returns:
        A function from params to stages, for `Model.make_refinement_stages`. None if the user set
        `options.size`, if `config.size` is at least `REFINEMENT_SIZE`, or if the backbone is not a
        ViT, since only a ViT is more accurate at a larger size.
    """
    if options.size or config.backbone not in VIT_WIDTHS or config.size >= REFINEMENT_SIZE:
        return None
    return functools.partial(
        build_stages, dataclasses.replace(config, size=REFINEMENT_SIZE), options=options
    )


def hash_registered_code(config: NetworkConfig, params: dict) -> str:
    """Computes a digest that changes when a user edits a custom backbone or prior.

    A backbone is identified by the network's traced computation. A prior is arbitrary Python, so it
    is identified by its source, its module's source, and its output for a fixed test image.

    Args:
        config: Names the backbone and the prior.
        params: The network's params, of which only the shapes and dtypes are used.

    Returns:
        16 hexadecimal digits.

    Raises:
        UsageError: If the backbone or the prior is not registered.
    """
    is_custom_backbone, is_custom_prior = registry.get_custom_flags(config)
    prior = registry.get_prior(config.prior)
    noise = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    rgb = imaging.resize_image(noise, (config.input_size, config.input_size))
    chunks = []
    if is_custom_backbone:
        batch = {"image": rgb[None]} | ({"prior": rgb[None, ..., 0]} if prior else {})
        predict = functools.partial(_predict_maps, config=config)
        chunks.append(hash_traced_function(predict, params, batch).encode())
    if prior and is_custom_prior:
        chunks.append(np.asarray(prior(rgb), np.float32).tobytes())
        for code in (prior, inspect.getmodule(prior)):
            # Code from an interactive session or an extension module has no source.
            with contextlib.suppress(OSError, TypeError):
                source = inspect.getsource(code)  # type: ignore[arg-type]
                chunks.append(hashing.strip_comments(source.encode()))
    return hashing.hash_chunks(chunks)[:16]
