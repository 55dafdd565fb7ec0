"""The matting network: a small U-Net that predicts alpha from an image and a coarse map."""

from typing import Any, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from deepshallow_jax.decoder import Residual, pixel_shuffle
from saljax.matting.config import CONTEXT_LAYERS
from saljax_common.inference.devices import to_unit_range

WIDTHS = (24, 40, 64, 96)
"""Channel counts at strides 2, 4, 8 and 16. A tile's height and width are multiples of 16."""
OVERSHOOT = 0.02
"""The sigmoid's range is extended this far past 0 and 1 and clipped, so alpha can reach both."""
CONTEXT_FEATURE_COUNT = 10
LOGIT_GAIN = 1.25
"""Scales the logits of a network with context layers at inference, as its edges are too soft."""
_GRID_STRIDE = 4
_NEAR_SIGMA, _FAR_SIGMA, _FAR_WEIGHT = 8.0, 32.0, 0.05


class TileBatch(TypedDict):
    """The network's inputs, as uint8 or as floats in [0, 1].

    Attributes:
        image: RGB tiles, [..., h, w, 3].
        coarse: Their coarse maps, [..., h, w]; the maximum is foreground.
    """

    image: Shaped[ArrayLike, "*batch h w 3"]
    coarse: Shaped[ArrayLike, "*batch h w"]


class MattingNetwork(nn.Module):
    """A U-Net that predicts a correction to the logits of a coarse map.

    Attributes:
        context_features: Whether the network has the layers `CONTEXT_LAYERS`.
    """

    context_features: bool = True

    @nn.compact
    def __call__(
        self, image: Float[Array, "batch h w 3"], coarse: Float[Array, "batch h w"]
    ) -> Float[Array, "batch h w"]:
        """Predicts alpha logits.

        Args:
            image: RGB tiles, float32 [batch, h, w, 3] in [0, 1].
            coarse: Their coarse maps, float32 [batch, h, w] in [0, 1]; 1 is foreground.

        Returns:
            Logits for `logits_to_alpha`, float32 [batch, h, w].
        """
        coarse = coarse[..., None]
        logits = jnp.log((coarse + 0.004) / (1.004 - coarse))
        foreground = _compute_local_mean_color(image, coarse**2)
        background = _compute_local_mean_color(image, (1 - coarse) ** 2)
        difference, midpoint = foreground - background, (foreground + background) / 2
        contrast = jnp.sum(difference**2, axis=-1, keepdims=True) + 0.003
        projection = jnp.sum((image - midpoint) * difference, axis=-1, keepdims=True)
        # -1 at the background color and 1 at the foreground color.
        color_position = jnp.clip(2 * projection / contrast, -2, 2)
        pixel_features = jnp.concatenate([_apply_softsign(image - background), color_position], -1)
        inputs = [3 * image - 1.5, 2 * coarse - 1, logits / 4, _apply_softsign(image - foreground)]

        context = _compute_context_features(image, coarse, foreground, background)

        def add_context(x: Array, name: str) -> Array:
            if not self.context_features or x.shape[1] != context.shape[1]:
                return x
            return x + nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name=name)(context)

        x, skips = jnp.concatenate([*inputs, pixel_features], axis=-1), []
        for width in WIDTHS:
            x = nn.Dense(width, name=f"in{width}")(_unshuffle_pixels(x))
            x = Residual(2, name=f"down{width}")(add_context(x, CONTEXT_LAYERS[0]))
            skips.append(x)
        x = Residual(2, name="middle")(skips.pop())
        for width in WIDTHS[-2::-1]:
            x = pixel_shuffle(nn.Dense(4 * width, name=f"out{width}")(x)) + skips.pop()
            x = Residual(2, name=f"up{width}")(add_context(x, CONTEXT_LAYERS[1]))
        # The head predicts a bias and one weight per feature for each pixel, so that detail such as
        # single hairs bypasses the U-Net.
        coefficient_count = 1 + pixel_features.shape[-1]
        head = nn.Dense(4 * coefficient_count, kernel_init=nn.initializers.zeros, name="head")
        coefficients = pixel_shuffle(head(x))
        bias, weights = coefficients[..., 0], coefficients[..., 1:]
        return logits[..., 0] + 2 * bias + jnp.sum(weights * pixel_features, axis=-1)


def predict_alpha(params: Any, tiles: TileBatch) -> dict[str, Float[Array, "batch h w"]]:
    """Applies the network as a pure function of its params.

    Args:
        params: The params of a `MattingNetwork`.
        tiles: A batch of image tiles and their coarse maps.

    Returns:
        `{"alpha": alpha}`, float32 [batch, h, w] in [0, 1]; 1 is foreground.
    """
    network = MattingNetwork(CONTEXT_LAYERS[0] in params)
    logits: Any = network.apply({"params": params}, **jax.tree.map(to_unit_range, tiles))
    return {"alpha": logits_to_alpha(LOGIT_GAIN * logits if network.context_features else logits)}


def logits_to_alpha(logits: Array) -> Array:
    """Returns alpha in the closed interval [0, 1] for the network's `logits`, of any shape."""
    return jnp.clip((1 + 2 * OVERSHOOT) * jax.nn.sigmoid(logits) - OVERSHOOT, 0, 1)


