"""Adaptive background search with BS-SAE (Yan et al., section 2.1).

Images are float RGB [size, size, 3] in [0, 1], where size is `config.side`. A background mask has
the reverse polarity of a saliency map: 1 is background.
"""

from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Shaped

from bsfe_jax import autoencoder
from bsfe_jax.config import SearchConfig
from saljax_common.inference.devices import to_unit_range

Params = dict[str, autoencoder.Layer]
SquareImage = Float[Array, "size size 3"]
PatchCenters = Int[Array, "patches 2"]

SIMILARITY_SCALE = 0.1
"""The color distance at which the similarity falls to 1/e."""
SURROUND_IMAGE_SIZE = 28
"""The size of the downscaled image from which a patch's surround is extracted."""
_EPSILON = 1e-8  # Keeps the gradient of a square root finite at 0.


class SquareBatch(TypedDict):
    """The input of `predict`.

    Attributes:
        square: RGB images [batch, config.side, config.side, 3]: uint8, or floats in [0, 1].
    """

    square: Shaped[ArrayLike, "*batch size size 3"]


class MaskBatch(TypedDict):
    """The output of `predict`.

    Attributes:
        mask: Background masks, float32 [batch, grid, grid] in [0, 1], where 1 is background.
    """

    mask: Float[Array, "*batch grid grid"]


def init_background_search(key: PRNGKeyArray, config: SearchConfig) -> Params:
    """Initializes the params of BS-SAE.

    Args:
        key: The random key of the weights.
        config: The architecture.

    Returns:
        The float32 autoencoder layers "layer0", "layer1", ... and the classifier "softmax".
    """
    input_shapes = jax.eval_shape(
        lambda: input_vectors(
            jnp.zeros((config.side, config.side, 3)), jnp.zeros((1, 2), int), config
        )
    )
    input_width = sum(vector.shape[-1] for vector in input_shapes)
    *stack, classifier = autoencoder.init(key, (input_width, *config.hidden, 2), config.units)
    softmax = {"weights": classifier["weights"], "bias": classifier["bias"]}
    return {f"layer{depth}": layer for depth, layer in enumerate(stack)} | {"softmax": softmax}


def get_autoencoder_stack(params: Params) -> list[autoencoder.Layer]:
    """Returns the autoencoder layers in BS-SAE's `params`, input layer first."""
    return [params[f"layer{depth}"] for depth in range(len(params) - 1)]


def cast_kernels(params: Params, dtype: Any) -> Params:
    """Returns `params` with the weight matrices cast to `dtype`, in which the matmuls then run."""
    return {
        name: layer | {"weights": layer["weights"].astype(dtype)} for name, layer in params.items()
    }


def input_vectors(
    picture: SquareImage, centres: PatchCenters, config: SearchConfig
) -> tuple[Float[Array, "patches local"], Float[Array, " thumbnail"]]:
    """Builds the local and the global half of BS-SAE's input vectors (equation 1).

    Args:
        picture: The RGB image, floats [config.side, config.side, 3] in [0, 1].
        centres: The row and column of each patch's center pixel, integers [patches, 2].
        config: The architecture.

    Returns:
        The flattened patches [patches, local], followed in each row by the context features if
        `config.context` is set, and the flattened thumbnail [3 * config.patch**2], which all
        patches share. Values are floats in [0, 1], or in [-1, 1] for ReLU units.
    """
    planes = jnp.moveaxis(picture, -1, 0)
    patches = _extract_patches(planes, centres, config.patch, "reflect")
    thumbnail = jax.image.resize(planes, (3, config.patch, config.patch), "linear")
    local_features = patches.reshape(len(centres), -1)
    if config.context:
        context_features = _compute_context_features(planes, patches, thumbnail, centres)
        local_features = jnp.hstack([local_features, context_features])
    if config.units == "relu":
        return 2 * local_features - 1, 2 * thumbnail.ravel() - 1
    return local_features, thumbnail.ravel()


def patch_logits(
    params: Params, picture: SquareImage, centres: PatchCenters, config: SearchConfig
) -> Float[Array, "patches 2"]:
    """Classifies patches as background or object.

    Args:
        params: The params of BS-SAE.
        picture: The RGB image, floats [config.side, config.side, 3] in [0, 1].
        centres: The row and column of each patch's center pixel, integers [patches, 2].
        config: The architecture of `params`.

    Returns:
        Softmax logits, float32 [patches, 2]. Class 0 is background and class 1 is object.
    """
    local_features, thumbnail = input_vectors(picture, centres, config)
    first_layer, *later_layers = get_autoencoder_stack(params)
    weights, local_width = first_layer["weights"], local_features.shape[1]
    # The thumbnail's term is the same for every patch, so it is computed once, as a bias.
    bias = autoencoder.apply_affine(thumbnail, weights[local_width:], first_layer["bias"])
    stack = [{"weights": weights[:local_width], "bias": bias}, *later_layers]
    features = autoencoder.encode(stack, local_features, config.units)
    classifier = params["softmax"]
    return autoencoder.apply_affine(features, classifier["weights"], classifier["bias"])


