"""ICC color profile conversion. A corrupt profile, or one for another color mode, is ignored."""

import functools
import io
import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from PIL import Image

Color = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""

_SRGB_GAMMA = 2.2
_SRGB_PRIMARIES = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_PRIMARIES_BY_CODE = {  # BT.2020 and Display P3, by their ITU-T H.273 codes.
    9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts an image to sRGB.

    Args:
        image: An image in mode L, RGB or CMYK.
        profile: Its ICC profile, or None if it has none.

    Returns:
        An RGB image, which is `image` itself if no conversion is needed.
    """
    if profile and (transform := _build_transform(profile, image.mode)):
        srgb_image = transform.apply(image)
        srgb_image.info.clear()
        return srgb_image
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_color_from_srgb(color: Color, profile: bytes | None) -> Color:
    """Returns the sRGB `color` converted to the RGB ICC `profile`, where None means sRGB."""
    red, green, blue = convert_image_from_srgb(Image.new("RGB", (1, 1), color), profile).tobytes()
    return red, green, blue


def convert_image_from_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Returns the sRGB `image` converted to the RGB ICC `profile`, where None means sRGB."""
    transform = profile and _build_transform(profile, "RGB", from_srgb=True)
    return transform.apply(image) if transform else image


def infer_profile(info: Mapping[Any, Any], mode: str) -> bytes | None:
    """Builds an ICC profile for a file that embeds none, from its primaries or gamma.

    Args:
        info: The image's Pillow metadata, as `formats.read_header` leaves it.
        mode: The Pillow mode of the decoded pixels.

    Returns:
        The profile, or None if the metadata is consistent with sRGB.
    """
    primaries_code, gamma = info.get("primaries"), info.get("gamma")
    if primaries_code in _PRIMARIES_BY_CODE and mode == "RGB":
        return _build_profile(primaries_code, _SRGB_GAMMA, mode)
    if gamma and abs(1 / gamma - _SRGB_GAMMA) > 0.1 and not {"srgb", "primaries"} & info.keys():
        return _build_profile(1, 1 / gamma, mode)
    return None


def is_rgb_profile(profile: bytes | None) -> bool:
    """Returns whether the header of the ICC `profile` declares the RGB color space."""
    return profile is not None and profile[16:20] == b"RGB "


@functools.lru_cache(maxsize=8)
def _build_profile(primaries_code: int, gamma: float, mode: str) -> bytes:
    import imagecodecs

    chromaticities = _PRIMARIES_BY_CODE.get(primaries_code, _SRGB_PRIMARIES)
    primaries = [value for x, y in chromaticities for value in (x, y, 1)]
    options = {"primaries": primaries} if mode == "RGB" else {}
    space: Literal["rgb", "gray"] = "rgb" if mode == "RGB" else "gray"
    return imagecodecs.cms_profile(space, whitepoint=(0.3127, 0.329, 1), gamma=gamma, **options)


@functools.lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str, from_srgb: bool = False) -> Any:
    """Returns an ImageCms transform, or None if `profile` is unusable or is equivalent to sRGB."""
    from PIL import ImageCms

    try:
        embedded, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        source, target = (srgb, embedded) if from_srgb else (embedded, srgb)
        transform = ImageCms.buildTransform(source, target, mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":  # Many files embed sRGB itself, and need no conversion.
        colors = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
        if np.abs(np.asarray(transform.apply(Image.fromarray(colors)), int) - colors).max() <= 1:
            return None
    return transform
