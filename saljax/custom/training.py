"""The training task for a custom network, loss and optimizer."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from deepshallow_jax.augmentation import MASK_CHANNEL
from deepshallow_jax.network import saliency_loss
from deepshallow_jax.optimizers import make_warmup_cosine_schedule
from deepshallow_jax.training import CROP_MARGIN, augment_batch
from saljax.custom import network as networks
from saljax.custom.config import METHOD, CustomConfig
from saljax.custom.network import Network, Params
from saljax_common.errors import UsageError
from saljax_common.imaging.images import MAX_WORKING_SIZE
from saljax_common.inference.devices import to_unit_range
from saljax_common.inference.network_stage import hash_params, hash_traced_function, resize_batch
from saljax_common.nn.modules import COLLECTIONS
from saljax_common.training import components
from saljax_common.training.components import DEFAULT_OPTIONS, TaskOptions
from saljax_common.training.examples import stack_channels
from saljax_common.training.task import Examples, Phase, Task


def make_task(
    config: CustomConfig,
    network: Network,
    options: TaskOptions = DEFAULT_OPTIONS,
    optimizer: optax.GradientTransformation | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Task:
    """Builds the training task for a custom network.

    Args:
        config: The run's config.
        network: A Flax module from images [batch, size, size, 3] in [0, 1] to logits.
        options: A custom loss, instead of cross-entropy plus soft IoU, and a custom augmentation.
        optimizer: An optax optimizer. The default is AdamW with warmup and cosine decay.
        variables: The initial Linen variables.

    Returns:
        A task with one phase.

    Raises:
        UsageError: If `network`, `options`, `optimizer` or `variables` is invalid, or both
            `optimizer` and `config.learning_rate` are set.
    """
    size = config.size
    initial_params = networks.get_initial_params(network, variables, size)
    code_digests = _hash_components(network, size, optimizer)
    code_digests |= components.hash_components(options, size, size)
    code_digests["starting point"] = hash_params(initial_params)
    if optimizer is None:
        schedule = make_warmup_cosine_schedule(config.steps)
        optimizer = optax.adamw(lambda step: config.learning_rate * schedule(step))
    elif config.learning_rate != CustomConfig.learning_rate:
        raise UsageError(
            f"learning_rate={config.learning_rate} has no effect with a custom optimizer; "
            "set the learning rate in the optimizer instead."
        )
    example_size = math.ceil(CROP_MARGIN * size) if config.augment and not options.augment else size

    def predict_validation_batch(params: Params, examples: Examples) -> tuple[Array, Array]:
        batch = resize_batch(to_unit_range(examples), size, size)
        maps = networks.predict_maps(network, params, {"image": batch[..., :MASK_CHANNEL]})
        return maps["saliency"], batch[..., MASK_CHANNEL]

    compute_metrics = functools.partial(_compute_metrics, config, network, options)
    return Task(
        method=METHOD,
        config=config,
        prepare_example=functools.partial(stack_channels, example_size, None),
        init=functools.partial(networks.init_params, network, size),
        phases=[Phase("training", config.steps, compute_metrics, optimizer)],
        predict=predict_validation_batch,
        load_pretrained_params=lambda _: initial_params,
        code_digests=code_digests,
        description={"network": networks.describe_network(network, size)},
        allows_worker_processes=True,
        needs_full_resolution=size > MAX_WORKING_SIZE,
    )


def _compute_metrics(
    config: CustomConfig,
    network: Network,
    options: TaskOptions,
    params: Params,
    examples: Examples,
    keys: PRNGKeyArray,
) -> dict[str, Any]:
    """Returns each example's loss (summed over outputs) and accuracy, and the new collections."""
    augment_keys, network_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    batch = augment_batch(examples, augment_keys, config.size, config.augment, options)
    outputs, collections = networks.compute_logits(
        network, params, batch[..., :MASK_CHANNEL], network_keys[0]
    )
    masks = batch[..., MASK_CHANNEL]
    loss = options.loss or functools.partial(saliency_loss, iou_weight=1.0)
    return {
        "loss": sum(components.compute_losses(loss, logits, masks) for logits in outputs),
        "accuracy": jnp.mean((outputs[0] > 0) == (masks > 0.5), axis=(1, 2)),
        COLLECTIONS: collections,
    }


def _hash_components(
    network: Network,
    size: int,
    optimizer: optax.GradientTransformation | None,
) -> dict[str, str]:
    """Returns the digests of the network and the optimizer, by their keys in `run.json`.

    Tracing the components also raises their errors before any data is prepared.
    """
    param_shapes, key = networks.get_param_shapes(network, size), jax.random.key(0)
    images = jax.ShapeDtypeStruct((2, size, size, 3), np.float32)
    compute_logits = functools.partial(networks.compute_logits, network)
    network_digest = hash_traced_function(compute_logits, param_shapes, images, key)
    digests = {"network": network_digest, "loss": "", "optimiser": ""}
    if optimizer is not None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise UsageError(
                f"optimizer must be from optax, such as optax.adam(1e-3), got {optimizer!r}."
            )
        trainable_shapes = {
            name: tree for name, tree in param_shapes.items() if name != COLLECTIONS
        }
        update = optax.with_extra_args_support(optimizer).update
        digests["optimiser"] = hash_traced_function(
            lambda params, value: update(params, optimizer.init(params), params, value=value),
            trainable_shapes,
            np.float32(0),
        )
    return digests