def background_mask(
    params: Params, picture: SquareImage, config: SearchConfig
) -> Float[Array, "grid grid"]:
    """Computes the probability of background at the center of each grid cell.

    Args:
        params: The params of BS-SAE.
        picture: The RGB image, floats [config.side, config.side, 3] in [0, 1].
        config: The architecture of `params`. A grid cell is `config.stride` pixels square.

    Returns:
        float32 [grid, grid] in [0, 1], where 1 is background and grid is `side // stride`.
    """
    offsets = jnp.arange(config.stride // 2, config.side, config.stride)
    centers = jnp.stack(jnp.meshgrid(offsets, offsets, indexing="ij"), axis=-1).reshape(-1, 2)
    logits = config.sharpness * patch_logits(params, picture, centers, config)
    return jax.nn.softmax(logits)[:, 0].reshape(len(offsets), len(offsets))


def predict(params: Params, batch: SquareBatch, config: SearchConfig) -> MaskBatch:
    """Computes the background masks of a batch, as a pure function of `params`.

    Args:
        params: The params of BS-SAE.
        batch: Under "square", RGB images [batch, config.side, config.side, 3]: uint8, or floats
            in [0, 1].
        config: The architecture of `params`.

    Returns:
        Under "mask", float32 [batch, grid, grid] in [0, 1], where 1 is background.

    >>> import bsfe_jax, jax, numpy as np, saljax
    >>> config, params = saljax.load_weights("bsfe")
    >>> images = np.zeros((1, config.side, config.side, 3), np.uint8)
    >>> predict = jax.jit(bsfe_jax.predict, static_argnums=2)
    >>> predict(params, {"square": images}, config)["mask"].shape
    (1, 28, 28)
    """
    compute_masks = jax.vmap(lambda image: background_mask(params, image, config))
    return {"mask": compute_masks(to_unit_range(batch["square"]))}


def _extract_patches(
    planes: Float[Array, "channels h w"], centers: PatchCenters, size: int, padding_mode: str
) -> Float[Array, "patches channels size size"]:
    padded = jnp.pad(planes, ((0, 0), (size // 2,) * 2, (size // 2,) * 2), padding_mode)
    shape = (len(planes), size, size)
    return jax.vmap(lambda center: jax.lax.dynamic_slice(padded, (0, *center), shape))(centers)


def _compute_context_features(
    planes: Array, patches: Array, thumbnail: Array, centers: PatchCenters
) -> Float[Array, "patches context"]:
    """Returns each patch's color similarities, surrounding texture and position, in [0, 1].

    The similarities compare the patch's center pixel with the patch, the thumbnail and the
    surround. Dense layers are slow to learn such comparisons from raw colors.
    """
    patch_count, _, patch_size, _ = patches.shape
    image_size = planes.shape[1]
    center_colors = patches[:, :, patch_size // 2, patch_size // 2, None]

    def compute_similarity(pixels: Array) -> Array:
        difference = pixels.reshape(len(pixels), 3, -1) - center_colors
        red, green, blue = difference[:, 0], difference[:, 1], difference[:, 2]
        # Brightness has a lower weight than hue, so that shading does not split an object.
        opponent_channels = (red + green + blue) / 5, red - green, (red + green) / 2 - blue
        distance = jnp.sqrt(sum(channel**2 for channel in opponent_channels) + _EPSILON)
        return jnp.exp(-distance / SIMILARITY_SCALE)

    edge_strength = jnp.abs(jnp.stack(jnp.gradient(planes, axis=(1, 2)))).mean(axis=(0, 1))
    coarse_shape = (4, SURROUND_IMAGE_SIZE, SURROUND_IMAGE_SIZE)
    coarse_planes = jax.image.resize(
        jnp.vstack([planes, edge_strength[None]]), coarse_shape, "linear"
    )
    coarse_centers = centers * SURROUND_IMAGE_SIZE // image_size
    surround = _extract_patches(coarse_planes[:3], coarse_centers, patch_size, "edge")
    texture_plane = 3 * jnp.sqrt(coarse_planes[3:] + _EPSILON)
    texture = _extract_patches(texture_plane, coarse_centers, patch_size, "constant")
    # After clipping, this is a thermometer code of the row and of the column.
    scaled_centers = centers[..., None].astype(jnp.float32) * (patch_size / image_size)
    position = scaled_centers - jnp.arange(patch_size, dtype=jnp.float32)[None, None]
    similarities = [compute_similarity(pixels) for pixels in (patches, thumbnail[None], surround)]
    features = *similarities, texture, position
    return jnp.hstack([jnp.clip(feature.reshape(patch_count, -1), 0, 1) for feature in features])
