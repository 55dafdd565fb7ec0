"""The metrics that an evaluation can show: the built-in ones, and a user's functions."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from saljax_common import hashing
from saljax_common.errors import UsageError, format_suggestion
from saljax_common.metrics.names import LOWER_IS_BETTER, MATLAB_MAX_F, METRIC_NAMES

MetricFunction = Callable[[np.ndarray, np.ndarray], Any]

_TITLES = {
    "mae": "MAE",
    "max_f": "maxF",
    "mean_f": "meanF",
    "adaptive_f": "adpF",
    "weighted_f": "wF",
    "s_measure": "S",
    "max_e": "maxE",
    "mean_e": "meanE",
    "adaptive_e": "adpE",
    MATLAB_MAX_F: "maxF*",
    "iou": "IoU",
    "dice": "Dice",
    "boundary_iou": "BIoU",
    "mba": "mBA",
    "hce": "HCE",
    "si_mae": "SI-MAE",
    "sad": "SAD",
    "mse": "MSE",
    "grad": "Grad",
    "conn": "Conn",
}
# The other keys of a result in results.json, and the other columns of per_image.csv.
_RESERVED_NAMES = frozenset(
    {"dataset", "method", "images", "complete", "failures", "unmasked", "intervals", "missing"}
    | {"mask_encoding", "tta", "sd", "runs", "run", "image", "protocol", "status", "error"}
)


@dataclasses.dataclass(frozen=True)
class Metric:
    """Describes one metric.

    Attributes:
        name: Its key in a result.
        title: Its column header.
        is_lower_better: Its direction, or None if that is unknown, so that it cannot be ranked.
        function: A custom metric's function, or None for a built-in metric.
    """

    name: str
    title: str
    is_lower_better: bool | None
    function: MetricFunction | None = None


_METRICS = {name: Metric(name, title, name in LOWER_IS_BETTER) for name, title in _TITLES.items()}

DEFAULT_METRICS = tuple(_METRICS[name] for name in (*METRIC_NAMES, MATLAB_MAX_F))
"""The metrics that every evaluation computes."""


def register_metric(name: str, function: MetricFunction, *, lower_is_better: bool = False) -> None:
    """Registers a custom metric, which `scores` and `--scores` can then name.

    Args:
        name: The metric's column header, and its key in the results.
        function: Maps one image's map and mask to a number, which is averaged over the images. The
            map is float32 [H, W] in [0, 1], after the protocol's normalization. The mask is bool
            [H, W], or float32 in [0, 1] if it is soft; 1 is salient. It must be thread-safe.
        lower_is_better: The direction in which tables rank the metric.

    Raises:
        UsageError: If `name` is taken by saljax, or `function` is not callable.

    >>> import saljax
    >>> saljax.register_metric("max_error", lambda s, m: abs(s - m).max(), lower_is_better=True)
    >>> saljax.evaluate("my_masks/masks", "my_masks", scores=["max_error"])["max_error"]
    0.0
    """
    _METRICS[name] = _make_custom_metric(name, function, lower_is_better)


def resolve_metrics(scores: Iterable[str | MetricFunction | Metric]) -> tuple[Metric, ...]:
    """Returns the metric of each name or function in `scores`, without duplicates.

    Raises:
        UsageError: If a name is unknown, or two different metrics have the same name.
    """
    metrics: dict[str, Metric] = {}
    for metric in map(_resolve_metric, scores):
        if metrics.setdefault(metric.name, metric) != metric:
            raise UsageError(
                f"Two metrics are called {metric.name!r}: name them with saljax.register_metric."
            )
    return tuple(metrics.values())


def compute_custom_metric(metric: Metric, saliency: np.ndarray, mask: np.ndarray) -> float:
    """Calls a custom metric's function on copies of its arguments, and validates the result.

    Args:
        metric: A metric with a `function`.
        saliency: The map, as float32 [H, W] in [0, 1].
        mask: The ground truth [H, W]: bool, or float32 in [0, 1].

    Raises:
        UsageError: If the function raises an exception, or returns anything but a finite number.
    """
    assert metric.function
    requirement = (
        f"The metric {metric.name} ({_get_function_name(metric.function)}) must map a float32 map "
        f"[H, W] and a {mask.dtype} mask [H, W] to one finite number, but for {list(mask.shape)} it"
    )
    try:
        value = metric.function(saliency.copy(), mask.copy())
        array = np.asarray(value)
    except Exception as error:
        raise UsageError(f"{requirement} raised {type(error).__name__}: {error}") from error
    if array.size != 1:
        raise UsageError(f"{requirement} returned shape {list(array.shape)}.")
    if array.dtype.kind not in "biuf" or not math.isfinite(array.item()):
        raise UsageError(f"{requirement} returned {value}.")
    return float(array.item())


def hash_custom_metric(metric: Metric) -> str:
    """Returns a digest of a custom metric's name, its module's source and its value on test arrays.

    Raises:
        UsageError: As `compute_custom_metric` does.
    """
    saliency = np.random.default_rng(0).random((64, 80), np.float32)
    value, source = compute_custom_metric(metric, saliency, np.tri(64, 80, dtype=bool)), ""
    with contextlib.suppress(OSError, TypeError):  # An interactive session has no source.
        source = inspect.getsource(inspect.getmodule(metric.function))  # type: ignore[arg-type]
    return hashing.hash_values(metric.name, source, value)


def _resolve_metric(score: str | MetricFunction | Metric) -> Metric:
    if isinstance(score, Metric):
        return score
    if callable(score):
        registered = (metric for metric in _METRICS.values() if metric.function is score)
        return next(registered, None) or _make_custom_metric(_get_function_name(score), score, None)
    if not isinstance(score, str) or score not in _METRICS:
        raise UsageError(
            f"Unknown metric {score!r} in scores{format_suggestion(str(score), _METRICS)} "
            f"Choose from {', '.join(_METRICS)}, or call saljax.register_metric first "
            "(in a command, through --import)."
        )
    return _METRICS[score]


def _make_custom_metric(name: str, function: Any, is_lower_better: bool | None) -> Metric:
    if not isinstance(name, str) or not name or name in _RESERVED_NAMES or name in _TITLES:
        raise UsageError(f"A custom metric cannot be called {name!r}: choose another name.")
    if not callable(function):
        raise UsageError(f"function must be callable on a map and a mask, got {function!r}.")
    return Metric(name, name, is_lower_better, function)


def _get_function_name(function: Any) -> str:
    function = getattr(function, "func", function)  # A `functools.partial` has no name.
    return getattr(function, "__name__", type(function).__name__)
