"""The outputs of `saljax predict` as arrays, for one image."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, UInt8

from saljax.corrections.prompts import BoxArgument
from saljax.loading import load
from saljax.rendering import drawing, objects
from saljax.rendering.style import (
    DEFAULT_THRESHOLD,
    BackgroundArgument,
    PairArgument,
    Style,
    make_style,
)
from saljax_common import imaging
from saljax_common.imaging import FullResolutionImage, ImageSource, decoding
from saljax_common.inference.model import Model, Saliency

SaliencyMap = Float[np.ndarray, "h w"] | UInt8[np.ndarray, "h w"]

_load_default_model = functools.cache(load)


def cutout(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    background: BackgroundArgument = None,
    threshold: float | None = None,
    crop: bool = False,
    margin: int | str = 0,
    canvas: PairArgument = None,
    keep: PairArgument = None,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> UInt8[np.ndarray, "height width channels"]:
    """Extracts the salient object at the image's full resolution, with alpha matting.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model that predicts it, or None for the default model. A map
            is [h, w] at any resolution, as floats in [0, 1], bool or uint8; high values are
            salient. With a model or None, the result equals the output of `saljax predict`,
            including crop refinement.
        background: The new background: a color (a name, `"#rrggbb"` or `(r, g, b)`), `"blur"` for
            the image's own background blurred, or another image. None keeps it transparent.
        threshold: The map value in (0, 1) at which to place a hard edge. None gives a soft edge.
        crop: Whether to crop the result to the object's bounding box.
        margin: The margin around the object, with `crop` or `canvas`: pixels, or a percentage of
            the object's longer side such as `"10%"`. With `crop`, it is clipped to the image.
        canvas: Centers the object on a canvas. A size such as `"800x600"` or `(800, 600)` scales
            the object to fit; an aspect ratio such as `"4:3"` keeps its scale.
        keep: Selects one object: `"largest"`, or the object at the pixel `(x, y)`.
        box: Selects the object in a rectangle, as in `correct`.
        hints: An image of keep and erase strokes, as in `correct`.

    Returns:
        uint8 [height, width, 4] in sRGB with straight alpha, or [height, width, 3] if there is a
        `background`.

    Raises:
        UsageError: If `saliency` or an option is invalid.
        PictureError: If `image` cannot be decoded, or the canvas would exceed the pixel limit.

    Examples:
        >>> import saljax
        >>> saljax.cutout("cat.jpg", canvas="200x200", margin="5%").shape
        (200, 200, 4)
    """
    style = make_style(background, threshold, crop, margin, canvas, keep, box, hints)
    source, selected_map = _load_image_and_map(image, saliency, style)
    result, _ = drawing.draw_cutout(source, selected_map, style, _resolve_model(saliency))
    return imaging.to_array(result)


def refine(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> Float[np.ndarray, "height width"]:
    """Computes the alpha matte of `cutout`: the map, aligned with the image's edges.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model, or None for the default model, as in `cutout`.
        box: Selects the object in a rectangle, as in `correct`.
        hints: An image of keep and erase strokes, as in `correct`.

    Returns:
        float32 [height, width] in [0, 1] at the image's size; 1 is foreground.

    Raises:
        UsageError: If `saliency` or an option is invalid.
        PictureError: If `image` cannot be decoded.

    Examples:
        >>> import saljax
        >>> saljax.refine("cat.jpg", saljax.load("rbd")("cat.jpg")).shape
        (300, 451)
    """
    return cutout(image, saliency, box=box, hints=hints)[..., 3] / np.float32(255)


def correct(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> Float[np.ndarray, "height width"]:
    """Computes the map of the object that a box or strokes select.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model, or None for the default model, as in `cutout`.
        box: `(left, top, right, bottom)` around the object, in pixels after EXIF orientation.
        hints: An image of the same size as `image`, with rough strokes: white keeps, black erases,
            and transparent is unknown.

    Returns:
        float32 [height, width] in [0, 1] at the image's size; 1 is salient. `mask` binarizes it.

    Raises:
        UsageError: If `saliency` is invalid, `box` extends outside the image, or `hints` has
            another size.
        PictureError: If `image` cannot be decoded.
    """
    source, saliency = _load_image_and_map(image, saliency, make_style(box=box, hints=hints))
    return np.clip(imaging.resize_image(saliency, source.image.size[::-1]), 0, 1)


def mask(saliency: SaliencyMap, threshold: float = DEFAULT_THRESHOLD) -> Bool[np.ndarray, "h w"]:
    """Binarizes a map, after quantizing it to 8 bits as its output file would be.

    Args:
        saliency: A map [h, w], as floats in [0, 1], bool or uint8; high values are salient.
        threshold: The minimum map value of an object pixel, in (0, 1).

    Returns:
        bool [h, w]; True is salient.

    Raises:
        UsageError: If `saliency` is not a valid map, or `threshold` is not in (0, 1).

    Examples:
        >>> import saljax
        >>> saljax.mask([[0.2, 0.7]]).tolist()
        [[False, True]]
    """
    saliency = imaging.to_float_map(saliency)
    return np.asarray(drawing.draw_mask(saliency, saliency.shape, threshold)) > 0


def overlay(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    threshold: float | None = None,
    keep: PairArgument = None,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> UInt8[np.ndarray, "height width 3"]:
    """Tints an image in proportion to its saliency map.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model, or None for the default model, as in `cutout`.
        threshold: If given, tints uniformly where the map is at least this value, in (0, 1).
        keep: Selects one object: `"largest"`, or the object at the pixel `(x, y)`.
        box: Selects the object in a rectangle, as in `correct`.
        hints: An image of keep and erase strokes, as in `correct`.

    Returns:
        uint8 [height, width, 3] in sRGB, at the image's size.

    Raises:
        UsageError: If `saliency` or an option is invalid.
        PictureError: If `image` cannot be decoded.

    Examples:
        >>> import saljax
        >>> saljax.overlay("cat.jpg").shape
        (300, 451, 3)
    """
    style = make_style(threshold=threshold, keep=keep, box=box, hints=hints)
    source, saliency = _load_image_and_map(image, saliency, style)
    return imaging.to_array(drawing.draw_overlay(source, saliency, threshold))


def thumbnail(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    canvas: PairArgument = None,
    keep: PairArgument = None,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> UInt8[np.ndarray, "height width 3"]:
    """Crops an image to the largest window of an aspect ratio, placed to cover the most saliency.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model, or None for the default model, as in `cutout`.
        canvas: The output size, such as `"64x64"` or `(64, 64)`, or an aspect ratio such as
            `"4:3"`. None gives a square at the image's scale.
        keep: Selects one object: `"largest"`, or the object at the pixel `(x, y)`.
        box: Selects the object in a rectangle, as in `correct`.
        hints: An image of keep and erase strokes, as in `correct`.

    Returns:
        uint8 [height, width, 3] in sRGB.

    Raises:
        UsageError: If `saliency` or an option is invalid.
        PictureError: If `image` cannot be decoded.

    Examples:
        >>> import saljax
        >>> saljax.thumbnail("cat.jpg", canvas="64x64").shape
        (64, 64, 3)
    """
    style = make_style(canvas=canvas, keep=keep, box=box, hints=hints)
    source, saliency = _load_image_and_map(image, saliency, style)
    return imaging.to_array(drawing.draw_thumbnail(source, saliency, style.canvas))


def boxes(
    image: ImageSource,
    saliency: SaliencyMap | Model | None = None,
    *,
    threshold: float | None = None,
    keep: PairArgument = None,
    box: BoxArgument = None,
    hints: ImageSource | None = None,
) -> dict[str, Any]:
    """Finds the bounding box of each salient object in an image.

    Args:
        image: A path, a file's bytes, an open file, a PIL image or an array.
        saliency: The image's map, a model, or None for the default model, as in `cutout`.
        threshold: The minimum map value of an object pixel, in (0, 1). None means 0.5.
        keep: Selects one object: `"largest"`, or the object at the pixel `(x, y)`.
        box: Selects the object in a rectangle, as in `correct`.
        hints: An image of keep and erase strokes, as in `correct`.

    Returns:
        `{"width", "height", "objects": [{"box", "area", "score"}]}`, with the largest object
        first. A box is `[left, top, right, bottom]` in pixels after EXIF orientation, with right
        and bottom exclusive. A score is the mean map value within the object, in [0, 1].

    Raises:
        UsageError: If `saliency` or an option is invalid.
        PictureError: If `image` cannot be decoded.

    Examples:
        >>> import saljax
        >>> sorted(saljax.boxes("cat.jpg")["objects"][0])
        ['area', 'box', 'score']
    """
    style = make_style(threshold=threshold, keep=keep, box=box, hints=hints)
    source, saliency = _load_image_and_map(image, saliency, style)
    return objects.find_boxes(saliency, source.image.size[::-1], threshold)


def _resolve_model(saliency: SaliencyMap | Model | None) -> Model | None:
    """Returns the model that the argument `saliency` selects, or None if it is a map."""
    if saliency is None:
        return _load_default_model()
    return saliency if isinstance(saliency, Model) else None


def _load_image_and_map(
    image: ImageSource, saliency: SaliencyMap | Model | None, style: Style
) -> tuple[FullResolutionImage, Saliency]:
    """Returns the decoded image, and its float32 map restricted to the object `style` selects."""
    image, model = decoding.buffer_source(image), _resolve_model(saliency)
    source = imaging.read_full_resolution(image)
    if not (model or style.correction):
        shape = source.image.size[::-1]
        return source, objects.select_object(imaging.to_float_map(saliency), shape, style)
    downscaled = imaging.read_downscaled(image)
    values = model.compute_corrected_state(downscaled)["saliency"] if model else saliency
    return source, objects.apply_selection(imaging.to_float_map(values), downscaled, style, model)
