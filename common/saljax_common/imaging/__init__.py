"""Finds, decodes, validates and resizes images and saliency maps."""

from saljax_common.imaging.decoding import ImageSource
from saljax_common.imaging.images import (
    MIN_VISIBLE_ALPHA,
    DownscaledImage,
    FullResolutionImage,
    read_downscaled,
    read_full_resolution,
    read_rgb,
)
from saljax_common.imaging.maps import quantize_map, to_float_map, to_uint8_map
from saljax_common.imaging.resizing import Box, downscale_image, resize_image, to_array
