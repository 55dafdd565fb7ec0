"""Anti-aliased patterns: print for an object's surface, and lines or text for its background."""

import numpy as np
from jaxtyping import Float
from PIL import Image

from saljax_common.synthetic.backgrounds import Shape
from saljax_common.synthetic.canvas import Canvas

Coverage = Float[np.ndarray, "h w"]
"""float32 in [0, 1]: the fraction of each pixel that the pattern covers."""


def draw_text_rows(canvas: Canvas, shape: Shape, height_range: tuple[float, float]) -> Coverage:
    """Fills an image with rows of random words, which may be vertical.

    Args:
        canvas: Supplies the random number generator and the fonts.
        shape: The height and width of the result.
        height_range: The range of a row's height, in pixels.
    """
    rng, is_vertical = canvas.rng, canvas.sample_bernoulli(0.25)
    page = Image.new("L", shape if is_vertical else shape[::-1])
    texts = [canvas.render_random_text((0, 0, 0), 2).getchannel("A") for _ in range(3)]
    top = int(rng.integers(-10, 10))
    while top < page.height:
        text, height = canvas.sample_choice(texts), round(canvas.sample_log_uniform(*height_range))
        text = text.resize((text.width * height // text.height, height), Image.Resampling.BILINEAR)
        for left in range(-int(rng.integers(text.width)), page.width, text.width + height // 2):
            page.paste(text, (left, top))
        top += round(height * rng.uniform(1.1, 2))
    return np.asarray(page.rotate(90 * is_vertical, expand=True), np.float32) / 255


def draw_stripes(
    rng: np.random.Generator, shape: Shape, angle: float, period: float, width: float
) -> Coverage:
    """Draws equally spaced stripes, which may converge in perspective or bend.

    Args:
        rng: The random number generator.
        shape: The height and width of the result.
        angle: The stripes' direction in radians; 0 is horizontal.
        period: The distance between the centers of two stripes, in pixels.
        width: A stripe's width in pixels.
    """
    y, x = np.indices(shape, np.float32)
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))
    across, along = y * cosine + x * sine, x * cosine - y * sine
    if rng.random() < 0.2:
        across += rng.uniform(2, 20) * np.sin(along / rng.uniform(40, 200))
    if rng.random() < 0.4:
        across /= 1 + rng.uniform(0, 0.5) * y / shape[0]
    distance = np.abs((across + rng.uniform(0, period)) % period - period / 2)
    return np.clip(width / 2 + 0.5 - distance, 0, min(width, 1))


def draw_print(canvas: Canvas, shape: Shape) -> Coverage:
    """Draws text, stripes, checks or dots of `shape`, with the random choices of `canvas`."""
    rng = canvas.rng
    if canvas.sample_bernoulli(0.6):
        return draw_text_rows(canvas, shape, (10, 130))
    angle = canvas.sample_choice([0, np.pi / 2, rng.uniform(0, np.pi)])
    period = canvas.sample_log_uniform(10, 110)
    first, second = (
        draw_stripes(rng, shape, angle + offset, period, period * rng.uniform(0.1, 0.5))
        for offset in (0, np.pi / 2)
    )
    return canvas.sample_choice([first, first, first, first * second, np.maximum(first, second)])


def draw_background_lines(canvas: Canvas, shape: Shape) -> Coverage:
    """Draws grout lines, boards, wires or lettering of `shape`, with the choices of `canvas`."""
    rng = canvas.rng
    if canvas.sample_bernoulli(0.25):
        return draw_text_rows(canvas, shape, canvas.sample_choice([(8, 24), (40, 220)]))
    angle = canvas.sample_choice([0, rng.normal(0, 0.2), rng.uniform(0, np.pi)])
    period, width = canvas.sample_log_uniform(22, 170), canvas.sample_log_uniform(0.8, 7)
    lines = draw_stripes(rng, shape, angle, period, width)
    if canvas.sample_bernoulli(0.7):
        angle += np.pi / 2 + canvas.sample_choice([0, rng.normal(0, 0.3)])
        crossing_lines = draw_stripes(rng, shape, angle, period * rng.uniform(0.7, 1.5), width)
        lines = np.maximum(lines, crossing_lines)
    return lines
