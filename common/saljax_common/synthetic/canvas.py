"""The transparent canvas on which synthetic objects are drawn, with its sampling methods."""

import functools
import string
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, ...]
"""RGB or RGBA values in [0, 255]."""
Points = Float[np.ndarray, "points 2"]
"""(x, y) coordinates in canvas units."""
ImageSampler = Callable[
    [np.random.Generator], tuple[UInt8[np.ndarray, "h w 3"], Bool[np.ndarray, "h w"]]
]
"""Returns a random dataset image and its mask, in which True is salient."""

PIXELS_PER_UNIT = 640
"""The length of one canvas unit in pixels, which is also the height of a canvas."""
TRANSPARENT = (0, 0, 0, 0)
_MIN_CONTRAST = 70
_FONT_NAMES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-BoldOblique", "DejaVuSansMono-Bold"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-BoldItalic", "STIXGeneralBol"),
    *("STIXGeneralBolIta", "STIXGeneralItalic", "cmb10", "cmss10", "cmtt10"),
)


class Canvas:
    """An RGBA image, one unit high and `width` units wide, with (0, 0) at the top left.

    Attributes:
        rng: The random number generator of the sample.
        background_color: The mean color of the background that the canvas is composited over.
        sample_image: The source of dataset images, for covers and cutouts.
        image: The pixels, which are initially transparent.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        background_color: Color,
        sample_image: ImageSampler,
        width: float = 1.0,
    ) -> None:
        self.rng, self.background_color, self.sample_image = rng, background_color, sample_image
        self.image = Image.new("RGBA", (round(width * PIXELS_PER_UNIT), PIXELS_PER_UNIT))
        self._image_draw = ImageDraw.Draw(self.image)

    def create_blank(self, width: float = 1.0) -> "Canvas":
        """Returns a transparent canvas, `width` units wide, for the same sample."""
        return Canvas(self.rng, self.background_color, self.sample_image, width)

    def sample_bernoulli(self, probability: float) -> bool:
        """Returns True with the given `probability`."""
        return bool(self.rng.random() < probability)

    def sample_choice[Option](self, options: Sequence[Option]) -> Option:
        """Returns a uniformly sampled element of `options`."""
        return options[int(self.rng.integers(len(options)))]

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Returns a log-uniformly sampled number between the positive bounds `low` and `high`."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sample_contrasting_color(self, base_color: Color | None = None) -> Color:
        """Returns an RGB color that contrasts with `base_color`, by default the background's."""
        while True:
            color = self.rng.uniform(0, 255, 3) * self.sample_choice([1, 1, 1, 0.5, 0.15])
            color = np.full(3, 255) if self.sample_bernoulli(0.1) else color
            if np.abs(color - (base_color or self.background_color)).max() >= _MIN_CONTRAST:
                return tuple(int(value) for value in color)

    def draw_line(self, points: ArrayLike, color: Color, width: float) -> None:
        """Draws a polyline through `points` in `color`, `width` units wide, with round caps."""
        pixel_points = np.asarray(points) * PIXELS_PER_UNIT
        pixel_width = max(1, round(width * PIXELS_PER_UNIT))
        self._image_draw.line(pixel_points.ravel().tolist(), color, pixel_width, "curve")
        for endpoint in pixel_points[[0, -1]].tolist():
            self._image_draw.circle(endpoint, (pixel_width - 1) / 2, color)

    def draw_polygon(
        self, points: Points, fill: Color | None, outline: Color | None = None, width: float = 0
    ) -> None:
        """Draws a closed polygon.

        Args:
            points: The vertices, as (x, y) in canvas units.
            fill: The interior's color, or None for no fill. `TRANSPARENT` erases the interior.
            outline: The outline's color, or None for no outline.
            width: The outline's width in canvas units.
        """
        if fill:
            self._image_draw.polygon((points * PIXELS_PER_UNIT).ravel().tolist(), fill)
        if outline:
            self.draw_line(np.vstack([points, points[:2]]), outline, width)

    def paste_image(self, image: Image.Image, box: Sequence[float], alignment: float = 0.5) -> None:
        """Scales an image to fit a box, preserving its aspect ratio, and composites it there.

        Args:
            image: An RGBA image.
            box: (left, top, right, bottom) in canvas units. The image is centered vertically.
            alignment: The horizontal position in the box, from 0 (left) to 1 (right).
        """
        left, top, right, bottom = (PIXELS_PER_UNIT * coordinate for coordinate in box)
        scale = min((right - left) / image.width, (bottom - top) / image.height)
        width, height = (max(1, round(size * scale)) for size in image.size)
        x, y = round(left + alignment * (right - left - width)), round((top + bottom - height) / 2)
        self.image.alpha_composite(image.resize((width, height), Image.Resampling.BILINEAR), (x, y))

    def render_random_text(self, color: Color, word_count: int = 1) -> Image.Image:
        """Returns a new RGBA image of `word_count` random words on one line, in RGB `color`."""
        font = _load_font(self.sample_choice(_FONT_NAMES))
        letters = list(string.ascii_lowercase + 3 * "aeiou")
        convert_case = self.sample_choice([str.upper, str.title, str.title, str.lower])
        words = [
            "".join(self.rng.choice(letters, self.rng.integers(2, 9))) for _ in range(word_count)
        ]
        text, stroke_width = convert_case(" ".join(words)), self.sample_choice([0, 0, 0, 2, 4])
        left, top, right, bottom = map(int, font.getbbox(text, stroke_width=stroke_width))
        image = Image.new("RGBA", (right - left, bottom - top), (*color, 0))
        ImageDraw.Draw(image).text((-left, -top), text, color, font, stroke_width=stroke_width)
        return image

    def crop_to_content(self) -> Image.Image:
        """Returns the RGBA image, cropped to the bounding box of its non-transparent pixels."""
        return self.image.crop(self.image.getbbox())


def make_superellipse(
    center: ArrayLike, radii: ArrayLike, exponent: float = 2.0, vertex_count: int = 64
) -> Points:
    """Computes the vertices of a superellipse.

    Args:
        center: (x, y), or one value for both.
        radii: The semi-axes, broadcastable to [vertex_count, 2].
        exponent: 2 gives an ellipse; larger values approach a rectangle.
        vertex_count: The number of vertices. A small value gives a regular polygon.

    Returns:
        (x, y) coordinates [vertex_count, 2], clockwise from the top.
    """
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    circle = np.stack([np.sin(angles), -np.cos(angles)], axis=1)
    unit_outline = np.sign(circle) * np.abs(circle) ** (2 / exponent)
    return np.asarray(center) + unit_outline * np.asarray(radii)


def make_rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    """Returns the corners [4, 2] of the box (`left`, `top`, `right`, `bottom`), clockwise."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


@functools.cache
def _load_font(name: str) -> ImageFont.FreeTypeFont:
    """Loads one of Matplotlib's bundled fonts, so that samples are equal on every machine."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), 120)
