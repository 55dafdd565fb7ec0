"""Composites of an object over an unrelated background, with exact alpha at the edge."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from saljax_common import imaging
from saljax_common.synthetic import backgrounds, motion, patterns, strands
from saljax_common.synthetic.backgrounds import Background, Shape
from saljax_common.synthetic.canvas import Canvas, Color, ImageSampler, make_superellipse
from saljax_common.synthetic.samples import SyntheticSample

SIZE_RANGE = (400, 860)
"""The range of a composite's larger dimension, in pixels."""
HAIR_PROBABILITY, FOLIAGE_PROBABILITY = 0.6, 0.12
_MAX_SOURCE_SIZE = 400
_GAMMA = 2.2

SignedDistance = Float[np.ndarray, "h w"]
"""The distance to the object's boundary in pixels: positive inside, negative outside."""


def draw_composite(rng: np.random.Generator, sample_image: ImageSampler) -> SyntheticSample:
    """Composites a dataset object with a hairy, leafy or smooth edge over a random background.

    Args:
        rng: The random number generator, which is the only source of randomness.
        sample_image: The source of dataset images, for both the object and the background.

    Returns:
        The image and its alpha, with a larger dimension in `SIZE_RANGE`.
    """
    colors, distance = _sample_object(rng, sample_image)
    shape, edge_variate = (distance.shape[0], distance.shape[1]), rng.random()
    image = _draw_background(rng, shape, sample_image)
    canvas = Canvas(rng, _compute_mean_color(image), sample_image)
    has_hair, has_foliage = edge_variate < HAIR_PROBABILITY, edge_variate > 1 - FOLIAGE_PROBABILITY
    if rng.random() < (0.15 if has_hair else 0.4):
        _add_background_lines(canvas, image, _compute_mean_color(colors))
    if not has_hair and rng.random() < 0.35:
        _add_print(canvas, colors)
    layers = []
    if has_hair:
        length = float(np.exp(rng.uniform(np.log(6), np.log(70))))
        clump_count = int(rng.uniform(1500, 5000) / length) + 20
        layers.append(_draw_edge_strands(rng, colors, distance, clump_count, length))
    if rng.random() < 0.2:
        clump_count, length = int(rng.integers(3, 20)), rng.uniform(20, 80)
        layers.append(_draw_edge_strands(rng, colors, distance, clump_count, length, is_stiff=True))
    if has_foliage or rng.random() < 0.2:
        cell_size = rng.uniform(6, 22) if has_foliage else rng.uniform(2, 8)
        amplitude = cell_size * (rng.uniform(0.6, 1.6) if has_foliage else 0.2)
        distance = distance + amplitude * _sample_smooth_noise(rng, shape, cell_size)
    edge_width = canvas.sample_log_uniform(1.5, 18) if has_hair else rng.uniform(1, 2)
    alpha = np.clip(distance / edge_width + 0.5, 0, 1)
    if rng.random() < 0.4:
        _add_shadow(rng, image, alpha)
    if not has_hair and rng.random() < 0.4:  # A grazing surface is darker, or has a highlight.
        falloff = np.exp(-np.maximum(distance, 0) / rng.uniform(1, 5))[..., None]
        colors = colors + falloff * rng.uniform(0.2, 0.7) * (rng.choice([0, 0, 255]) - colors)
    return _composite_layers(rng, image, [(colors, alpha), *layers])


def draw_product(rng: np.random.Generator, sample_image: ImageSampler) -> SyntheticSample:
    """Composites a geometric object, such as a package, a garment or a picture in a screenshot.

    Its print reaches its edge and may have the background's color, and lines may pass behind it.

    Args:
        rng: The random number generator, which is the only source of randomness.
        sample_image: The source of dataset images, for the object's surface and the background.

    Returns:
        The image and its alpha, with both dimensions in `SIZE_RANGE`.
    """
    height, width = rng.integers(*SIZE_RANGE, 2).tolist()
    shape = height, width
    if rng.random() < 0.7:
        image = backgrounds.draw_plain_background(rng, shape)
    else:
        image = _draw_background(rng, shape, sample_image)
    canvas = Canvas(rng, _compute_mean_color(image), sample_image)
    alpha, outline = _draw_silhouette(canvas, shape)
    surface_variate, color = rng.random(), canvas.sample_contrasting_color()
    is_outlined = surface_variate < 0.12
    colors = np.full((*shape, 3), canvas.background_color if is_outlined else color, np.float32)
    if surface_variate > 0.75:
        colors[:] = ImageOps.fit(Image.fromarray(sample_image(rng)[0]), (width, height))
    elif not is_outlined and rng.random() < 0.5:
        colors *= 1 + rng.uniform(0.02, 0.15) * _sample_smooth_noise(rng, shape, 150)[..., None]
    if not is_outlined and rng.random() < 0.65:
        _add_print(canvas, colors)
    if is_outlined or rng.random() < 0.1:
        _blend(colors, canvas.sample_contrasting_color(), outline)
    if rng.random() < 0.5:
        _add_background_lines(canvas, image, color)
    if rng.random() < 0.3:
        _add_shadow(rng, image, alpha)
    return _composite_layers(rng, image, [(colors, alpha)])


