"""Parses and validates the rendering options."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor

from saljax.corrections.prompts import BoxArgument, Correction, parse_correction
from saljax_common import hashing, imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import ImageSource, color_profiles, decoding

DEFAULT_THRESHOLD = 0.5
BLUR, LARGEST = "blur", "largest"

BackgroundArgument = ImageSource | Sequence[int] | None
PairArgument = str | Sequence[int] | None


class Canvas(NamedTuple):
    """An output size or aspect ratio.

    Attributes:
        width: The width in pixels, or the first term of the aspect ratio.
        height: The height in pixels, or the second term of the aspect ratio.
        is_exact: True for a size in pixels, and False for an aspect ratio.
    """

    width: float
    height: float
    is_exact: bool


@dataclasses.dataclass(frozen=True)
class BackgroundImage:
    """A background image whose `repr` identifies its content.

    Attributes:
        image: The decoded image, in sRGB without alpha.
        digest: Its size and a hash of its pixels.
    """

    image: Image.Image = dataclasses.field(repr=False)
    digest: str


@dataclasses.dataclass(frozen=True)
class Style:
    """The options of `saljax.cutout`, as normalized by `make_style`.

    Attributes:
        background: An sRGB color, an image, `BLUR`, or None for transparency.
        threshold: The map value in (0, 1) at which to place a hard edge, or None for a soft edge.
        crop: Whether to crop to the object's bounding box.
        margin: The margin around the object: pixels, or a percentage such as `"10%"`.
        canvas: The output's size or aspect ratio, if any.
        keep: The pixel `(x, y)` of the object to keep, `LARGEST`, or None for all objects.
        correction: The box and the strokes that select the object, if any.
    """

    background: color_profiles.Color | BackgroundImage | str | None = None
    threshold: float | None = None
    crop: bool = False
    margin: int | str = 0
    canvas: Canvas | None = None
    keep: tuple[int, int] | str | None = None
    correction: Correction | None = None


def make_style(
    background: BackgroundArgument = None,
    threshold: float | None = None,
    crop: bool = False,
    margin: int | str = 0,
    canvas: PairArgument = None,
    keep: PairArgument = None,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
    *,
    allow_paths: bool = True,
) -> Style:
    """Validates and normalizes the options of `saljax.cutout`, and decodes a background image.

    Args:
        background: A color, `"blur"`, an image, or None.
        threshold: A map value in (0, 1), or None.
        crop: Whether to crop to the object's bounding box.
        margin: Pixels, or a percentage such as `"10%"`.
        canvas: A size such as `"800x600"` or `(800, 600)`, an aspect ratio such as `"4:3"`, or
            None.
        keep: `"largest"`, a pixel such as `"120,80"` or `(120, 80)`, or None.
        box: A rectangle such as `"40,20,300,400"` or `(40, 20, 300, 400)`, or None.
        hints: An image of keep and erase strokes, or None.
        allow_paths: Whether a string may name an image file. If false, no file is accessed.

    Returns:
        The normalized options.

    Raises:
        UsageError: If an option is invalid or conflicts with another, or if the background image
            or `hints` cannot be decoded.
    """
    quantize_threshold(threshold)  # Validates the threshold.
    margin, parsed_canvas = _parse_margin(margin), _parse_canvas(canvas)
    if margin and not (crop or parsed_canvas):
        raise UsageError(f"margin={margin} has no effect on its own: set canvas or crop too.")
    if (
        parsed_canvas
        and parsed_canvas.is_exact
        and isinstance(margin, int)
        and 2 * margin >= min(parsed_canvas[:2])
    ):
        raise UsageError(f"margin={margin} fills the whole canvas of {canvas}: reduce margin.")
    parsed_background = _parse_background(background, allow_paths)
    selection = _parse_keep(keep), parse_correction(box, hints, allow_paths)
    return Style(parsed_background, threshold, crop, margin, parsed_canvas, *selection)


def quantize_threshold(threshold: float | None) -> int:
    """Converts a threshold to the minimum 8-bit map value of an object pixel.

    Args:
        threshold: A map value in (0, 1), or None for `DEFAULT_THRESHOLD`.

    Returns:
        An integer from 1 to 255.

    Raises:
        UsageError: If `threshold` is not a number in (0, 1).
    """
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 < threshold < 1):
        raise UsageError(f"threshold must be between 0 and 1, such as 0.5, got {threshold!r}.")
    return math.ceil(255 * (threshold or DEFAULT_THRESHOLD))


def _parse_margin(margin: int | str) -> int | str:
    match = re.fullmatch(r"(\d{1,9})(?:px)?|\d{0,9}\.?\d{1,9}%", _normalize_text(margin, ","))
    if not match:
        raise UsageError(
            f"margin must be an integer pixel count or a percentage such as 10%, got {margin!r}."
        )
    return int(match[1]) if match[1] else match[0]


def _parse_canvas(canvas: PairArgument) -> Canvas | None:
    if canvas is None:
        return None
    text, number_pattern = _normalize_text(canvas, "x"), r"(\d{1,6}(?:\.\d+)?)"
    size_match = re.fullmatch(r"(\d{1,6})[x×*,](\d{1,6})(?:px)?", text)
    match = size_match or re.fullmatch(f"{number_pattern}[:/]{number_pattern}", text)
    width, height = map(float, match.groups()) if match else (0, 0)
    if not width or not height or not 0.01 <= width / height <= 100:
        raise UsageError(
            f"canvas must be a size such as 800x600 or an aspect ratio such as 4:3, got {canvas!r}."
        )
    if size_match and width * height > decoding.MAX_PIXELS:
        raise UsageError(
            f"canvas must have at most {decoding.MAX_PIXELS // 10**6} megapixels, got {canvas!r}."
        )
    return Canvas(width, height, is_exact=bool(size_match))


def _parse_keep(keep: PairArgument) -> tuple[int, int] | str | None:
    if keep is None:
        return None
    text = _normalize_text(keep, ",")
    if match := re.fullmatch(r"(\d{1,9}),(\d{1,9})", text):
        return int(match[1]), int(match[2])
    if text != LARGEST:
        raise UsageError(f"keep must be {LARGEST} or a pixel such as 120,80, got {keep!r}.")
    return LARGEST


def _parse_background(
    background: Any, allow_paths: bool
) -> color_profiles.Color | BackgroundImage | str | None:
    is_string = isinstance(background, str)
    is_vector = isinstance(background, tuple | list | np.ndarray) and np.ndim(background) == 1
    if background is None or (is_string and background.lower() in ("none", "transparent")):
        return None
    if is_string and background.lower() == BLUR:
        return BLUR
    if (is_string or is_vector) and (color := _parse_color(_normalize_text(background, ","))):
        return color
    if is_vector or (is_string and not (allow_paths and os.path.isfile(background))):
        raise UsageError(
            "background must be an opaque color (such as white, #00b140 or 0,177,64), blur or an "
            f"image, got {background!r}."
        )
    try:
        image = imaging.read_full_resolution(background).flatten_alpha()
    except PictureError as error:
        raise UsageError(f"Cannot decode the background image: {error}") from error
    return BackgroundImage(image, f"{image.size} {hashing.hash_bytes(image.tobytes())}")


def _parse_color(text: str) -> color_profiles.Color | None:
    """Returns the opaque color that `text` denotes, or None if it denotes none."""
    if re.fullmatch(r"[0-9a-f]{6}", text):  # The # is optional: it starts a comment in a shell.
        text = f"#{text}"
    elif text[:1].isdigit():
        text = f"rgba({text})" if text.count(",") == 3 else f"rgb({text})"
    try:
        red, green, blue, *alpha = ImageColor.getrgb(text)
    except ValueError:
        return None
    return (red, green, blue) if max(red, green, blue) <= 255 and alpha in ([], [255]) else None


def _normalize_text(value: Any, separator: str) -> str:
    """Returns `value` in lowercase, without spaces or enclosing brackets.

    The items of a sequence, and numbers with only spaces between them, are joined with `separator`.
    """
    text = separator.join(map(str, value)) if np.ndim(value) == 1 else str(value)
    text = re.sub(r"(?<=\d)\s+(?=\d)", separator, text.lower())
    return re.sub(r"^[(\[](.*)[)\]]$", r"\1", "".join(text.split()))
