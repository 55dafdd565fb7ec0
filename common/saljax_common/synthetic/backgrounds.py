"""Backgrounds for synthetic samples.

Samples with and without objects use the same backgrounds, so that none predicts an empty mask.
"""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageOps

from saljax_common import imaging
from saljax_common.synthetic.canvas import ImageSampler

Shape = tuple[int, int]
Background = Float[np.ndarray, "h w 3"]
"""A float32 RGB image in [0, 255]."""


def draw_plain_background(rng: np.random.Generator, shape: Shape) -> Background:
    """Draws a white, off-white, black, gray or colored background, with optional shading and noise.

    Args:
        rng: The random number generator.
        shape: The height and width of the result.

    Returns:
        A float32 image [*shape, 3] in [0, 255].
    """
    colors = [np.full(3, 255), rng.uniform(225, 250) + rng.uniform(-6, 5, 3), np.full(3, 0)]
    colors += [np.full(3, rng.uniform(20, 230)), rng.uniform(0, 255, 3)]
    color = colors[rng.choice(5, p=[0.4, 0.18, 0.07, 0.1, 0.25])]
    background = np.full((*shape, 3), color, np.float32)
    if rng.random() < 0.25:
        amplitude, grid_shape = rng.uniform(3, 20), (2, int(rng.integers(1, 4)))
        background += amplitude * sample_noise(rng, shape, grid_shape)[..., None]
    if rng.random() < 0.25:
        background += rng.uniform(1, 6) * sample_noise(rng, shape, shape)[..., None]
    return background.clip(0, 255)


def draw_textured_background(
    rng: np.random.Generator, shape: Shape, sample_image: ImageSampler
) -> Background:
    """Draws a background crop of a dataset image, or fractal noise with optional bricks or stones.

    Args:
        rng: The random number generator.
        shape: The height and width of the result.
        sample_image: The source of dataset images.

    Returns:
        A float32 image [*shape, 3] in [0, 255].
    """
    if rng.random() < 0.4:
        background = sample_image_background(rng, shape, sample_image)
        if background is not None:
            return background
    anisotropy = rng.permutation([1, int(rng.choice([1, 1, 4, 12]))])
    roughness, texture = rng.uniform(-0.9, 0.6), np.zeros(shape, np.float32)
    for grid_size in (4, 8, 16, 32, 64, 128, 256):
        row_count, column_count = np.maximum(grid_size // anisotropy, 1).tolist()
        texture += grid_size**roughness * sample_noise(rng, shape, (row_count, column_count))
    texture /= texture.std()
    if (pattern_variate := rng.random()) < 0.3:
        texture = 0.4 * texture + _draw_brick_pattern(rng, shape)
    elif pattern_variate < 0.65:
        texture = 0.4 * texture + _draw_scattered_polygons(rng, shape)
    color = rng.uniform(50, 210) + rng.uniform(-60, 60, 3) * rng.random()
    amplitude = rng.uniform(5, 50) * rng.uniform(0.6, 1, 3)
    return (color + texture[..., None] * amplitude).clip(0, 255).astype(np.float32)


def sample_image_background(
    rng: np.random.Generator, shape: Shape, sample_image: ImageSampler
) -> Background | None:
    """Tiles a crop of one dataset image that contains no salient pixel.

    Args:
        rng: The random number generator.
        shape: The height and width of the result.
        sample_image: The source of dataset images.

    Returns:
        A float32 image [*shape, 3] in [0, 255], or None if no such crop was found.
    """
    if not (crop := _sample_background_crop(rng, sample_image)):
        return None
    # Mirrored tiles stay sharp, whereas one upscaled copy would be blurred.
    tile_size = int(max(shape) / rng.uniform(1, 3))
    tile = np.asarray(ImageOps.fit(crop, (tile_size, tile_size)), np.float32)
    tiled = np.pad(tile, [(0, max(shape) - tile_size)] * 2 + [(0, 0)], "symmetric")
    return tiled[: shape[0], : shape[1]]


def sample_noise(
    rng: np.random.Generator, shape: tuple[int, ...], grid_shape: tuple[int, ...]
) -> Float[np.ndarray, "h w"]:
    """Returns float32 standard normal noise of `grid_shape` from `rng`, resized to `shape`."""
    return imaging.resize_image(rng.standard_normal(grid_shape, np.float32), shape)


def _draw_brick_pattern(rng: np.random.Generator, shape: Shape) -> Float[np.ndarray, "h w"]:
    """Returns ±3 on the joints of rotated, foreshortened bricks, tiles or boards, and else 0."""
    rows, columns = np.indices(shape, np.float32)
    angle = rng.choice([0, np.pi / 2]) + rng.choice([0, 0.1, 0.6]) * rng.normal()
    depth = 1 + rng.choice([0, 0.8]) * rng.random() * rows / shape[0]
    y = (rows * np.cos(angle) + columns * np.sin(angle)) / depth
    x = (columns * np.cos(angle) - rows * np.sin(angle)) / depth
    brick_height, joint_width = int(rng.integers(14, 60)), int(rng.integers(1, 6))
    brick_width = brick_height * int(rng.choice([1, 2, 3, 100]))
    x = x + y // brick_height % 2 * rng.choice([0, brick_height])  # Staggers alternate rows.
    is_joint = (y % brick_height < joint_width) | (x % brick_width < joint_width)
    return rng.choice([-3, 3]) * is_joint


def _draw_scattered_polygons(rng: np.random.Generator, shape: Shape) -> Float[np.ndarray, "h w"]:
    """Returns a texture like stones, leaves or straw with dark gaps, in about [-2, 2]."""
    radius, elongation = rng.uniform(5, 22), rng.choice([1, 1.5, 3])
    image, angles = Image.new("L", shape[::-1], 20), np.linspace(0, 2 * np.pi, 8)[:-1]
    image_draw, outline_width = ImageDraw.Draw(image), int(rng.integers(3))
    for _ in range(int(0.7 * shape[0] * shape[1] / radius**2)):
        vertices = (np.cos(angles) * elongation + 1j * np.sin(angles) / elongation) * radius
        vertices *= rng.uniform(0.7, 1.2, 7) * rng.uniform(0.5, 1.4) * 1j ** rng.uniform(0, 4)
        vertices += rng.uniform(0, shape[1]) + 1j * rng.uniform(0, shape[0])
        coordinates = vertices.view(float).tolist()
        image_draw.polygon(coordinates, int(rng.integers(70, 230)))
        if outline_width:
            image_draw.line(coordinates, 30, outline_width)
    return (np.asarray(image, np.float32) - 128) / 55


def _sample_background_crop(
    rng: np.random.Generator, sample_image: ImageSampler
) -> Image.Image | None:
    """Tries square crops of decreasing size, and returns the first with no salient pixel."""
    rgb, mask = sample_image(rng)
    for fraction in np.linspace(0.8, 0.35, 40):
        size = max(1, int(fraction * min(mask.shape)))
        top, left = rng.integers(np.array(mask.shape) - size + 1)
        window = np.s_[top : top + size, left : left + size]
        if not mask[window].any():
            return Image.fromarray(rgb[window])
    return None