def _apply_softsign(difference: Array) -> Array:
    """Compresses color differences, so that large ones do not dominate small ones."""
    return 2 * difference / (0.2 + jnp.abs(difference))


def _unshuffle_pixels(x: Float[Array, "batch 2*h 2*w c"]) -> Float[Array, "batch h w 4*c"]:
    """Moves each 2 × 2 block of pixels into the channel axis (space-to-depth)."""
    batch_size, height, width, channel_count = x.shape
    blocks = x.reshape(batch_size, height // 2, 2, width // 2, 2 * channel_count)
    blocks = blocks.transpose(0, 1, 3, 2, 4)
    return blocks.reshape(batch_size, height // 2, width // 2, 4 * channel_count)


def _compute_local_mean_color(
    image: Float[Array, "batch h w 3"], weights: Float[Array, "batch h w 1"]
) -> Float[Array, "batch h w 3"]:
    """Returns the weighted mean color near each pixel.

    A wider Gaussian takes over where the nearby weights are all close to 0.
    """
    _, height, width, _ = image.shape
    weighted = jnp.concatenate([image, jnp.ones_like(weights)], -1) * (weights + 1e-4)
    upsample_y, upsample_x = _make_upsampling_matrix(height), _make_upsampling_matrix(width)
    grid = upsample_y.T @ weighted.transpose(0, 3, 1, 2) @ upsample_x
    near_sums, far_sums = (
        _make_blur_matrix(height, sigma) @ grid @ _make_blur_matrix(width, sigma).T
        for sigma in (_NEAR_SIGMA, _FAR_SIGMA)
    )
    sums = near_sums + _FAR_WEIGHT * far_sums
    means = upsample_y @ (sums[:, :3] / sums[:, 3:]) @ upsample_x.T
    return means.transpose(0, 2, 3, 1)


def _compute_context_features(
    image: Float[Array, "batch h w 3"],
    coarse: Float[Array, "batch h w 1"],
    foreground: Float[Array, "batch h w 3"],
    background: Float[Array, "batch h w 3"],
) -> Float[Array, "batch h/4 w/4 features"]:
    """Describes the surroundings of each grid cell, in `CONTEXT_FEATURE_COUNT` channels.

    The logit of the blurred map grows with the depth inside a confident region. The blurred
    uncertainty is low where the map has a sharp edge. The other features are the color variance of
    each side, and the fraction of each side that has the other's color, as print and lines do.
    """
    _, height, width, _ = image.shape
    foreground_distance, background_distance = (
        jnp.sum((image - color) ** 2, axis=-1, keepdims=True) for color in (foreground, background)
    )
    inside, outside = coarse**2, (1 - coarse) ** 2
    planes = [coarse, 4 * coarse * (1 - coarse), inside, outside]
    planes += [inside * foreground_distance, outside * background_distance]
    planes += [inside / (1 + 100 * background_distance), outside / (1 + 100 * foreground_distance)]
    pixels = jnp.concatenate(planes, -1).transpose(0, 3, 1, 2)
    grid = _make_upsampling_matrix(height).T @ pixels @ _make_upsampling_matrix(width)
    grid /= _GRID_STRIDE**2

    def blur(cells: Array, sigma: float) -> Array:
        return _make_blur_matrix(height, sigma) @ cells @ _make_blur_matrix(width, sigma).T

    near, far = blur(grid[:, :2], 3.0), blur(grid, 16.0)
    maps = jnp.concatenate([near[:, :1], blur(grid[:, :1], 8.0), far[:, :1]], 1).clip(0, 1)
    depths = jnp.log((maps + 0.004) / (1.004 - maps)) / 4
    uncertainties = jnp.concatenate([grid[:, 1:2], near[:, 1:], far[:, 1:2]], 1)
    color_statistics = far[:, 4:] / (jnp.concatenate([far[:, 2:4], far[:, 2:4]], 1) + 0.01)
    statistics = jnp.log(jnp.concatenate([uncertainties, color_statistics], 1) + 0.002) / 2 + 1.5
    return jnp.concatenate([depths, statistics], 1).transpose(0, 2, 3, 1)


def _make_upsampling_matrix(pixel_count: int) -> Float[np.ndarray, "pixels cells"]:
    """Returns the matrix that interpolates from grid cells to pixels along one axis."""
    cell_centers = _GRID_STRIDE * (np.arange(pixel_count // _GRID_STRIDE) + 0.5) - 0.5
    offsets = np.arange(pixel_count)[:, None] - cell_centers
    return _compute_gaussian_weights(offsets, _GRID_STRIDE / 2)


def _make_blur_matrix(pixel_count: int, sigma: float) -> Float[np.ndarray, "cells cells"]:
    """Returns the matrix that blurs the grid along one axis. `sigma` is in pixels."""
    cell_indices = np.arange(pixel_count // _GRID_STRIDE)
    return _compute_gaussian_weights(cell_indices[:, None] - cell_indices, sigma / _GRID_STRIDE)


def _compute_gaussian_weights(offsets: np.ndarray, sigma: float) -> np.ndarray:
    """Returns Gaussian weights that are truncated at 3 `sigma` and sum to 1 in each row."""
    weights = np.exp(-((offsets / sigma) ** 2) / 2) * (np.abs(offsets) < 3 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
