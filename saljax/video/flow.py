"""Dense optical flow by pyramidal Lucas-Kanade, weighted toward the foreground, and warping."""

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from saljax_common import imaging
from saljax_common.runtime.kernels import compile_kernel

LEVEL_COUNT, ITERATION_COUNT = 4, 2
WINDOW_SIZE = 13
_DAMPING = 2e-5
"""Keeps the coarser level's flow in a window without texture."""

Plane = Float[np.ndarray, "h w"]
Flow = Float[np.ndarray, "2 y x"]
"""The vertical and horizontal displacements, as float32 fractions of the height and width."""


def estimate_flow(previous: Plane, current: Plane, weights: Plane) -> Flow:
    """Estimates where each pixel of a frame was in the previous frame.

    Args:
        previous: The previous frame's luminance, float32 [h, w] in [0, 1].
        current: The current frame's, in the same format.
        weights: Positive float32 [h, w]. A pixel takes the motion of its heaviest neighbors, so
            high weights on an object extend its motion across its outline.

    Returns:
        The flow [2, h, w], such that `warp_plane(previous, flow)` approximates `current`.
    """
    pyramid = [(previous, current, weights)]
    for _ in range(LEVEL_COUNT - 1):
        shape = tuple(size // 2 for size in pyramid[-1][0].shape)
        pyramid.append(tuple(imaging.resize_image(plane, shape) for plane in pyramid[-1]))  # type: ignore[arg-type]
    flow = np.zeros((2, 1, 1), np.float32)
    for previous, current, weights in reversed(pyramid):
        flow = np.stack([imaging.resize_image(plane, current.shape) for plane in flow])
        sizes = np.array(current.shape, np.float32)[:, None, None]
        dy, dx = np.gradient(current)
        yy, xx, xy = blur_planes(weights * np.stack([dy * dy, dx * dx, dy * dx]), WINDOW_SIZE)
        damping = _DAMPING * blur_planes(weights, WINDOW_SIZE)
        yy, xx = yy + damping, xx + damping
        for _ in range(ITERATION_COUNT):
            v, u = flow * sizes
            target = weights * (dy * v + dx * u + current - warp_plane(previous, flow))
            sources = np.stack([dy * target, dx * target]) + _DAMPING * weights * (v, u)
            y, x = blur_planes(sources, WINDOW_SIZE)
            flow = np.stack([xx * y - xy * x, yy * x - xy * y]) / ((yy * xx - xy * xy) * sizes)
    return flow


def blur_planes(planes: np.ndarray, size: int) -> np.ndarray:
    """Returns the means of `planes` [..., h, w] over windows of `size` × `size` pixels."""
    return ndimage.uniform_filter(planes, size, axes=(-2, -1))


@compile_kernel
def warp_plane(plane: Plane, flow: Flow) -> Plane:
    """Samples float32 `plane` at positions displaced by `flow`, which may have a lower resolution.

    The interpolation is bilinear, and replicates the borders.
    """
    height, width = plane.shape
    y_scale, x_scale = flow.shape[1] / height, flow.shape[2] / width
    warped = np.empty((height, width), np.float32)
    for row in range(height):
        for column in range(width):
            y, x = int((row + 0.5) * y_scale), int((column + 0.5) * x_scale)
            source_y = min(max(row + flow[0, y, x] * height, 0.0), height - 1.0)
            source_x = min(max(column + flow[1, y, x] * width, 0.0), width - 1.0)
            top, left = int(source_y), int(source_x)
            bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
            upper = plane[top, left] + (source_x - left) * (plane[top, right] - plane[top, left])
            lower = plane[bottom, left] + (source_x - left) * (
                plane[bottom, right] - plane[bottom, left]
            )
            warped[row, column] = upper + (source_y - top) * (lower - upper)
    return warped
