"""Whole-image samples: a small object in a large, dim scene, and the pages of screenshots."""

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from saljax_common import imaging
from saljax_common.synthetic import backgrounds
from saljax_common.synthetic.backgrounds import Background, Shape
from saljax_common.synthetic.canvas import Canvas, ImageSampler, make_rectangle


def draw_distant_object(
    rng: np.random.Generator, shape: Shape, sample_image: ImageSampler
) -> tuple[UInt8[np.ndarray, "h w 3"], UInt8[np.ndarray, "h w"]]:
    """Shrinks a dataset image, extends its background to `shape`, and usually darkens the result.

    The object keeps its real surroundings, so that no compositing seam marks its outline.

    Args:
        rng: The random number generator.
        shape: The height and width of the result.
        sample_image: The source of dataset images.

    Returns:
        The image, and its alpha, in which 255 is salient.
    """
    rgb, mask = sample_image(rng)
    scene = backgrounds.sample_image_background(rng, shape, lambda _: (rgb, mask))
    if scene is None:
        scene = backgrounds.draw_textured_background(rng, shape, sample_image)
    scale = rng.uniform(0.3, 0.7) * min(shape) / max(mask.shape)
    height, width = (max(1, round(scale * size)) for size in mask.shape)
    top, left = ((np.array(shape) - (height, width)) * rng.uniform(0.1, 0.9, 2)).astype(int)
    window = np.s_[top : top + height, left : left + width]
    alpha = np.zeros(shape, np.uint8)
    alpha[window] = imaging.resize_image(mask * np.uint8(255), (height, width))
    y_ramp, x_ramp = (np.sin(np.linspace(0, np.pi, size)) * 2.5 for size in (height, width))
    weight = np.maximum(np.minimum.outer(y_ramp, x_ramp).clip(0, 1), alpha[window] / 255)
    scene = scene.copy()
    scene[window] += weight[..., None] * (imaging.resize_image(rgb, weight.shape) - scene[window])
    if rng.random() < 0.75:
        lighting = np.exp(0.5 * backgrounds.sample_noise(rng, shape, (3, 3))) * rng.uniform(
            0.2, 0.6
        )
        lighting *= 1 - rng.uniform(0, 0.6) * alpha / 255
        scene = 255 * (scene / 255) ** rng.uniform(1, 1.3) * lighting[..., None]
    return scene.clip(0, 255).round().astype(np.uint8), alpha


def draw_page(canvas: Canvas, background: Background) -> Background:
    """Draws a user interface of toolbars, a sidebar and small text over a background.

    Args:
        canvas: The sample's context. Its pixels are unchanged.
        background: A float32 image in [0, 255].

    Returns:
        A float32 image of the same shape and range.
    """
    rng, canvas = canvas.rng, canvas.create_blank()
    text_color, line_height = canvas.sample_contrasting_color(), rng.uniform(0.012, 0.025)
    panels = [(0.0, 0.0, 1.0, rng.uniform(0.03, 0.1)), (0.0, 0.0, rng.uniform(0.06, 0.2), 1.0)]
    for panel in [*panels, (0.0, rng.uniform(0.9, 0.96), 1.0, 1.0)]:
        if canvas.sample_bernoulli(0.6):
            shade = np.clip(np.add(canvas.background_color, rng.normal(0, 25)), 0, 255)
            fill = canvas.sample_choice([tuple(shade.astype(int).tolist())] * 2 + [text_color])
            canvas.draw_polygon(make_rectangle(*panel), fill)
    lines = [canvas.render_random_text(text_color, int(rng.integers(1, 7))) for _ in range(4)]
    for left in (0.02, *rng.uniform(0.15, 0.8, rng.integers(3))):
        for top in np.arange(0.01, 0.96, line_height * rng.uniform(1.6, 4)):
            if canvas.sample_bernoulli(0.6):
                box = (left, top, 0.98, top + line_height)
                canvas.paste_image(canvas.sample_choice(lines), box, 0.0)
    image = Image.fromarray(background.round().astype(np.uint8))
    interface = canvas.image.resize(image.size, Image.Resampling.BILINEAR)
    image.paste(interface, mask=interface)
    return np.asarray(image, np.float32)