def _draw_silhouette(canvas: Canvas, shape: Shape) -> tuple[patterns.Coverage, patterns.Coverage]:
    """Returns the coverage of a union of boxes, ellipses and polygons, and of their outlines."""
    rng, size = canvas.rng, 3 * np.array(shape[::-1])
    labels = Image.new("L", tuple(size.tolist()))
    image_draw, outline_width = ImageDraw.Draw(labels), int(rng.integers(3, 16))
    angle = canvas.sample_choice([0, 0, rng.normal(0, 0.3)])
    for part_index in reversed(range(canvas.sample_choice([1, 1, 2, 3, 5]))):
        radii = rng.uniform(0.05, 0.2, 2) if part_index else rng.uniform(0.24, 0.41, 2)
        if canvas.sample_bernoulli(0.25):
            points = make_superellipse(0, radii, vertex_count=int(rng.integers(5, 12)))
            points *= rng.uniform(0.7, 1.15, (len(points), 1))
        else:
            points = make_superellipse(0, radii, canvas.sample_choice([2, 3, 6, 16, 200, 200]), 256)
        vertices = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * angle) + 0.5 + 0.5j
        vertices += 0.29 * (part_index > 0) * 1j ** rng.uniform(0, 4)
        coordinates = (vertices.view(float).reshape(-1, 2) * size).ravel().tolist()
        image_draw.polygon(coordinates, 1)
        image_draw.line(coordinates + coordinates[:4], 2, outline_width, "curve")
    alpha, outline = (
        np.asarray(labels.point(table + [0] * 253).reduce(3), np.float32) / 255
        for table in ([0, 255, 255], [0, 0, 255])
    )
    return alpha, outline / np.maximum(alpha, 1e-3)


def _compute_mean_color(image: Float[np.ndarray, "h w 3"]) -> tuple[int, ...]:
    return tuple(int(value) for value in image[::8, ::8].mean(axis=(0, 1)).round())


def _blend(image: Float[np.ndarray, "h w 3"], colors: ArrayLike, alpha: patterns.Coverage) -> None:
    """Composites `colors` over `image`, in place."""
    image += alpha[..., None] * (np.asarray(colors, np.float32) - image)


def _add_print(canvas: Canvas, colors: Float[np.ndarray, "h w 3"]) -> None:
    """Draws text or a pattern into `colors`, most often in the background's color."""
    color = canvas.background_color
    if canvas.sample_bernoulli(0.3):
        color = canvas.sample_contrasting_color(_compute_mean_color(colors))
    _blend(colors, color, patterns.draw_print(canvas, (colors.shape[0], colors.shape[1])))


def _add_background_lines(canvas: Canvas, image: Background, object_color: Color) -> None:
    """Draws lines or lettering into `image`, often in a color close to `object_color`."""
    similar_color = np.clip(object_color + canvas.rng.normal(0, 15, 3), 0, 255)
    darker_color = np.multiply(canvas.background_color, canvas.rng.uniform(0.1, 0.7))
    color = canvas.sample_choice([similar_color, darker_color, canvas.sample_contrasting_color()])
    _blend(image, color, patterns.draw_background_lines(canvas, (image.shape[0], image.shape[1])))


def _add_shadow(rng: np.random.Generator, image: Background, alpha: patterns.Coverage) -> None:
    """Darkens `image` below the object whose coverage is `alpha`."""
    shadow = ndimage.shift(alpha, rng.uniform([0, -10], [24, 10]), order=0)
    shadow = ndimage.uniform_filter(shadow, int(rng.integers(3, 40)))
    image *= 1 - rng.uniform(0.2, 0.95) * shadow[..., None]


def _composite_layers(
    rng: np.random.Generator, background: Background, layers: list[strands.StrandLayer]
) -> SyntheticSample:
    """Composites `layers` in linear light, as a lens does, or in sRGB, as an editor does.

    The layers may move during the exposure, while the background stays sharp.
    """
    gamma = _GAMMA if rng.random() < 0.5 else 1
    premultiplied = np.zeros((*background.shape[:2], 4), np.float32)
    for colors, alpha in layers:
        _blend(premultiplied, np.dstack([colors.clip(0) ** gamma, np.ones_like(alpha)]), alpha)
    if rng.random() < 0.08:
        premultiplied = motion.apply_motion_blur(premultiplied, *rng.uniform([3, 0], [20, np.pi]))
    image = premultiplied[..., :3] + (1 - premultiplied[..., 3:]) * background.clip(0) ** gamma
    rgb = np.rint(image.clip(0) ** (1 / gamma)).clip(0, 255).astype(np.uint8)
    return SyntheticSample(rgb, imaging.quantize_map(premultiplied[..., 3], rgb.shape[:2]))


