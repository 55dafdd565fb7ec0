"""Metrics of NumPy arrays, computed on the host exactly as `evaluate` computes them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from saljax_common import imaging
from saljax_common.datasets import encodings
from saljax_common.datasets.encodings import MaskKind, RawMask
from saljax_common.errors import UsageError, format_suggestion
from saljax_common.imaging.maps import RANGE_TOLERANCE, to_2d_array
from saljax_common.metrics import pixel_errors
from saljax_common.metrics.accumulator import MetricAccumulator
from saljax_common.metrics.histograms import (
    MAE,
    WEIGHTED_F,
    compute_curves,
    compute_histogram_metrics,
)
from saljax_common.metrics.names import (
    CURVE_NAMES,
    METRIC_NAMES,
    OPTIONAL_METRIC_NAMES,
    uses_normalization,
)
from saljax_common.metrics.optional import OPTIONAL_METRICS
from saljax_common.metrics.pairs import MapPair, binarize_mask, to_kernel_array
from saljax_common.metrics.weighted_f_measure import compute_weighted_f

ImageMetrics = tuple[Float[np.ndarray, " 9"], Int[np.ndarray, "2 256"], MapPair]
"""One image's values of `METRIC_NAMES`, the histograms of its curves, and its map and mask."""

_LABEL_KINDS = frozenset({MaskKind.LABELS, MaskKind.SMOOTH_LABEL})
_WHITE_KINDS = frozenset({MaskKind.WHITE, MaskKind.ANTIALIASED, MaskKind.GRADED})


def score(
    saliency: Any,
    mask: Any,
    protocol: str = "standard",
    *,
    scores: Sequence[str] = (),
    mask_encoding: str = "auto",
) -> dict[str, float]:
    """Computes the nine default metrics of one saliency map, and any others on request.

    Args:
        saliency: [H, W] floats in [0, 1], uint8 or bool. High values are salient. It is rounded
            to 8 bits, as in a file, and resized to the shape of `mask`.
        mask: The ground truth, [H, W]: bool, floats in [0, 1], pixel values up to 255, or integer
            labels with 0 as the background.
        protocol: "standard" applies min-max normalization to `saliency`; "raw" does not.
        scores: The names of additional metrics, such as `["iou", "hce"]`.
        mask_encoding: Which values of `mask` are salient, as for `open_dataset`. With "soft", MAE
            and the matting metrics use them without a threshold.

    Returns:
        A value for each of `METRIC_NAMES` and of `scores`.

    Raises:
        UsageError: If an array has an invalid shape or range, `saliency` is a JAX tracer, or
            `protocol` or a metric is unknown.

    >>> import numpy as np, saljax
    >>> saljax.score(np.eye(4), np.eye(4))["mae"]
    0.0
    """
    metrics, _, pair = _score_map(saliency, _decode_mask(mask, mask_encoding)[0], protocol)
    optional_metrics = {name: OPTIONAL_METRICS[name](pair) for name in _select_optional(scores)}
    return dict(zip(METRIC_NAMES, metrics.tolist(), strict=True)) | optional_metrics


def mae(saliency: Any, mask: Any, protocol: str = "standard") -> float:
    """Computes the mean absolute error of one saliency map.

    Args:
        saliency: The map [H, W], as in `score`.
        mask: The ground truth [H, W], as in `score`.
        protocol: "standard" applies min-max normalization to `saliency`; "raw" does not.

    Returns:
        A value in [0, 1]. Lower is better.

    Raises:
        UsageError: As in `score`.
    """
    return score(saliency, mask, protocol)["mae"]


def s_measure(saliency: Any, mask: Any, protocol: str = "standard") -> float:
    """Computes the structure measure (Fan et al., ICCV 2017) of one saliency map.

    Args:
        saliency: The map [H, W], as in `score`.
        mask: The ground truth [H, W], as in `score`.
        protocol: "standard" applies min-max normalization to `saliency`; "raw" does not.

    Returns:
        A value in [0, 1]. Higher is better.

    Raises:
        UsageError: As in `score`.
    """
    return score(saliency, mask, protocol)["s_measure"]


def weighted_f(saliency: Any, mask: Any, protocol: str = "standard") -> float:
    """Computes the weighted F-measure (Margolin et al., CVPR 2014) of one saliency map.

    Args:
        saliency: The map [H, W], as in `score`.
        mask: The ground truth [H, W], as in `score`.
        protocol: "standard" applies min-max normalization to `saliency`; "raw" does not.

    Returns:
        A value in [0, 1]. Higher is better.

    Raises:
        UsageError: As in `score`.
    """
    return score(saliency, mask, protocol)["weighted_f"]


def curves(
    saliency: Any, mask: Any, protocol: str = "standard"
) -> dict[str, Float[np.ndarray, " 256"]]:
    """Computes the threshold curves of one saliency map.

    Args:
        saliency: The map [H, W], as in `score`.
        mask: The ground truth [H, W], as in `score`.
        protocol: "standard" applies min-max normalization to `saliency`; "raw" does not.

    Returns:
        "precision", "recall", "f" and "e": each float64 [256] in [0, 1], for thresholds 0 to 255.

    Raises:
        UsageError: As in `score`.
    """
    _, histograms, _ = _score_map(saliency, _decode_mask(mask, "auto")[0], protocol)
    return dict(zip(CURVE_NAMES, compute_curves(histograms[None])[0], strict=True))


