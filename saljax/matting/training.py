"""The matting network's training task: loss, optimizer, augmentation and validation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from saljax.loading import load
from saljax.matting import patches
from saljax.matting.config import CONTEXT_LAYERS, METHOD, MattingConfig
from saljax.matting.network import (
    CONTEXT_FEATURE_COUNT,
    WIDTHS,
    MattingNetwork,
    logits_to_alpha,
    predict_alpha,
)
from saljax.matting.patches import ALPHA_CHANNEL, COARSE_CHANNEL
from saljax_common.inference.devices import get_training_dtype, to_unit_range
from saljax_common.training.task import Examples, Params, Phase, Task

CROP_SIZE = 96
CROPS_PER_EXAMPLE = 2
"""The number of crops that one training step takes from each example."""
CROSS_ENTROPY_WEIGHT, GRADIENT_WEIGHT, REGRESSION_WEIGHT = 0.05, 0.5, 0.3
_CROP_SHAPE = (CROP_SIZE, CROP_SIZE, COARSE_CHANNEL + 1)


def make_task(config: MattingConfig) -> Task:
    """Builds the task that trains the matting network.

    Args:
        config: The training settings.

    Returns:
        A task with one phase.

    Raises:
        UsageError: If `config.coarse_model` cannot be loaded.
    """
    precision = get_training_dtype(config.precision).name
    coarse_model = load(config.coarse_model, precision=precision)
    network = MattingNetwork(config.context_features)
    compute_loss = functools.partial(_compute_loss, network)
    return Task(
        METHOD,
        config,
        functools.partial(patches.extract_patches, coarse_model),
        functools.partial(_init_params, network),
        [Phase("training", config.steps, compute_loss, _make_optimizer(config))],
        _predict_validation_maps,
        draw_sample=patches.draw_matting_sample,
    )


def restore_params(stored_config: MattingConfig, params: Params, config: MattingConfig) -> Params:
    """Adds zero context layers to stored `params` that lack them, if `config` has such layers.

    The network's output does not change.
    """
    if stored_config.context_features or not config.context_features:
        return params
    kernel = np.zeros((CONTEXT_FEATURE_COUNT, WIDTHS[1]), np.float32)
    return params | {name: {"kernel": kernel, "bias": kernel[0]} for name in CONTEXT_LAYERS}


def _init_params(network: MattingNetwork, key: PRNGKeyArray) -> Params:
    shape = 1, CROP_SIZE, CROP_SIZE
    return network.init(key, jnp.zeros((*shape, 3)), jnp.zeros(shape))["params"]


def _make_optimizer(config: MattingConfig) -> optax.GradientTransformation:
    """Returns Muon for hidden kernels and Adam for other params, with warmup and linear decay."""

    def get_dimension_numbers(path: Any, param: Array) -> Any:
        if param.ndim < 2 or path[0].key == "head":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(param.ndim - 1)), -1)

    def compute_learning_rate(step: Any) -> Array:
        return config.learning_rate * jnp.minimum((step + 1) / 100, 1 - step / config.steps)

    muon = optax.contrib.muon(
        compute_learning_rate,
        weight_decay=0.03,
        muon_weight_dimension_numbers=functools.partial(
            jax.tree.map_with_path, get_dimension_numbers
        ),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _compute_loss(
    network: MattingNetwork, params: Params, examples: Examples, keys: PRNGKeyArray
) -> dict[str, Array]:
    """Returns each example's "loss", and its "error", the mean absolute error of alpha.

    The loss adds the L1 error of alpha's spatial gradients, and a cross-entropy term, which
    provides a gradient where alpha is clipped. Errors have a higher weight where the coarse map was
    correct, so that the network adds no defects of its own.
    """

    def sample_crops(key: PRNGKeyArray, example: Array) -> Array:
        crop_keys = jax.random.split(key, CROPS_PER_EXAMPLE)
        return jax.vmap(_sample_augmented_crop, (0, None))(crop_keys, example)

    def average_per_example(values: Array) -> Float[Array, " batch"]:
        return values.reshape(len(examples), -1).mean(axis=1)

    crops = jax.vmap(sample_crops)(keys, examples).reshape(-1, *_CROP_SHAPE)
    logits: Any = network.apply(
        {"params": params}, crops[..., :ALPHA_CHANNEL], crops[..., COARSE_CHANNEL]
    )
    target = crops[..., ALPHA_CHANNEL]
    residual = logits_to_alpha(logits) - target
    gradient_error = average_per_example(jnp.abs(jnp.diff(residual, axis=1)))
    gradient_error += average_per_example(jnp.abs(jnp.diff(residual, axis=2)))
    cross_entropy = average_per_example(optax.sigmoid_binary_cross_entropy(logits, target))
    error = average_per_example(jnp.abs(residual))
    is_map_correct = jnp.abs(crops[..., COARSE_CHANNEL] - target) < 0.05
    regression = average_per_example(is_map_correct * jnp.abs(residual))
    loss = error + REGRESSION_WEIGHT * regression
    loss += CROSS_ENTROPY_WEIGHT * cross_entropy + GRADIENT_WEIGHT * gradient_error
    return {"loss": loss, "error": error}


def _sample_augmented_crop(
    key: PRNGKeyArray, example: UInt8[Array, "patches size size 5"]
) -> Float[Array, "crop_size crop_size 5"]:
    """Returns the center crop of a random patch, with random flips and color jitter.

    The coarse map is also shifted, dilated or eroded, and sharpened or softened.
    """
    uniform_key, gain_key, permutation_key = jax.random.split(key, 3)
    geometry_draws, map_draws, other_draws = jax.random.uniform(uniform_key, (3, 4))
    patch_choice, vertical_flip, horizontal_flip, transpose = geometry_draws
    *shifts, dilation, sharpness = map_draws
    distortion, brightness, saturation, channel_shuffle = other_draws
    patch = to_unit_range(example[jnp.int32(patch_choice * len(example))])
    margin = patches.PATCH_SIZE - CROP_SIZE

    # Half of the maps are not displaced; otherwise the network would learn to ignore them.
    distortion = jnp.clip(4 * distortion - 2, 0, 1)
    corner = [jnp.int32(margin / 2 + 0.5 + distortion * margin * (shift - 0.5)) for shift in shifts]
    coarse = jax.lax.dynamic_slice(patch[..., COARSE_CHANNEL], corner, (CROP_SIZE, CROP_SIZE))
    logits = jax.scipy.special.logit(coarse.clip(1e-6, 1 - 1e-6))
    coarse = jax.nn.sigmoid(2 ** (sharpness - 0.5) * logits + 3 * distortion * (dilation - 0.5))

    crop = patch[margin // 2 : -margin // 2, margin // 2 : -margin // 2]
    rgb = crop[..., :ALPHA_CHANNEL]
    channel_order = jax.random.permutation(permutation_key, 3)
    rgb = jnp.where(channel_shuffle < 0.5, rgb, rgb[..., channel_order])
    gray = rgb.mean(axis=-1, keepdims=True)
    rgb = gray + (rgb - gray) * jnp.clip(4 * saturation - 0.2, 0, 1)
    channel_gains = 1 - 0.3 * jax.random.uniform(gain_key, (1, 1, 3)) ** 3
    rgb *= jnp.minimum(0.35 + brightness, 1) * channel_gains

    crop = jnp.dstack([rgb, crop[..., ALPHA_CHANNEL], coarse])
    crop = jnp.where(vertical_flip < 0.3, crop[::-1], crop)
    crop = jnp.where(horizontal_flip < 0.5, crop[:, ::-1], crop)
    return jnp.where(transpose < 0.3, crop.swapaxes(0, 1), crop)


def _predict_validation_maps(params: Params, examples: Examples) -> tuple[Array, Array]:
    """Returns the predicted and target alpha of every fourth patch, stacked vertically."""
    crops = examples[:, ::4, :CROP_SIZE, :CROP_SIZE].reshape(-1, *_CROP_SHAPE)
    rgb, coarse = crops[..., :ALPHA_CHANNEL], crops[..., COARSE_CHANNEL]
    alpha = predict_alpha(params, {"image": rgb, "coarse": coarse})["alpha"]
    shape = len(examples), -1, CROP_SIZE
    return alpha.reshape(shape), to_unit_range(crops[..., ALPHA_CHANNEL]).reshape(shape)
