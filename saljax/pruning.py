"""Structured pruning of a ViT model's attention heads and MLP units, without retraining."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, UInt8

from deepshallow_jax.augmentation import MASK_CHANNEL, augment_example
from deepshallow_jax.config import PATCH_SIZE, VIT_DEPTHS, VIT_WIDTHS, DeepShallowConfig
from deepshallow_jax.model import REFINEMENT_SIZE
from deepshallow_jax.network import DeepShallow, get_final_logits
from deepshallow_jax.pruned_units import PRUNABLE_LAYERS, find_active_units
from deepshallow_jax.training import make_task
from saljax import registry
from saljax.loading import ModelName
from saljax.methods import parse_stored_config
from saljax_common import serialization
from saljax_common.datasets import Dataset, open_dataset
from saljax_common.errors import UsageError
from saljax_common.inference.devices import to_unit_range
from saljax_common.runtime import files, overwrite_guard
from saljax_common.runtime.progress import track_progress
from saljax_common.training.examples import DatasetSplit
from saljax_common.training.splits import split_by_id

PRUNED_BLOCK_COUNT = 6
"""Only the last blocks are pruned: the earlier ones have almost no redundant units."""
UNITS_PER_STEP = 64
"""Units that one pruning step removes: one attention head, or as many units of an MLP."""
STEP_COSTS = {"out": 2.8, "fc2": 1.0}
"""Relative inference time of `UNITS_PER_STEP` units, by the name of their output layer."""

Params = dict[str, Any]
Moments = dict[tuple[str, str], tuple[Any, Any]]
"""By (block name, layer name): the second moments of the layer's inputs and output gradients.

