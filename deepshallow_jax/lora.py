"""Low-rank adaptation (LoRA; Hu et al., 2022) of a frozen ViT.

A dense layer `NAME` of a block computes `x @ (kernel + a @ b) + bias`, where `a` and `b` are the
kernels of `NAME_lora_a` and `NAME_lora_b`. A stored model holds these adapters and the heads; its
config's `pretrained` identifies the frozen backbone.
"""

from typing import Any

import numpy as np

import deepshallow_jax
from deepshallow_jax.config import DeepShallowConfig

Params = dict[str, Any]

DOWN_SUFFIX, UP_SUFFIX = "_lora_a", "_lora_b"


def is_adapter(layer_name: str) -> bool:
    """Returns whether `layer_name` names one of an adapter's two layers."""
    return layer_name.endswith((DOWN_SUFFIX, UP_SUFFIX))


def init_adapters(backbone_shapes: Params, seed: int) -> Params:
    """Returns adapters that do not change the backbone's output: `a` is random and `b` is zero.

    Args:
        backbone_shapes: The shapes of the params of a `Dinov2` with `lora_rank` above 0.
        seed: Seeds the `a` kernels.

    Returns:
        The adapters' float32 params, by block name and layer name.
    """
    rng = np.random.default_rng(seed)

    def init_layer(layer_name: str, shape: tuple[int, int]) -> Params:
        stddev = shape[0] ** -0.5 if layer_name.endswith(DOWN_SUFFIX) else 0.0
        return {"kernel": rng.normal(0, stddev, shape).astype(np.float32)}

    return {
        block_name: {name: init_layer(name, layer["kernel"].shape) for name, layer in block.items()}
        for block_name, block in extract_adapters(backbone_shapes).items()
    }


def extract_adapters(backbone: Params) -> Params:
    """Returns the adapters in the params `backbone`, by block name and layer name."""
    return {
        block_name: {name: layer for name, layer in block.items() if is_adapter(name)}
        for block_name, block in backbone.items()
        if block_name.startswith("block")
    }


def remove_adapters(backbone: Params) -> Params:
    """Returns the params `backbone` without its adapters, if it has any."""
    return backbone | {
        block_name: {
            name: layer for name, layer in backbone[block_name].items() if name not in names
        }
        for block_name, names in extract_adapters(backbone).items()
    }


def attach_adapters(backbone: Params, adapters: Params) -> Params:
    """Returns the params `backbone` with `adapters` as separate layers, for training."""
    return backbone | {name: backbone[name] | layers for name, layers in adapters.items()}


def merge_adapters(backbone: Params, adapters: Params) -> Params:
    """Returns the params `backbone` with `adapters` added into its kernels, for inference."""
    merged = backbone | {block_name: dict(backbone[block_name]) for block_name in adapters}
    for block_name, layers in adapters.items():
        block = merged[block_name]
        for name in (name for name in block if name + DOWN_SUFFIX in layers):
            delta = layers[name + DOWN_SUFFIX]["kernel"] @ layers[name + UP_SUFFIX]["kernel"]
            delta += block[name]["kernel"]
            block[name] = block[name] | {"kernel": delta}
    return merged


def select_stored_params(config: DeepShallowConfig, params: Params) -> Params:
    """Returns the `params` to store. With `config.lora_rank`, the backbone keeps only adapters."""
    if not config.lora_rank:
        return params
    return params | {"backbone": extract_adapters(params["backbone"])}


def restore_params(
    stored_config: DeepShallowConfig, stored_params: Params, config: DeepShallowConfig
) -> Params:
    """Completes a stored model's params, downloading a LoRA model's backbone on first use.

    Args:
        stored_config: The config that the model was trained with.
        stored_params: The result of `select_stored_params`.
        config: The config of the network that will use the params. The adapters stay separate
            layers if it has a `lora_rank`, and are merged otherwise.

    Returns:
        The params of the entire network.

    Raises:
        UsageError: If the backbone cannot be read, or has another revision.
    """
    if not stored_config.lora_rank:
        return stored_params
    adapters = stored_params["backbone"]
    if config.lora_rank:
        backbone = attach_adapters(deepshallow_jax.import_backbone(config.pretrained), adapters)
    else:
        pretrained = deepshallow_jax.import_backbone(stored_config.pretrained)
        backbone = merge_adapters(pretrained, adapters)
    return stored_params | {"backbone": backbone}
