"""Synthetic samples: one kind of object, composited over a background."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageFilter

from saljax_common.synthetic import backgrounds, line_art, scenes, solids
from saljax_common.synthetic.canvas import Canvas, ImageSampler

SAMPLE_SIZE = 480
"""The larger dimension of a sample in pixels, except for low-resolution sprites."""
REFLECTION_PROBABILITY = 0.35
"""The probability that a cover or single object has a reflection, which is labeled background."""

OBJECT_KINDS: dict[str, tuple[Callable[[Canvas], Image.Image] | None, float]] = {
    "logo": (line_art.draw_logo, 0.1),
    "strokes": (line_art.draw_strokes, 0.08),
    "ring": (line_art.draw_ring, 0.04),
    "wheels": (line_art.draw_wheels, 0.05),
    "cartoon": (solids.draw_cartoon, 0.11),
    "outline_cartoon": (solids.draw_outline_cartoon, 0.09),
    "cover": (solids.draw_cover, 0.08),
    "object_grid": (solids.draw_object_grid, 0.05),
    "single_object": (solids.draw_single_object, 0.15),
    "screenshot": (solids.draw_page_content, 0.06),
    "distant_object": (None, 0.11),
    "empty": (None, 0.08),
}
"""The drawing function and the probability of each kind of object."""


class SyntheticSample(NamedTuple):
    """A generated image and its exact ground truth.

    Attributes:
        rgb: The uint8 image [h, w, 3].
        alpha: The uint8 alpha [h, w] of its objects: 255 is opaque and salient.
    """

    rgb: UInt8[np.ndarray, "h w 3"]
    alpha: UInt8[np.ndarray, "h w"]


def draw_sample(
    rng: np.random.Generator, sample_image: ImageSampler, kind: str | None = None
) -> SyntheticSample:
    """Draws an object over a background.

    Args:
        rng: The random number generator, which is the only source of randomness.
        sample_image: The source of dataset images, for backgrounds, covers and cutouts.
        kind: A key of `OBJECT_KINDS`, or None to sample one.

    Returns:
        The image and its alpha. Their size varies between samples.
    """
    probabilities = [probability for _, probability in OBJECT_KINDS.values()]
    kind = kind or str(rng.choice(list(OBJECT_KINDS), p=probabilities))
    draw_object, shape = OBJECT_KINDS[kind][0], (SAMPLE_SIZE, SAMPLE_SIZE)
    if kind == "distant_object":
        return SyntheticSample(*scenes.draw_distant_object(rng, shape, sample_image))
    if rng.random() < (0.15 if draw_object else 0.85):
        background = backgrounds.draw_textured_background(rng, shape, sample_image)
    else:
        background = backgrounds.draw_plain_background(rng, shape)
    if draw_object:
        mean_color = tuple(int(value) for value in background[::8, ::8].mean(axis=(0, 1)).round())
        canvas = Canvas(rng, mean_color, sample_image)
        layer = _create_layer(rng, draw_object(canvas))
        if kind == "screenshot":
            background = scenes.draw_page(canvas, background)
    else:
        layer = Image.new("RGBA", shape)
    image = Image.fromarray(background[: layer.height, : layer.width].round().astype(np.uint8))
    if kind in ("cover", "single_object") and rng.random() < REFLECTION_PROBABILITY:
        layer = _draw_reflection(rng, image, layer)
    if kind in ("cover", "object_grid", "single_object") and rng.random() < 0.35:
        _draw_shadow(rng, image, layer)
    is_sprite = kind in ("cartoon", "single_object") and rng.random() < 0.15
    if is_sprite:
        scale = rng.uniform(20, 64) / SAMPLE_SIZE
        size = max(1, round(scale * layer.width)), max(1, round(scale * layer.height))
        image = image.resize(size, Image.Resampling.NEAREST)
        layer = layer.resize(size, Image.Resampling.NEAREST)
    image.paste(layer, mask=layer)
    sample = SyntheticSample(np.asarray(image), np.asarray(layer.getchannel("A")))
    if is_sprite and rng.random() < 0.4:
        return SyntheticSample(*(array.repeat(8, axis=0).repeat(8, axis=1) for array in sample))
    return sample


def _create_layer(rng: np.random.Generator, drawing: Image.Image) -> Image.Image:
    """Returns `drawing` with random margins and rotation, scaled to `SAMPLE_SIZE`."""
    if rng.random() < 0.25:
        drawing = drawing.rotate(rng.normal(0, 10), Image.Resampling.BILINEAR, expand=True)
    drawing_size = np.array(drawing.size, float)
    layer_size = drawing_size / rng.uniform(0.55, 0.92) * rng.uniform(1, 1.15, 2)
    layer_size = np.maximum(layer_size, layer_size.max() * rng.choice([0.35, 0.5, 0.75, 1]))
    scale = SAMPLE_SIZE / layer_size.max()
    margins = (layer_size - drawing_size) * scale
    left, top = (margins * rng.uniform(0.25, 0.75, 2)).astype(int).tolist()
    width, height = np.maximum(drawing_size * scale, 1).astype(int).tolist()
    layer = Image.new("RGBA", (round(layer_size[0] * scale), round(layer_size[1] * scale)))
    layer.paste(drawing.resize((width, height), Image.Resampling.BILINEAR), (left, top))
    return layer


def _draw_reflection(
    rng: np.random.Generator, image: Image.Image, layer: Image.Image
) -> Image.Image:
    """Shrinks `layer`, draws its fading mirror image below it into `image`, and returns it."""
    sprite = layer.crop(layer.getbbox())
    scale = min(1.0, rng.uniform(0.35, 0.7) * layer.height / sprite.height)
    width, height = (max(1, round(scale * size)) for size in sprite.size)
    sprite = sprite.resize((width, height), Image.Resampling.BILINEAR)
    left = int((layer.width - sprite.width) * rng.uniform(0.3, 0.7))
    top = int(layer.height * rng.uniform(0.03, 0.15))
    mirrored = np.array(sprite.transpose(Image.Transpose.FLIP_TOP_BOTTOM))
    fade = np.clip(1 - np.linspace(0, rng.uniform(0.3, 2.5), sprite.height), 0, 1)
    mirrored[..., 3] = mirrored[..., 3] * fade[:, None] * rng.uniform(0.2, 0.75)
    reflection = Image.fromarray(mirrored).filter(ImageFilter.GaussianBlur(rng.uniform(0, 2)))
    image.paste(reflection, (left, top + sprite.height + int(rng.integers(-2, 3))), reflection)
    layer = Image.new("RGBA", layer.size)
    layer.paste(sprite, (left, top))
    return layer


def _draw_shadow(rng: np.random.Generator, image: Image.Image, layer: Image.Image) -> None:
    """Draws the drop shadow of `layer` into `image`."""
    strength = rng.uniform(0.15, 0.5)
    shadow = layer.getchannel("A").filter(ImageFilter.GaussianBlur(rng.uniform(2, 10)))
    offset = int(rng.integers(-8, 9)), int(rng.integers(2, 12))
    image.paste("black", offset, shadow.point(lambda value: int(strength * value)))
