"""Metrics of one image in JAX, for use under `jit`, `vmap`, `pmap` and `grad`.

Unlike the host metrics, these do not normalize, round or resize the map.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from saljax_common.datasets.encodings import SALIENT_THRESHOLD
from saljax_common.errors import UsageError
from saljax_common.imaging.maps import RANGE_TOLERANCE
from saljax_common.metrics import formulas
from saljax_common.metrics.formulas import Moments, safe_divide

Array2D = Shaped[ArrayLike, "height width"]
Scalar = Float[Array, ""]

_THRESHOLD_FACTOR = 1 - 1e-6
"""Lets a value pass a threshold that it equals up to float32 rounding."""


def _jit_with_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Returns `jax.jit(function)`, typed so that type checkers keep the signature."""
    return cast(Function, jax.jit(function))


@_jit_with_signature
def mae(saliency: Array2D, mask: Array2D, valid: Array2D | None = None) -> Scalar:
    """Computes the mean absolute error, which is differentiable with respect to `saliency`.

    Args:
        saliency: [H, W] floats in [0, 1], or uint8. High values are salient.
        mask: The ground truth, [H, W]: bool, 0 and 1, or pixel values up to 255. Soft values are
            thresholded at the midpoint.
        valid: [H, W], True on the pixels to include, so that images can be padded to one size.
            Defaults to all pixels.

    Returns:
        A float scalar in [0, 1]. Lower is better.

    Raises:
        UsageError: If the arrays do not have one non-empty shape [H, W].

    >>> import jax.numpy as jnp
    >>> from saljax import metrics
    >>> float(metrics.mae(jnp.full((4, 4), 0.25), jnp.eye(4)))
    0.375
    """
    return _compute_mae(*_prepare_inputs(saliency, mask, valid))


@_jit_with_signature
def f_measure(
    saliency: Array2D,
    mask: Array2D,
    valid: Array2D | None = None,
    threshold: ArrayLike | None = None,
) -> Scalar:
    """Computes the F-measure (β² = 0.3) of `saliency >= threshold`.

    Args:
        saliency: The map [H, W], as in `mae`.
        mask: The ground truth [H, W], as in `mae`.
        valid: [H, W], True on the pixels to include. Defaults to all pixels.
        threshold: A scalar in [0, 1]. Defaults to twice the map's mean, capped at 1.

    Returns:
        A float scalar in [0, 1]. Higher is better.

    Raises:
        UsageError: If the arrays do not have one shape [H, W], or `threshold` is not a scalar.

    >>> import jax.numpy as jnp
    >>> from saljax import metrics
    >>> float(metrics.f_measure(0.4 * jnp.eye(4), jnp.eye(4), threshold=0.5))
    0.0
    """
    counts = _count_pixels(*_prepare_inputs(saliency, mask, valid), threshold)
    return formulas.compute_f_measure(*counts[:3])


@_jit_with_signature
def e_measure(
    saliency: Array2D,
    mask: Array2D,
    valid: Array2D | None = None,
    threshold: ArrayLike | None = None,
) -> Scalar:
    """Computes the enhanced-alignment measure (Fan et al., IJCAI 2018) of `saliency >= threshold`.

    Args:
        saliency: The map [H, W], as in `mae`.
        mask: The ground truth [H, W], as in `mae`.
        valid: [H, W], True on the pixels to include. Defaults to all pixels.
        threshold: A scalar in [0, 1]. Defaults to twice the map's mean, capped at 1.

    Returns:
        A float scalar in [0, 1]. Higher is better.

    Raises:
        UsageError: If the arrays do not have one shape [H, W], or `threshold` is not a scalar.

    >>> import jax.numpy as jnp
    >>> from saljax import metrics
    >>> float(metrics.e_measure(0.4 * jnp.eye(4), jnp.eye(4)))
    1.0
    """
    counts = _count_pixels(*_prepare_inputs(saliency, mask, valid), threshold)
    return formulas.compute_e_measure(*counts)


@_jit_with_signature
def s_measure(saliency: Array2D, mask: Array2D, valid: Array2D | None = None) -> Scalar:
    """Computes the structure measure (Fan et al., ICCV 2017), which is differentiable.

    Args:
        saliency: The map [H, W], as in `mae`.
        mask: The ground truth [H, W], as in `mae`.
        valid: [H, W], True on the pixels to include. Defaults to all pixels.

    Returns:
        A float scalar in [0, 1]. Higher is better.

    Raises:
        UsageError: If the arrays do not have one non-empty shape [H, W].

    >>> import jax, jax.numpy as jnp
    >>> from saljax import metrics
    >>> jax.grad(metrics.s_measure)(0.5 * jnp.eye(4), jnp.eye(4)).shape
    (4, 4)
    """
    values, foreground, is_valid = _prepare_inputs(saliency, mask, valid)
    single_block = [jnp.ones((1, size)) for size in values.shape]
    quadrants = [_split_at_centroid(foreground, is_valid, sum_axis) for sum_axis in (1, 0)]
    region_similarities = formulas.compute_region_similarity(
        _compute_block_moments(values, is_valid, *quadrants),
        _compute_block_moments(values, foreground, *quadrants),
    )
    return formulas.compute_s_measure(
        _compute_block_moments(values, foreground, *single_block),
        _compute_block_moments(values, is_valid & ~foreground, *single_block),
        region_similarities.sum(),
    )[0, 0]