def _sample_object(
    rng: np.random.Generator, sample_image: ImageSampler
) -> tuple[Float[np.ndarray, "h w 3"], SignedDistance]:
    """Returns a dataset object's colors, mirrored across its boundary, and its signed distance."""
    rgb, mask = sample_image(rng)
    rgb = imaging.downscale_image(rgb, _MAX_SOURCE_SIZE)
    mask = imaging.downscale_image(mask.astype(np.uint8), _MAX_SOURCE_SIZE)
    # Boundary pixels are mixed with the original background.
    mask = ndimage.binary_erosion(mask, iterations=2, border_value=1)
    if not 0.02 < mask.mean() < 0.9:
        y, x = np.indices(mask.shape)
        mask = np.hypot(y / len(y) - 0.5, x / x.shape[1] - 0.5) < 0.3
    outside_distance, nearest_indices = ndimage.distance_transform_edt(~mask, return_indices=True)
    distance = ndimage.distance_transform_edt(mask) - outside_distance
    distance = ndimage.gaussian_filter(distance.astype(np.float32), rng.uniform(1, 2))
    max_indices = np.reshape(mask.shape, (2, 1, 1)) - 1
    mirrored_indices = np.clip(2 * nearest_indices - np.indices(mask.shape), 0, max_indices)
    colors = rgb[tuple(np.where(mask[tuple(mirrored_indices)], mirrored_indices, nearest_indices))]
    scale = rng.uniform(*SIZE_RANGE) / max(mask.shape)
    shape = tuple(max(2, round(scale * size)) for size in mask.shape)
    colors = imaging.resize_image(colors, shape).astype(np.float32)
    return colors, imaging.resize_image(distance, shape) * scale


def _draw_background(
    rng: np.random.Generator, shape: Shape, sample_image: ImageSampler
) -> Background:
    """Draws a sharp or defocused background, sometimes with distractor strands."""
    kind_variate, image = rng.random(), None
    if kind_variate < 0.65:
        image = backgrounds.sample_image_background(rng, shape, sample_image)
    if image is None:
        image = (
            backgrounds.draw_textured_background(rng, shape, sample_image)
            if kind_variate < 0.75
            else backgrounds.draw_plain_background(rng, shape)
        )
    if rng.random() < 0.25:
        roots = rng.uniform(0, shape[1], 30) + 1j * rng.uniform(0, shape[0], 30)
        colors = rng.uniform(0, 255, (30, 1)) + rng.normal(0, 30, (30, 3))
        layer_colors, layer_alpha = strands.draw_strands(
            rng, shape, roots, rng.uniform(0, 7, 30), colors, length=250, is_stiff=True
        )
        _blend(image, layer_colors, layer_alpha)
    sigma = rng.choice([0, rng.uniform(0.5, 3.5)])
    return ndimage.gaussian_filter(image, (sigma, sigma, 0))


def _draw_edge_strands(
    rng: np.random.Generator,
    colors: Float[np.ndarray, "h w 3"],
    distance: SignedDistance,
    clump_count: int,
    length: float,
    is_stiff: bool = False,
) -> strands.StrandLayer:
    """Draws strands that start just inside all or part of the boundary, and slant outward."""
    shape, band_width = (distance.shape[0], distance.shape[1]), 1 if is_stiff else 0.25 * length
    density = np.exp(-np.abs(distance - 2) / band_width) * (distance > 0) + 1e-12
    log_gain = rng.choice([0.5, 3]) * _sample_smooth_noise(rng, shape, 200)
    density = density * np.exp(log_gain, dtype=float)
    root_indices = rng.choice(distance.size, clump_count, p=density.ravel() / density.sum())
    y, x = np.unravel_index(root_indices, shape)
    gradient_y, gradient_x = np.gradient(ndimage.uniform_filter(distance, int(length / 2) + 3))
    normal_angles = np.angle(-(gradient_x[y, x] + 1j * gradient_y[y, x]))
    slants = rng.normal(0, 0.8) + 0.6 * _sample_smooth_noise(rng, shape, 90)[y, x]
    root_angles, root_colors = normal_angles + np.clip(slants, -1.4, 1.4), colors[y, x]
    if rng.random() < 0.6:
        root_colors = 0.3 * root_colors + 0.7 * root_colors[0]
    return strands.draw_strands(rng, shape, x + 1j * y, root_angles, root_colors, length, is_stiff)


def _sample_smooth_noise(
    rng: np.random.Generator, shape: Shape, cell_size: float
) -> Float[np.ndarray, "h w"]:
    """Returns noise with a standard deviation near 1 and features of `cell_size` pixels."""
    noise = backgrounds.sample_noise(rng, shape, tuple(int(size / cell_size) + 2 for size in shape))
    return 1.6 * ndimage.uniform_filter(noise, int(cell_size / 2) + 1)
