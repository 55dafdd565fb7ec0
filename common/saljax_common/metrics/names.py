"""The names of the metrics, curves and evaluation protocols."""

from typing import Any

from saljax_common.errors import UsageError

METRIC_NAMES = (
    "mae",
    "max_f",
    "mean_f",
    "adaptive_f",
    "weighted_f",
    "s_measure",
    "max_e",
    "mean_e",
    "adaptive_e",
)
MATLAB_MAX_F = "max_f_matlab"
"""The maximum F of a dataset's mean precision and mean recall: max F in older toolboxes."""

OPTIONAL_METRIC_NAMES = (
    *("iou", "dice", "boundary_iou", "mba", "hce", "si_mae"),
    *("sad", "mse", "grad", "conn"),
)
"""The metrics that are computed only on request."""
LOWER_IS_BETTER = frozenset({"mae", "hce", "si_mae", "sad", "mse", "grad", "conn"})

CURVE_NAMES = ("precision", "recall", "f", "e")
PROTOCOLS = ("standard", "raw")


def uses_normalization(protocol: str) -> bool:
    """Returns whether `protocol` applies min-max normalization to each map.

    Raises:
        UsageError: If `protocol` is not in `PROTOCOLS`.
    """
    if protocol not in PROTOCOLS:
        raise UsageError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}.")
    return protocol == "standard"


def describe_protocol(protocol: str) -> dict[str, Any]:
    """Returns the settings of `protocol`, as results.json stores them.

    Raises:
        UsageError: If `protocol` is not in `PROTOCOLS`.
    """
    return {
        "name": protocol,
        "stretch": uses_normalization(protocol),
        "mask": "> 128",
        "beta_squared": 0.3,
        "thresholds": 256,
        "adaptive_threshold": "min(2 * mean, 1), compared with >=",
        "averaging": "F and E for each image, then the mean over images",
    }
