"""Random augmentation of one training example, on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from saljax_common.training.degradation import degrade_image

MASK_CHANNEL, PRIOR_CHANNEL = 3, 4
"""The indices of the channels that follow red, green and blue in an example."""

MIN_CROP_EXTENT, MAX_CROP_EXTENT = 0.65, 1.2
"""The bounds of an ordinary crop's height and width, as fractions of the stored size."""
BACKGROUND_CROP_PROBABILITY = 0.01
"""Background crops are upscaled, so more of them would correlate blur with an empty mask."""
CLOSE_UP_PROBABILITY = 0.07
MIN_CLOSE_UP_EXTENT = 0.35
BLANK_PROBABILITY = 0.01
PLAIN_BACKGROUND_PROBABILITY = 0.03
GRAYSCALE_PROBABILITY = 0.08
MAX_BACKGROUND_TARGET = 0.02
"""Targets up to this value count as background, where soft labels are not exactly 0."""

Example = Float[Array, "size size channels"]
StoredExample = Float[Array, "stored_size stored_size channels"]


def augment_example(key: PRNGKeyArray, example: StoredExample, size: int) -> Example:
    """Crops, flips, color-jitters and degrades an example, keeping its mask and prior aligned.

    Every image in a saliency dataset has an object, so a few examples are given an empty mask.
    They receive all the other augmentations too, so that only the missing object identifies them.

    Args:
        key: The random key.
        example: Float32 [stored_size, stored_size, channels] in [0, 1]: RGB, the mask (1 is
            salient) and, optionally, the prior.
        size: The output height and width.

    Returns:
        Float32 [size, size, channels] in [0, 1], with the channels of `example`.
    """
    crop_key, color_key, background_key, choice_key, degrade_key = jax.random.split(key, 5)
    flip_draw, blank_draw, plain_draw = jax.random.uniform(choice_key, (3,))
    example, coverage = _sample_crop(crop_key, example, size)
    background = _sample_background(background_key, size)
    is_blank = blank_draw < BLANK_PROBABILITY
    mask = jnp.where(is_blank, 0, example[..., MASK_CHANNEL:PRIOR_CHANNEL])
    rgb = example[..., :MASK_CHANNEL] + (1 - coverage) * background
    has_plain_background = is_blank | (plain_draw < PLAIN_BACKGROUND_PROBABILITY)
    rgb = jnp.where(has_plain_background, mask * rgb + (1 - mask) * background, rgb)
    rgb = degrade_image(degrade_key, _jitter_colors(color_key, rgb))
    # RBD normalizes every map, so a prior with a low maximum would identify a background crop.
    prior = example[..., PRIOR_CHANNEL:]
    prior = prior / jnp.maximum(prior.max(axis=(0, 1), keepdims=True), 1 / 255)
    example = jnp.concatenate([rgb, mask, prior], axis=-1)
    return jnp.where(flip_draw < 0.5, example[:, ::-1], example)


def _sample_crop(
    key: PRNGKeyArray, example: StoredExample, size: int
) -> tuple[Example, Float[Array, "size size 1"]]:
    """Returns a random zero-padded crop, and the fraction of each pixel that `example` covers."""
    stored_size = len(example)
    extent_draw, offset_draw, corner_draw, (kind_draw, zoom) = jax.random.uniform(key, (4, 2))
    extent = MIN_CROP_EXTENT + (MAX_CROP_EXTENT - MIN_CROP_EXTENT) * (extent_draw + zoom) / 2
    start = offset_draw * (1 - extent)

    # Close-up: a window of 0.7 to 1.05 times the mask's bounding box.
    is_foreground = example[..., MASK_CHANNEL] > 0.5
    occupancy = jnp.stack([is_foreground.any(axis=1), is_foreground.any(axis=0)])
    box_start = occupancy.argmax(axis=1) / stored_size
    box_extent = 1 - occupancy[:, ::-1].argmax(axis=1) / stored_size - box_start
    close_up_extent = jnp.maximum(box_extent * (0.7 + 0.35 * zoom), MIN_CLOSE_UP_EXTENT)
    close_up_start = box_start + offset_draw * (box_extent - close_up_extent)
    close_up_start = jnp.clip(close_up_start, 0, 1 - close_up_extent)
    is_close_up = is_foreground.any() & (kind_draw > 1 - CLOSE_UP_PROBABILITY)
    extent = jnp.where(is_close_up, close_up_extent, extent)
    start = jnp.where(is_close_up, close_up_start, start)

    # Background crop: a small window in a corner, if it contains no foreground.
    corner_extent = 0.2 + 0.2 * zoom
    corner_start = jnp.round(corner_draw) * (1 - corner_extent)
    pixel_centers = (jnp.arange(stored_size, dtype=jnp.float32)[None] + 0.5) / stored_size
    corner_offsets = pixel_centers - corner_start[:, None]
    rows, columns = (corner_offsets > 0) & (corner_offsets < corner_extent)
    is_in_corner = rows[:, None] & columns[None]
    is_corner_empty = ~jnp.any(is_in_corner & (example[..., MASK_CHANNEL] > MAX_BACKGROUND_TARGET))
    is_background_crop = is_corner_empty & (kind_draw < BACKGROUND_CROP_PROBABILITY)
    extent = jnp.where(is_background_crop, corner_extent, extent)
    start = jnp.where(is_background_crop, corner_start, start)

    def resample_window(x: Array) -> Array:
        scale, shift = size / (extent * stored_size), -start * size / extent
        shape = (size, size, x.shape[-1])
        return jax.image.scale_and_translate(x, shape, (0, 1), scale, shift, "linear", True, None)

    return resample_window(example), resample_window(jnp.ones((stored_size, stored_size, 1)))


def _sample_background(key: PRNGKeyArray, size: int) -> Float[Array, "size size 3"]:
    """Returns white, black, a random color or a linear gradient, sometimes with noise."""
    color_key, kind_key, noise_key = jax.random.split(key, 3)
    color, y_slope, x_slope = jax.random.uniform(color_key, (3, 1, 1, 3))
    kind_draw, noise_draw = jax.random.uniform(kind_key, (2,))
    ramp = jnp.linspace(-1, 1, size)
    gradient = (y_slope - 0.5) * ramp[:, None, None] + (x_slope - 0.5) * ramp[None, :, None]
    background = jnp.select(
        [kind_draw < 0.25, kind_draw < 0.35], [1.0, 0.0], color + (kind_draw > 0.6) * gradient
    )
    noise = jax.random.uniform(noise_key, (size, size, 1)) - 0.5
    return jnp.clip(background + jnp.maximum(noise_draw - 0.7, 0) * noise, 0, 1)


def _jitter_colors(key: PRNGKeyArray, rgb: Float[Array, "h w 3"]) -> Float[Array, "h w 3"]:
    gains, (brightness, contrast, saturation), (gray_draw, _, _) = jax.random.uniform(key, (3, 3))
    rgb = rgb * (0.9 + 0.2 * gains[None, None]) * (0.75 + 0.5 * brightness)
    gray = jnp.mean(rgb, axis=-1, keepdims=True)
    rgb = gray + (rgb - gray) * (0.6 + 0.8 * saturation) * (gray_draw >= GRAYSCALE_PROBABILITY)
    return jnp.clip(jnp.mean(gray) + (rgb - jnp.mean(gray)) * (0.7 + 0.6 * contrast), 0, 1)
