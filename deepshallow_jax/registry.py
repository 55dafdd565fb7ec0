"""The registries of the backbones and priors that a config can name.

A model directory stores their names and no code, so register custom ones before loading it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, UInt8

import deepshallow_jax
from deepshallow_jax.config import HEAD_WIDTH, VIT_DEPTHS, VIT_WIDTHS, NetworkConfig
from saljax_common.registries import get_registered_entry

if TYPE_CHECKING:
    import flax.linen as nn

BackboneFactory = Callable[[NetworkConfig, Any], "nn.Module"]
PriorFunction = Callable[[UInt8[np.ndarray, "h w 3"]], Float[np.ndarray, "y x"]]


def _make_builtin_backbone(config: NetworkConfig, dtype: Any) -> "nn.Module":
    if width := VIT_WIDTHS.get(config.backbone):
        return deepshallow_jax.Dinov2(
            width,
            VIT_DEPTHS[config.backbone],
            heads=width // HEAD_WIDTH,
            drop_path=config.drop_path,
            dtype=dtype,
            lora_rank=config.lora_rank,
            merged_fraction=config.merged_fraction,
        )
    depth = int(config.backbone.removeprefix("resnet"))
    return deepshallow_jax.AtrousResNet(depth, config.output_stride, dtype)


def _compute_rbd(rgb: np.ndarray) -> np.ndarray:
    return deepshallow_jax.rbd(rgb)


# The package's exports are lazy, so Flax and Numba load only when they are needed.
_BACKBONES: dict[str, BackboneFactory] = dict.fromkeys(
    (*VIT_WIDTHS, "resnet18", "resnet50", "resnet101"), _make_builtin_backbone
)
_PRIORS: dict[str, PriorFunction | None] = {"none": None, "rbd": _compute_rbd}


def register_backbone(name: str, make: BackboneFactory) -> None:
    """Registers a custom backbone.

    Args:
        name: The value of the config field `backbone` that selects it.
        make: `make(config, dtype)` returns a Flax module, which may contain Dropout and BatchNorm.
            The module is called with ImageNet-normalized RGB floats [batch, size, size, 3] and one
            random key for each image (None outside training), and returns features
            [batch, h, w, channels], or a feature pyramid: a list, tuple or dict of such arrays. If
            it has a parameter `train`, it receives that instead of the keys.
    """
    _BACKBONES[name] = make


def register_prior(name: str, prior: PriorFunction) -> None:
    """Registers a custom prior.

    Args:
        name: The value of the config field `prior` that selects it.
        prior: Maps a uint8 RGB image [h, w, 3] to a float map of any size in [0, 1], where 1 is
            salient.
    """
    _PRIORS[name] = prior


def get_backbone(name: str) -> BackboneFactory:
    """Returns the factory of the backbone `name`.

    Raises:
        UsageError: If `name` is not registered.
    """
    return get_registered_entry("backbone", name, _BACKBONES, "deepshallow_jax")


def get_prior(name: str) -> PriorFunction | None:
    """Returns the function of the prior `name`, or None for "none".

    Raises:
        UsageError: If `name` is not registered.
    """
    return get_registered_entry("prior", name, _PRIORS, "deepshallow_jax")


def is_custom_backbone(name: str) -> bool:
    """Returns whether the backbone `name` was registered by a user.

    Raises:
        UsageError: If `name` is not registered.
    """
    return get_backbone(name) is not _make_builtin_backbone


def get_custom_flags(config: NetworkConfig) -> tuple[bool, bool]:
    """Returns whether the backbone of `config` is custom, and whether its prior is.

    Raises:
        UsageError: If either is not registered.
    """
    is_custom_prior = get_prior(config.prior) not in (None, _compute_rbd)
    return is_custom_backbone(config.backbone), is_custom_prior
