"""Parses and validates the prompts of a correction: a box, and an image of strokes."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from saljax_common import hashing, imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import Box, ImageSource

BoxArgument = str | Sequence[float] | None

_MAX_STROKE_SIZE = 512
"""Strokes are stored with at most this height and width."""
_MAX_BLACK, _MIN_WHITE = 63, 192
_MAX_GRAY_DEVIATION = 12
_HINTS_FORMAT = "white (keep) and black (erase) strokes on a transparent or gray background"


class CorrectionError(PictureError, UsageError):
    """Reports that a box or hints do not fit an image. A batch job continues with other images."""


@dataclasses.dataclass(frozen=True)
class Hints:
    """Keep and erase strokes, whose `repr` identifies their content.

    Attributes:
        keep: True on the keep strokes, bool [h, w]. A large image is downscaled.
        erase: True on the erase strokes, in the same format.
        shape: The height and width of the hints image at full resolution.
        digest: A hash of `keep` and `erase`.
    """

    keep: Bool[np.ndarray, "h w"] = dataclasses.field(repr=False, compare=False)
    erase: Bool[np.ndarray, "h w"] = dataclasses.field(repr=False, compare=False)
    shape: tuple[int, int]
    digest: str


@dataclasses.dataclass(frozen=True)
class Correction:
    """The prompts for one image, in pixels after EXIF orientation.

    Attributes:
        box: The rectangle around the object to keep, if any.
        hints: The strokes, if any.
    """

    box: Box | None = None
    hints: Hints | None = None

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Checks that the prompts fit an image.

        Args:
            shape: The height and width of the upright image at full resolution.

        Raises:
            CorrectionError: If the box extends outside the image, or the hints have another size.
        """
        height, width = shape[:2]
        if self.box and (min(self.box) < 0 or self.box[2] > width or self.box[3] > height):
            raise CorrectionError(
                f"box {','.join(map(str, self.box))} extends outside the {width} x {height} image: "
                f"use LEFT,TOP,RIGHT,BOTTOM within 0,0,{width},{height}."
            )
        if self.hints and self.hints.shape != (height, width):
            is_transposed = self.hints.shape == (width, height)
            raise CorrectionError(
                f"hints must have the image's size, {width} x {height}"
                f"{' after its EXIF rotation' if is_transposed else ''}, "
                f"got {self.hints.shape[1]} x {self.hints.shape[0]}."
            )


def parse_correction(
    box: BoxArgument, hints: ImageSource | None, allow_paths: bool = True
) -> Correction | None:
    """Validates a box, and decodes a hints image.

    Args:
        box: `"LEFT,TOP,RIGHT,BOTTOM"` or four numbers, in pixels, or None. Right and bottom are
            exclusive, and fractional values are rounded.
        hints: An image in which white keeps, black erases and transparent is unknown, or None. In
            an opaque image, a uniform gray is unknown.
        allow_paths: Whether `hints` may name a file. If false, no file is accessed.

    Returns:
        The prompts, or None if both arguments are None.

    Raises:
        UsageError: If `box` is malformed or empty, or `hints` is undecodable or ambiguous.
    """
    if box is None and hints is None:
        return None
    if isinstance(hints, str | os.PathLike) and not allow_paths:
        raise UsageError("hints must be an image file's content, not a path.")
    return Correction(
        None if box is None else _parse_box(box), None if hints is None else _read_hints(hints)
    )


def _parse_box(box: Any) -> Box:
    is_vector = isinstance(box, tuple | list) or getattr(box, "ndim", 0) == 1
    text = ",".join(map(str, box)) if is_vector else str(box)
    fields = re.split(r"\s*,\s*|\s+", text.strip(" ()[]"))
    if len(fields) != 4 or not all(re.fullmatch(r"-?\d{1,9}(\.\d*)?", field) for field in fields):
        raise UsageError(
            f"box must be LEFT,TOP,RIGHT,BOTTOM in pixels, such as 40,20,300,400, got {box!r}."
        )
    values = list(map(float, fields))
    if max(values) <= 1 and any(value % 1 for value in values):
        raise UsageError(f"box must be in pixels, not fractions of the image's size, got {box!r}.")
    left, top, right, bottom = map(round, values)
    if right <= left or bottom <= top:
        raise UsageError(
            f"box is LEFT,TOP,RIGHT,BOTTOM, so RIGHT must exceed LEFT and BOTTOM must exceed TOP, "
            f"got {box!r}."
        )
    return left, top, right, bottom


def _read_hints(source: ImageSource) -> Hints:
    try:
        decoded = imaging.read_full_resolution(source)
    except PictureError as error:
        raise UsageError(f"Cannot decode the hints image: {error}") from error
    channels = [np.asarray(channel) for channel in decoded.image.split()]
    darkest, brightest = np.minimum.reduce(channels), np.maximum.reduce(channels)
    keep, erase = darkest >= _MIN_WHITE, brightest <= _MAX_BLACK
    if decoded.alpha is None:
        _check_gray_background(darkest, brightest, ~(keep | erase))
    else:
        alpha = np.asarray(decoded.alpha)
        is_painted = alpha > alpha.max() // 4  # A brush may be soft or translucent.
        keep, erase = keep & is_painted, erase & is_painted
        if np.count_nonzero(keep | erase) < 0.8 * np.count_nonzero(is_painted):
            raise UsageError(f"hints must be {_HINTS_FORMAT}, got other colors.")
    keep, erase = _downscale_strokes(keep), _downscale_strokes(erase)
    digest = hashing.hash_chunks([keep.tobytes(), erase.tobytes()])
    return Hints(keep, erase, decoded.image.size[::-1], digest)


def _check_gray_background(
    darkest: np.ndarray, brightest: np.ndarray, is_unknown: np.ndarray
) -> None:
    """Rejects opaque hints whose background cannot be distinguished from strokes.

    `darkest` and `brightest` are each pixel's minimum and maximum channel.
    """
    low, high = darkest[is_unknown], brightest[is_unknown]
    level = int(np.bincount(low, minlength=1).argmax())
    is_gray = (low >= level - _MAX_GRAY_DEVIATION) & (high <= level + _MAX_GRAY_DEVIATION)
    if np.count_nonzero(is_gray) <= 0.8 * is_gray.size or is_unknown.mean() < 0.01:
        raise UsageError(
            f"hints must be {_HINTS_FORMAT}, got an opaque image with another background: save "
            "only the layer with the strokes, as a PNG with transparency."
        )


def _downscale_strokes(strokes: Bool[np.ndarray, "height width"]) -> Bool[np.ndarray, "h w"]:
    """Downscales with max pooling, which preserves a stroke of any width."""
    for axis, size in enumerate(strokes.shape):
        output_size = min(size, _MAX_STROKE_SIZE)
        starts = np.arange(output_size) * size // output_size
        strokes = np.logical_or.reduceat(strokes, starts, axis)
    return strokes
