"""Preprocessing of a network's inputs. Worker processes import this module, so it avoids JAX."""

import numpy as np

from deepshallow_jax.registry import PriorFunction
from saljax_common import imaging
from saljax_common.inference.model import DecodedState


def prepare_inputs(
    size: int, prior: PriorFunction | None, state: DecodedState
) -> dict[str, np.ndarray]:
    """Resizes an image to a network's input size, and computes its prior.

    Args:
        size: The height and width of the network's input.
        prior: The function that computes the prior, or None if the network takes none.
        state: Its "rgb" is the image, uint8 [h, w, 3].

    Returns:
        "image", uint8 [size, size, 3], and with a prior "prior", uint8 [size, size], where 255
        is salient.
    """
    rgb, shape = state["rgb"], (size, size)
    inputs = {"image": imaging.resize_image(rgb, shape)}
    if prior:
        inputs["prior"] = imaging.quantize_map(np.asarray(prior(rgb), np.float32), shape)
    return inputs