Their Kronecker product approximates the curvature of the saliency map with respect to the layer's
params (Martens and Grosse, 2015).
"""


def prune(
    model: ModelName,
    dataset: str | os.PathLike[str] | Dataset,
    output_dir: str | os.PathLike[str],
    *,
    keep: float = 0.85,
    batches: int = 200,
    overwrite: bool = False,
) -> dict[str, int]:
    """Prunes the units of a ViT model that affect its maps least, and writes a model directory.

    The result is stored in float32 with the original shapes. Pruned units have zero output
    weights, and `load` removes them.

    Args:
        model: A bundled model's name, a model directory or a workdir.
        dataset: The dataset that the model was trained on. Only its training split is read.
        output_dir: The model directory to write.
        keep: The fraction of the last six blocks' inference time to keep, in (0, 1].
        batches: The number of batches, of the model's `batch_size`, on which units are ranked.
        overwrite: Whether to replace a model in `output_dir`.

    Returns:
        The number of units that each pruned layer keeps, by a path such as "block6/fc2".

    Raises:
        UsageError: If `keep` or `batches` is out of range, `output_dir` already has a model, or
            the model is not a ViT, uses LoRA or has a prior.
        PictureError: If an image of the dataset cannot be decoded.
    """
    if not 0 < keep <= 1:
        raise UsageError(f"keep must be greater than 0 and at most 1, got {keep}.")
    if batches < 1:
        raise UsageError(f"batches must be at least 1, got {batches}.")
    output_directory = files.to_local_path(output_dir)
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        raise UsageError(f"output_dir must be a directory, but {output_directory} is a file.")
    output_paths = [
        output_directory / serialization.CONFIG_FILE,
        output_directory / serialization.WEIGHTS_FILE,
    ]
    overwrite_guard.check_replaceable(output_paths, lambda path: False, overwrite)

    stored = serialization.read_model(registry.locate_model(model))
    config = parse_stored_config(stored)
    _check_prunable(model, config)
    moments = estimate_moments(config, stored.params, open_dataset(dataset), batches)
    params = prune_params(stored.params, moments, keep)
    serialization.write_model(output_directory, dataclasses.replace(stored, params=params))
    return {
        f"{block}/{layer}": len(find_active_units(params["backbone"][block], layer)[0])
        for block, layer in get_prunable_layers(config)
    }


def _check_prunable(model: ModelName, config: Any) -> None:
    if getattr(config, "backbone", None) not in VIT_WIDTHS:
        raise UsageError(f"Cannot prune {model}: its backbone must be a ViT (DINOv2).")
    if config.lora_rank:
        raise UsageError(
            f"Cannot prune {model}: it has lora_rank={config.lora_rank}, and a LoRA model does not "
            "store its backbone's params."
        )
    if config.prior != "none":
        raise UsageError(f"Cannot prune {model}: prior must be 'none', got {config.prior!r}.")


def get_prunable_layers(config: DeepShallowConfig) -> list[tuple[str, str]]:
    """Lists the output layers of the last `PRUNED_BLOCK_COUNT` blocks.

    Args:
        config: The config of a ViT model.

    Returns:
        (block name, layer name) pairs, in the order of the forward pass.
    """
    indices = range(VIT_DEPTHS[config.backbone])[-PRUNED_BLOCK_COUNT:]
    return list(itertools.product([f"block{index}" for index in indices], PRUNABLE_LAYERS))


def estimate_moments(
    config: DeepShallowConfig, params: Params, dataset: Dataset, batch_count: int
) -> Moments:
    """Sums the prunable layers' second moments over augmented batches of the training split.

    Every fourth batch has the input size of crop refinement. Targets do not enter the moments, so
    a distilled model's teacher is not read.

    Args:
        config: The model's config, which determines the split and the batch size.
        params: The model's float32 params.
        dataset: The images to sample from.
        batch_count: The number of batches.

    Returns:
        For each layer, float32 matrices [inputs + 1, inputs + 1] and [outputs, outputs]. The last
        input is the constant 1 that the bias multiplies.
    """
    params = jax.device_put(params)
    config = dataclasses.replace(
        config, max_training_images=0, merged_fraction=0.0, training_sizes=(REFINEMENT_SIZE,)
    )
    examples = DatasetSplit(config, dataset, split_by_id(dataset.ids, config)[0], 0)
    prepare_example = make_task(config).prepare_example

    def compute_batch_moments(batch_index: int) -> Moments:
        size = REFINEMENT_SIZE if batch_index % 4 == 3 else config.size
        batch_size = max(config.batch_size * config.size**2 // size**2, 1)
        indices = np.random.default_rng(batch_index).integers(len(examples), size=batch_size)
        batch = np.stack([prepare_example(*examples[index]) for index in indices.tolist()])
        batch_config, key = dataclasses.replace(config, size=size), jax.random.key(batch_index)
        return jax.device_get(_compute_moments(batch_config, params, batch, key))

    batch_moments = map(compute_batch_moments, range(batch_count))
    return functools.reduce(
        optax.tree.add, track_progress(batch_moments, batch_count, "Ranking units")
    )


@functools.partial(jax.jit, static_argnums=0)
def _compute_moments(
    config: DeepShallowConfig, params: Params, examples: UInt8[Array, "batch h w 4"], key: Array
) -> Moments:
    layers, batch_size = get_prunable_layers(config), len(examples)
    width = VIT_WIDTHS[config.backbone]
    keys = jax.random.split(key, batch_size + 1)
    batch = jax.vmap(augment_example, (0, 0, None))(
        keys[1:], to_unit_range(examples), config.input_size
    )
    skipped_layer_count = len(PRUNABLE_LAYERS) * VIT_DEPTHS[config.backbone] - len(layers)

    def project_saliency(perturbations: Array) -> tuple[Array, list[Array]]:
        """Returns a random projection of the maps with perturbed layer outputs, and the inputs."""
        inputs: list[Array] = []

        def intercept_layer(method: Callable, args: tuple, kwargs: dict, context: Any) -> Array:
            output, index = method(*args, **kwargs), len(inputs) - skipped_layer_count
            if context.method_name == "__call__" and context.module.name in PRUNABLE_LAYERS:
                inputs.append(args[0])
                return output + perturbations[index] if index >= 0 else output
            return output

        with jax.disable_jit(), nn.intercept_methods(intercept_layer):
            logits: Any = DeepShallow(config).apply({"params": params}, batch[..., :MASK_CHANNEL])
        saliency = jax.nn.sigmoid(get_final_logits(logits) / 2)
        octaves = (jax.random.normal(keys[0], (batch_size, n, n)) / n**0.5 for n in (2, 7, 26, 104))
        noise = sum(jax.image.resize(octave, saliency.shape, "nearest") for octave in octaves)
        return jnp.mean(noise * saliency, axis=(1, 2)).sum(), inputs[skipped_layer_count:]

    perturbations = jnp.zeros(
        (len(layers), batch_size, (config.size // PATCH_SIZE) ** 2 + 1, width)
    )
    gradients, inputs = jax.grad(project_saliency, has_aux=True)(perturbations)
    # Without this normalization, a few images with large gradients dominate the sum.
    gradients /= jnp.sum(gradients**2, axis=(0, 2, 3), keepdims=True) ** 0.25
    gradients = gradients.reshape(len(layers), -1, width)
    moments = {}
    for layer, gradient, tokens in zip(layers, gradients, inputs, strict=True):
        norms = jnp.linalg.norm(gradient, axis=-1, keepdims=True)
        tokens = jnp.pad(tokens.reshape(len(gradient), -1), ((0, 0), (0, 1)), constant_values=1)
        tokens *= jnp.sqrt(norms / norms.mean() + 0.2)  # Weights tokens by their effect on the map.
        moments[layer] = tokens.T @ tokens, gradient.T @ gradient
    return moments


def generate_pruning_steps(
    weights: Float[np.ndarray, "inputs outputs"],
    input_moments: Float[np.ndarray, "inputs inputs"],
    gradient_moments: Float[np.ndarray, "outputs outputs"],
    group_size: int,
) -> Iterator[tuple[float, Float[np.ndarray, "inputs outputs"]]]:
    """Prunes one layer step by step with Optimal Brain Surgeon (Hassibi and Stork, 1993).

    Each step zeroes `UNITS_PER_STEP` rows and updates the other rows to compensate for them.

    Args:
        weights: The layer's kernel, with its bias as the last row.
        input_moments: Second moments of the layer's inputs.
        gradient_moments: Second moments of the gradients at the layer's outputs.
        group_size: The number of consecutive rows that are removed together.

    Yields:
        The step's estimated error and the float32 weights after it, until `UNITS_PER_STEP` units
        remain.
    """
    damping = 1e-3 * np.diag(input_moments) + 1e-5 * np.diag(input_moments).mean()
    inverse = np.linalg.inv(input_moments + np.diag(damping))
    groups = np.arange(len(weights) - 1).reshape(-1, group_size)
    round_count = min(UNITS_PER_STEP // group_size, 4)
    while groups.size > UNITS_PER_STEP:
        step_error = 0.0
        for _ in range(round_count):
            blocks, rows = inverse[groups[:, :, None], groups[:, None]], weights[groups]
            weighted_rows = np.tensordot(rows, gradient_moments, 1)
            errors = np.sum(np.linalg.solve(blocks, rows) * weighted_rows, (1, 2))
            selected = np.argsort(errors)[: UNITS_PER_STEP // group_size // round_count]
            removed, groups = groups[selected].ravel(), np.delete(groups, selected, axis=0)
            update = np.linalg.solve(inverse[np.ix_(removed, removed)], inverse[removed]).T
            weights = weights - update @ weights[removed]
            inverse = inverse - update @ inverse[removed]
            weights[removed] = inverse[removed] = inverse[:, removed] = 0
            step_error += errors[selected].sum()
        yield step_error, weights.astype(np.float32)


def prune_params(params: Params, moments: Moments, keep: float) -> Params:
    """Greedily applies the pruning step with the lowest error per unit of inference time.

    Args:
        params: The model's params, which are not modified.
        moments: The result of `estimate_moments`.
        keep: The fraction of those layers' inference time at which pruning stops.

    Returns:
        Params of the same shapes, in which the kernel rows of pruned units are zero.
    """
    pruned, steps, total_cost = jax.tree.map(np.asarray, params), {}, 0.0
    for (block, layer), layer_moments in moments.items():
        kernel, bias = (pruned["backbone"][block][layer][name] for name in ("kernel", "bias"))
        inputs, gradients = (np.asarray(moment, np.float64) for moment in layer_moments)
        weights, group_size = np.vstack([kernel, bias]), PRUNABLE_LAYERS[layer][1]
        steps[block, layer] = list(generate_pruning_steps(weights, inputs, gradients, group_size))
        total_cost += STEP_COSTS[layer] * len(kernel) / UNITS_PER_STEP
    excess_cost = (1 - keep) * total_cost
    while excess_cost > 0 and any(steps.values()):
        candidates = filter(steps.get, steps)
        block, layer = min(candidates, key=lambda path: steps[path][0][0] / STEP_COSTS[path[1]])
        _, weights = steps[block, layer].pop(0)
        pruned["backbone"][block][layer] = {"kernel": weights[:-1], "bias": weights[-1]}
        excess_cost -= STEP_COSTS[layer]
    return pruned
