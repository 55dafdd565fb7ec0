"""Runs the default model on a crop, and caches its map and the similarities of its tokens.

Corrections use the default model's tokens with every model, so that they need no ViT of its own.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

import deepshallow_jax
from deepshallow_jax.config import NetworkConfig
from saljax.loading import load_weights
from saljax_common import hashing, imaging
from saljax_common.imaging import Box
from saljax_common.inference.devices import DeviceStage, get_compute_dtype, to_unit_range
from saljax_common.inference.model import LoadOptions

FINE_SIZE, COARSE_SIZE = 364, 182
"""The backbone's input sizes, which give 26 × 26 and 13 × 13 tokens."""
CELLS_PER_TOKEN = 8
"""The resolution of a view's masks, along each axis."""
CACHE_SIZE = 16
_LAYER_WEIGHTS = np.array([1, 2, 2, 0.5], np.float32) / 5.5
"""For the backbone's four feature levels. The middle ones separate instances of one class best."""


@dataclasses.dataclass(frozen=True)
class HashedArray:
    """A cache key that compares an array by its content.

    Attributes:
        array: The array, which must not be modified.
        digest: A hash of its shape and values.
    """

    array: np.ndarray = dataclasses.field(compare=False)
    digest: str


def hash_array(array: np.ndarray) -> HashedArray:
    """Returns a cache key that holds a copy of `array`."""
    array = array.copy()
    return HashedArray(array, hashing.hash_chunks([repr(array.shape).encode(), array.data]))


@dataclasses.dataclass(frozen=True)
class View:
    """The features of a crop, which is resized to a square of g × g tokens and n × n cells.

    Attributes:
        box: The crop's position in the image.
        rgb: The crop, uint8 [n, n, 3].
        saliency: The map predicted from the crop alone, float32 in [0, 1]; 1 is salient.
        similarity: The cosine similarities of the tokens in row-major order, float32 [g², g²].
    """

    box: Box
    rgb: UInt8[np.ndarray, "n n 3"]
    saliency: Float[np.ndarray, "y x"]
    similarity: Float[np.ndarray, "tokens tokens"]

    def crop(self, values: np.ndarray) -> Float[np.ndarray, "n n"]:
        """Returns each cell's mean of `values`, a mask or a map of the image's size."""
        cropped = Image.fromarray(values[get_slices(self.box)].astype(np.float32))
        return np.asarray(cropped.resize(self.rgb.shape[:2], Image.Resampling.BOX))

    def paste(self, values: np.ndarray, shape: tuple[int, ...], fill: float = 0) -> np.ndarray:
        """Returns a float32 map of `shape`: `values` resized into the crop, and `fill` outside."""
        result = np.full(shape, fill, np.float32)
        window = result[get_slices(self.box)]
        window[:] = imaging.resize_image(values.astype(np.float32), window.shape)
        return result


def get_slices(box: Box) -> tuple[slice, slice]:
    """Returns the row and column slices of `box`."""
    return slice(box[1], box[3]), slice(box[0], box[2])


def expand_box(box: Box, margins: Any, shape: tuple[int, ...]) -> Box:
    """Returns `box` plus the horizontal and vertical `margins`, clipped to an image of `shape`."""
    margins = np.ceil(margins)
    corners = np.clip([box[:2] - margins, box[2:] + margins], 0, shape[1::-1])
    left, top, right, bottom = corners.astype(int).ravel().tolist()
    return left, top, right, bottom


def find_bounding_box(mask: np.ndarray) -> Box | None:
    """Returns the bounding box of the true pixels of `mask`, or None if it has none."""
    return Image.fromarray(mask).getbbox()


def compute_view(rgb: UInt8[np.ndarray, "h w 3"], box: Box, size: int) -> View:
    """Computes the features of a crop, or returns those cached for the same pixels.

    Args:
        rgb: The image, uint8 [h, w, 3] in sRGB.
        box: The crop.
        size: `FINE_SIZE` or `COARSE_SIZE`.

    Returns:
        The features, which must not be modified.
    """
    return _compute_cached_view(hash_array(rgb[get_slices(box)]), box, size)


@functools.lru_cache(CACHE_SIZE)
def _compute_cached_view(crop: HashedArray, box: Box, size: int) -> View:
    config, stage = _load_stage()
    input_size = dataclasses.replace(config, size=size).input_size
    image = imaging.resize_image(crop.array, (input_size, input_size))
    (outputs,) = stage([{"image": image}], 1)
    cell_count = CELLS_PER_TOKEN * round(len(outputs["similarity"]) ** 0.5)
    cells = imaging.resize_image(image, (cell_count, cell_count))
    return View(box, cells, outputs["saliency"], outputs["similarity"])


@functools.cache
def _load_stage() -> tuple[NetworkConfig, DeviceStage]:
    config, params = load_weights()
    network_stage: Any = deepshallow_jax.model.build_stages(config, params, LoadOptions())[-1]
    function = functools.partial(_predict_features, config=config, dtype=get_compute_dtype())
    return config, DeviceStage(function, network_stage.get_pruned_params(), ["image"])


def _predict_features(params: Any, batch: Any, config: NetworkConfig, dtype: Any) -> Any:
    from deepshallow_jax import network  # Imported here: a cached executable does not need Flax.

    image = to_unit_range(batch["image"])
    config = dataclasses.replace(config, size=image.shape[1] * config.size // config.input_size)
    logits, state = network.DeepShallow(config, dtype).apply(
        {"params": params},
        image,
        capture_intermediates=lambda module, _: module.name == "backbone",
    )
    saliency = jax.nn.sigmoid(config.sharpness * network.get_final_logits(logits))
    (features,) = state["intermediates"]["backbone"]["__call__"]
    return {"saliency": saliency, "similarity": jax.vmap(_compute_similarity)(features, saliency)}


def _compute_similarity(features: jax.Array, saliency: jax.Array) -> jax.Array:
    """Compares tokens after subtracting the mean salient token, which all objects share."""
    weights = jax.image.resize(saliency, features.shape[:2], "bilinear").ravel() + 0.01
    tokens = features.astype(jnp.float32).reshape(len(weights), len(_LAYER_WEIGHTS), -1)
    tokens -= jnp.average(tokens, 0, weights)[None]
    tokens *= jax.lax.rsqrt(jnp.sum(tokens**2, -1, keepdims=True) + 1e-6)
    tokens = (tokens * np.sqrt(_LAYER_WEIGHTS)[None, :, None]).reshape(len(weights), -1)
    return tokens @ tokens.T