def mean_scores(
    maps: Iterable[Any],
    masks: Iterable[Any],
    protocol: str = "standard",
    *,
    scores: Sequence[str] = (),
    mask_encoding: str = "auto",
) -> dict[str, float]:
    """Computes the metrics of a dataset or a batch.

    Args:
        maps: The saliency maps, each as in `score`.
        masks: One ground truth for each map, as in `score`.
        protocol: "standard" applies min-max normalization to each map; "raw" does not.
        scores: The names of additional metrics, as in `score`.
        mask_encoding: Which values of the masks are salient, as in `score`.

    Returns:
        A value for each of `METRIC_NAMES`, "max_f_matlab" and `scores`. Max F and max E are the
        maxima of the mean curves, not the means of the per-image maxima.

    Raises:
        UsageError: If `maps` is empty, an array is invalid, `protocol` or a metric is unknown, or
            some masks hold labels and others pixel values.
        ValueError: If `maps` and `masks` differ in length.

    >>> import numpy as np, saljax
    >>> saljax.mean_scores([np.eye(4), 1 - np.eye(4)], [np.eye(4), np.eye(4)])["mae"]
    0.5
    """
    accumulator, optional_sums = MetricAccumulator(), dict.fromkeys(_select_optional(scores), 0.0)
    kinds = set()
    for saliency, mask in zip(maps, masks, strict=True):
        ground_truth, kind = _decode_mask(mask, mask_encoding)
        kinds.add(kind)
        metrics, histograms, pair = _score_map(saliency, ground_truth, protocol)
        accumulator.add_images(metrics[None], histograms[None])
        for name in optional_sums:
            optional_sums[name] += OPTIONAL_METRICS[name](pair)
    if not accumulator.image_count:
        raise UsageError("maps is empty: pass at least one map and its mask.")
    if kinds & _LABEL_KINDS and kinds & _WHITE_KINDS:
        raise UsageError("Some masks have labels, and others white objects: pass mask_encoding.")
    means = {name: total / accumulator.image_count for name, total in optional_sums.items()}
    return accumulator.compute_mean_metrics() | means


def compute_image_metrics(
    saliency: UInt8[np.ndarray, "h w"], mask: np.ndarray, normalize: bool
) -> ImageMetrics:
    """Computes the metrics of one 8-bit map, without input validation and without holding the GIL.

    Args:
        saliency: uint8 [h, w], where 255 is salient. It is resized to the shape of `mask`.
        mask: The ground truth [H, W], where 1 is salient: bool, or float32 in [0, 1] if it is soft.
            MAE uses a soft mask as it is, and the other eight metrics threshold it.
        normalize: Whether to apply min-max normalization to `saliency`.

    Returns:
        The metrics, float64 [9] in the order of `METRIC_NAMES`; the background and foreground
        histograms, uint32 [2, 256]; and the argument of `OPTIONAL_METRICS`.
    """
    saliency = to_kernel_array(imaging.resize_image(saliency, mask.shape))
    labels = to_kernel_array(binarize_mask(mask))
    metrics, histograms, *value_range = compute_histogram_metrics(saliency, labels, normalize)
    metrics[WEIGHTED_F] = compute_weighted_f(saliency, labels, *value_range)
    pair = MapPair(saliency, mask, *value_range)
    if mask.dtype != bool:
        metrics[MAE] = pixel_errors.compute_mae(pair)
    return metrics, histograms, pair


def _select_optional(names: Sequence[str]) -> list[str]:
    """Returns the `names` that are not computed by default, having checked all of them."""
    if isinstance(names, str):
        raise UsageError(f"scores must be a list, got {names!r}.")
    valid_names = (*METRIC_NAMES, *OPTIONAL_METRIC_NAMES)
    for name in names:
        if name not in valid_names:
            suggestion = format_suggestion(str(name), valid_names)
            raise UsageError(f"Unknown metric {name!r} in scores{suggestion}")
    return [name for name in names if name in OPTIONAL_METRIC_NAMES]


def _check_not_traced(array: Any) -> None:
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise UsageError("This metric runs on the host. Under jit or grad, use saljax.metrics.")


def _score_map(saliency: Any, mask: np.ndarray, protocol: str) -> ImageMetrics:
    _check_not_traced(saliency)
    return compute_image_metrics(
        imaging.to_uint8_map(saliency, mask.shape), mask, uses_normalization(protocol)
    )


def _decode_mask(mask: Any, encoding: str) -> tuple[np.ndarray, MaskKind | None]:
    """Returns a user's mask as bool or soft float32, and its kind if `encoding` is "auto"."""
    _check_not_traced(mask)
    if encoding not in encodings.MASK_ENCODINGS:
        choices = ", ".join(encodings.MASK_ENCODINGS)
        raise UsageError(f"mask_encoding must be one of {choices}, got {encoding!r}.")
    if encoding == "soft":
        return imaging.to_float_map(mask, "mask"), None
    mask = to_2d_array(mask, "mask")
    if not (mask.min() >= 0 and mask.max() <= 255):
        raise UsageError(
            "Pass a mask of bool, labels, floats from 0 to 1, or pixel values from 0 to 255, not "
            f"{mask.dtype} from {mask.min():g} to {mask.max():g}."
        )
    if mask.dtype.kind not in "biu":
        mask = binarize_mask(mask) if mask.max() <= 1 + RANGE_TOLERANCE else np.ceil(mask)
    raw_mask, kind = RawMask(np.ascontiguousarray(mask, np.uint8)), None
    if encoding == "auto":
        kind = MaskKind.UNIT if mask.dtype == bool else encodings.classify_mask(raw_mask)
        if kind == MaskKind.LABELS_OR_WHITE:
            raise UsageError(f"The mask {kind.value}: pass mask_encoding, or a bool mask.")
        encoding = "labels" if kind in _LABEL_KINDS else "binary"
    return encodings.MaskDecoder(encoding).decode_mask(raw_mask, "mask"), kind