@jax.jit
@jax.vmap
def compute_validation_metrics(saliency: Array, target: Array) -> dict[str, Scalar]:
    """Computes the per-image metrics that training reports for a validation batch.

    Args:
        saliency: Floats [B, H, W] in [0, 1]. 1 is salient.
        target: The ground truth, floats [B, H, W] in [0, 1], with soft edges from resizing.

    Returns:
        "mae", "adaptive_f" and "s_measure", each floats [B]. MAE uses the soft `target`; the
        others binarize it.
    """
    return {
        "mae": _compute_mae(saliency, target, jnp.ones(target.shape, bool)),
        "adaptive_f": f_measure(saliency, target),
        "s_measure": s_measure(saliency, target),
    }


def _prepare_inputs(saliency: Any, mask: Any, valid: Any) -> tuple[Array, Array, Array]:
    """Returns the float map, the bool foreground and bool `valid`. All are 0 on padding."""
    valid = jnp.ones(jnp.shape(mask), bool) if valid is None else valid
    saliency, mask, valid = map(jnp.asarray, (saliency, mask, valid))
    shapes = saliency.shape, mask.shape, valid.shape
    if saliency.ndim != 2 or not saliency.size or len(set(shapes)) > 1:
        raise UsageError(
            "saliency, mask and valid must have one shape [H, W], not "
            f"{', '.join(str(list(shape)) for shape in shapes)}. For a batch, use jax.vmap."
        )
    valid = valid.astype(bool)
    saliency = jnp.where(valid, saliency, 0)
    if saliency.dtype == jnp.uint8:
        saliency = saliency / jnp.where(saliency.max() > 1, 255, 1)
    saliency = saliency.astype(jnp.promote_types(saliency.dtype, jnp.float32))
    if mask.dtype == bool:
        return saliency, mask & valid, valid
    mask = jnp.where(valid, mask, 0)
    max_value = mask.max()
    # The maximum distinguishes values in [0, 1], labels up to 128, and 8-bit pixel values.
    threshold = jnp.where(max_value > 1 + RANGE_TOLERANCE, 0, (SALIENT_THRESHOLD + 0.5) / 255)
    threshold = jnp.where(max_value > SALIENT_THRESHOLD, SALIENT_THRESHOLD, threshold)
    return saliency, mask > threshold, valid


def _compute_mae(saliency: Array, target: Array, valid: Array) -> Scalar:
    return safe_divide(jnp.abs(saliency - target).sum(), valid.sum())


def _count_pixels(
    saliency: Array, foreground: Array, valid: Array, threshold: ArrayLike | None
) -> list[Scalar]:
    """Returns the true positives, false positives, foreground area and background area."""
    if threshold is None:
        threshold = formulas.compute_adaptive_threshold(safe_divide(saliency.sum(), valid.sum()))
    elif jnp.ndim(threshold):
        raise UsageError(
            f"threshold must be a scalar from 0 to 1, not shape {list(jnp.shape(threshold))}. "
            "For a curve, use jax.vmap."
        )
    predicted, background = saliency >= _THRESHOLD_FACTOR * threshold, valid & ~foreground
    masks = predicted & foreground, predicted & background, foreground, background
    return [mask.sum().astype(saliency.dtype) for mask in masks]


def _split_at_centroid(foreground: Array, valid: Array, sum_axis: int) -> Float[Array, "2 size"]:
    """Returns indicators of the rows (`sum_axis` 1) or columns (0) up to and after the centroid.

    The centroid is rounded half to even, and a tie must round as it does in float64. It is thus
    computed as a small offset from an even estimate, in integers, whose overflows cancel out.
    """
    areas = foreground.sum(sum_axis)
    indices = jnp.arange(len(areas)) - valid.any(sum_axis).argmax()
    estimate = 2 * jnp.rint(jnp.sum(safe_divide(areas, areas.sum()) * indices) / 2).astype(int)
    offset = jnp.rint(safe_divide(jnp.sum(areas * (indices - estimate)), areas.sum()))
    is_after = indices > estimate + offset
    return jnp.stack([~is_after, is_after]).astype(jnp.float32)


def _compute_block_moments(
    values: Float[Array, "h w"],
    selection: Bool[Array, "h w"],
    rows: Float[Array, "i h"],
    columns: Float[Array, "j w"],
) -> Moments:
    """Returns the moments [i, j] of the selected `values` in each block of a grid.

    `rows` and `columns` are the 0/1 indicators of each block's rows and columns.
    """

    def sum_blocks(array: Any) -> Array:
        return jnp.einsum("ih,hw,jw->ij", rows, selection * array, columns, precision="highest")

    def subtract_means(means: Array) -> Array:
        return values - jnp.einsum("ih,ij,jw->hw", rows, means, columns, precision="highest")

    area = sum_blocks(1.0)
    mean = safe_divide(sum_blocks(values), area)
    # Refine the mean so that a constant block has variance exactly 0, where S is discontinuous.
    mean += safe_divide(sum_blocks(subtract_means(mean)), area)
    variance = safe_divide(sum_blocks(subtract_means(mean) ** 2), jnp.maximum(area - 1, 0))
    return Moments(area, mean, variance)
