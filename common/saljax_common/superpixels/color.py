"""sRGB to CIE Lab (D65): exact for a few colors, and by lookup table for whole images."""

import numpy as np
from jaxtyping import Float, Real, UInt8

from saljax_common.errors import UsageError
from saljax_common.runtime.kernels import compile_kernel

# Linear sRGB to XYZ, as fractions of the white point.
RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
) / np.array([[0.95047], [1.0], [1.08883]])
CUBE_ROOT_STEPS = 16384


def _linearize_srgb(srgb: np.ndarray) -> np.ndarray:
    normalized = srgb / 255
    return np.where(normalized > 0.04045, ((normalized + 0.055) / 1.055) ** 2.4, normalized / 12.92)


def _apply_cube_root(xyz: np.ndarray) -> np.ndarray:
    """Applies Lab's nonlinearity: a cube root with a linear segment near 0."""
    return np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)


# Entry [channel, pixel value] is the contribution to X, Y and Z, as a fixed-point index into
# CUBE_ROOT_TABLE with 8 fractional bits.
XYZ_TABLE = np.rint(
    RGB_TO_XYZ.T[:, None, :] * _linearize_srgb(np.arange(256.0))[:, None] * CUBE_ROOT_STEPS * 256
).astype(np.uint32)
CUBE_ROOT_TABLE = _apply_cube_root((np.arange(CUBE_ROOT_STEPS + 1) + 0.5) / CUBE_ROOT_STEPS).astype(
    np.float32
)


def check_rgb(rgb: UInt8[np.ndarray, "h w 3"]) -> UInt8[np.ndarray, "h w 3"]:
    """Validates an RGB image.

    Args:
        rgb: Any array-like.

    Returns:
        `rgb` as a NumPy array.

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3] with at least one pixel.
    """
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise UsageError(
            f"rgb must be a uint8 RGB array [H, W, 3] with at least one pixel, "
            f"got {rgb.dtype} {list(rgb.shape)}."
        )
    return rgb


def to_lab(rgb: Real[np.ndarray, "*shape 3"]) -> Float[np.ndarray, "*shape 3"]:
    """Converts sRGB colors to CIE Lab (D65).

    Args:
        rgb: Integers or floats [..., 3]. Values are clipped to [0, 255].

    Returns:
        float32 [..., 3], with L in [0, 100].

    Raises:
        UsageError: If `rgb` is not a numeric array [..., 3].
    """
    rgb = np.asarray(rgb)
    if rgb.shape[-1:] != (3,) or rgb.dtype.kind not in "uif":
        raise UsageError(
            f"rgb must be a numeric RGB array [..., 3], got {rgb.dtype} {list(rgb.shape)}."
        )
    linear_rgb = _linearize_srgb(rgb.clip(0, 255).astype(np.float64))
    x, y, z = _apply_cube_root(np.einsum("ij,...j->i...", RGB_TO_XYZ, linear_rgb))
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=-1).astype(np.float32)


def lab_planes(rgb: UInt8[np.ndarray, "h w 3"], smooth: bool = False) -> Float[np.ndarray, "3 h w"]:
    """Converts an image to planar Lab by table lookup, within 0.3 of `to_lab`.

    Args:
        rgb: The image, uint8 [H, W, 3].
        smooth: Whether to blur the planes with the binomial filter 1 4 6 4 1 (σ = 1 pixel).

    Returns:
        The L, a and b planes, float32 [3, H, W].

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3].
    """
    rgb = np.require(check_rgb(rgb), requirements=["C", "W"])
    planes = np.empty((3, *rgb.shape[:2]), np.float32)
    _look_up_lab(rgb.reshape(-1), XYZ_TABLE, CUBE_ROOT_TABLE, planes.reshape(3, -1))
    if not smooth:
        return planes
    blurred = np.empty_like(planes)
    _blur_planes(planes, np.empty(planes.shape[2] + 4, np.float32), blurred)
    return blurred


@compile_kernel
def _look_up_lab(
    rgb: np.ndarray, xyz_table: np.ndarray, root_table: np.ndarray, planes: np.ndarray
) -> None:
    """Writes the Lab values of the flattened image `rgb` to `planes` [3, pixels]."""
    for i in range(planes.shape[1]):
        r, g, b = rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2]
        x = root_table[(xyz_table[0, r, 0] + xyz_table[1, g, 0] + xyz_table[2, b, 0]) >> 8]
        y = root_table[(xyz_table[0, r, 1] + xyz_table[1, g, 1] + xyz_table[2, b, 1]) >> 8]
        z = root_table[(xyz_table[0, r, 2] + xyz_table[1, g, 2] + xyz_table[2, b, 2]) >> 8]
        planes[0, i] = np.float32(116) * y - np.float32(16)
        planes[1, i] = np.float32(500) * (x - y)
        planes[2, i] = np.float32(200) * (y - z)


@compile_kernel
def _blur_planes(planes: np.ndarray, padded_row: np.ndarray, blurred: np.ndarray) -> None:
    """Writes the separable binomial blur to `blurred`. `padded_row` is a buffer [width + 4]."""
    channel_count, height, width = planes.shape
    inner_weight, center_weight, scale = np.float32(4), np.float32(6), np.float32(1 / 256)
    for channel in range(channel_count):
        for y in range(height):
            outer_top, inner_top = max(y - 2, 0), max(y - 1, 0)
            inner_bottom, outer_bottom = min(y + 1, height - 1), min(y + 2, height - 1)
            for x in range(width):
                outer = planes[channel, outer_top, x] + planes[channel, outer_bottom, x]
                inner = planes[channel, inner_top, x] + planes[channel, inner_bottom, x]
                center = planes[channel, y, x]
                padded_row[x + 2] = outer + inner_weight * inner + center_weight * center
            padded_row[0] = padded_row[1] = padded_row[2]
            padded_row[width + 3] = padded_row[width + 2] = padded_row[width + 1]
            for x in range(width):
                outer = padded_row[x] + padded_row[x + 4]
                inner = padded_row[x + 1] + padded_row[x + 3]
                total = outer + inner_weight * inner + center_weight * padded_row[x + 2]
                blurred[channel, y, x] = total * scale
