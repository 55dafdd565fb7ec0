"""The background of a cutout: a color, another image, or the blurred original background."""

import numpy as np
from PIL import Image, ImageOps

from saljax.rendering.framing import Frame
from saljax.rendering.style import BackgroundImage
from saljax_common import imaging
from saljax_common.imaging import FullResolutionImage, color_profiles

_BLUR_RESOLUTION, _BLUR_SIGMA = 384, 6.0


def draw_background(
    background: color_profiles.Color | BackgroundImage | str,
    source: FullResolutionImage,
    alpha: Image.Image,
    frame: Frame,
) -> Image.Image:
    """Renders the background of a cutout.

    Args:
        background: An sRGB color, an image to scale and crop to the frame, or `"blur"`.
        source: The image from which the object was extracted.
        alpha: The object's alpha, in mode "L" at the size of `source`; 255 is foreground.
        frame: The cutout's frame.

    Returns:
        An RGB image of the frame's size, in the color profile of `source`.
    """
    if isinstance(background, BackgroundImage):
        fitted_image = ImageOps.fit(background.image, frame.size, Image.Resampling.LANCZOS)
        return color_profiles.convert_image_from_srgb(fitted_image, source.profile)
    if isinstance(background, str):
        return _blur_background(source.flatten_alpha(), alpha, frame)
    color = color_profiles.convert_color_from_srgb(background, source.profile)
    return Image.new("RGB", frame.size, color)


def _blur_background(image: Image.Image, alpha: Image.Image, frame: Frame) -> Image.Image:
    """Blurs `image` with almost no weight on the object, which would otherwise cause a halo.

    Where `frame` extends past the image, the image is reflected.
    """
    from scipy import ndimage

    scale = _BLUR_RESOLUTION / max(image.size)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    rgb = np.asarray(image.resize(size, Image.Resampling.BOX), float)
    downscaled_alpha = np.asarray(alpha.resize(size, Image.Resampling.BOX), float)
    weight = (1 - downscaled_alpha[..., None] / 255) ** 8 + 1e-4
    rgb = ndimage.gaussian_filter(rgb * weight, (_BLUR_SIGMA, _BLUR_SIGMA, 0))
    rgb /= ndimage.gaussian_filter(weight, (_BLUR_SIGMA, _BLUR_SIGMA, 0))

    left, top, right, bottom = frame.get_source_window()
    fractions = (np.arange(_BLUR_RESOLUTION) + 0.5) / _BLUR_RESOLUTION
    rows = (top + fractions * (bottom - top)) * size[1] / image.height - 0.5
    columns = (left + fractions * (right - left)) * size[0] / image.width - 0.5
    grid = np.meshgrid(rows, columns, indexing="ij")
    channels = [
        ndimage.map_coordinates(channel, grid, order=1, mode="reflect")
        for channel in np.moveaxis(rgb, -1, 0)
    ]
    pixels = np.rint(np.dstack(channels)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(imaging.resize_image(pixels, frame.size[::-1]))
