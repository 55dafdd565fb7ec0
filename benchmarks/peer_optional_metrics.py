"""Computes the optional metrics with their references, in the environment of PySODMetrics.

python peer_optional_metrics.py PAIRS.npz RESULT.json

Boundary IoU and mBA have no package, so they are the OpenCV calls that their authors use.
"""

import functools
import json
import runpy
import sys
import types
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod
from cpu_timing import measure_each_call


def _load_mmeval_class(module_name: str, class_name: str) -> type:
    """Runs one module of MMEval with a plain base class, as the package fails on Python 3.14."""
    sys.modules["mmeval.core"] = types.SimpleNamespace(BaseMetric=object)
    path = metadata.distribution("mmeval").locate_file(f"mmeval/metrics/{module_name}.py")
    return runpy.run_path(str(path))[class_name]


def _normalize_map(saliency: np.ndarray) -> np.ndarray:
    return cv2.normalize(saliency, None, 0, 1, cv2.NORM_MINMAX, cv2.CV_32F)


def _compute_overlap(handler_class: type, saliency: np.ndarray, mask: np.ndarray) -> float:
    handler = handler_class(with_dynamic=False, with_adaptive=False, with_binary=True)
    metric = sod.FmeasureV2({"overlap": handler})
    metric.step(saliency, mask)
    return metric.get_results()["overlap"]["binary"]


def _compute_sod_metric(metric_class: type, saliency: np.ndarray, mask: np.ndarray) -> float:
    metric = metric_class()
    metric.step(saliency, mask)
    (value,) = metric.get_results().values()
    return value


def _compute_matting_metric(metric_class: type, saliency: np.ndarray, mask: np.ndarray) -> float:
    arguments = [_normalize_map(saliency)], [mask / np.float32(255)], [np.full_like(mask, 128)]
    metric = metric_class()
    metric._results = []
    metric.add(*arguments[: 2 if metric_class.__name__ == "SumAbsoluteDifferences" else 3])
    return metric._results[0]


def _compute_boundary_iou(saliency: np.ndarray, mask: np.ndarray) -> float:
    distance, boundaries = round(0.02 * np.hypot(*mask.shape)), []
    for binary in (np.uint8(_normalize_map(saliency) > 0.500001), np.uint8(mask > 128)):
        padded = cv2.copyMakeBorder(binary, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
        eroded = cv2.erode(padded, np.ones((3, 3), np.uint8), iterations=distance)
        boundaries.append(binary - eroded[1:-1, 1:-1])
    first, second = boundaries
    return (first * second > 0).sum() / (first + second > 0).sum()


def _compute_mba(saliency: np.ndarray, mask: np.ndarray) -> float:
    predicted, expected = np.uint8(_normalize_map(saliency) > 0.500001), np.uint8(mask > 128)
    accuracies = []
    for step in range(5):
        size = 3 + 2 * int((sum(mask.shape) / 300 - 1) / 5 * step)
        disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
        band = cv2.morphologyEx(expected, cv2.MORPH_GRADIENT, disk) > 0
        accuracies.append(np.mean(predicted[band] == expected[band]))
    return np.mean(accuracies)


_FUNCTIONS = {
    "iou": functools.partial(_compute_overlap, sod.IOUHandler),
    "dice": functools.partial(_compute_overlap, sod.DICEHandler),
    "boundary_iou": _compute_boundary_iou,
    "mba": _compute_mba,
    "hce": functools.partial(_compute_sod_metric, sod.HumanCorrectionEffortMeasure),
    "si_mae": functools.partial(_compute_sod_metric, sod.SizeInvarianceMAE),
    "sad": functools.partial(_compute_matting_metric, _load_mmeval_class("sad", "SAD")),
    "mse": functools.partial(
        _compute_matting_metric, _load_mmeval_class("matting_mse", "MattingMSE")
    ),
    "grad": functools.partial(
        _compute_matting_metric, _load_mmeval_class("gradient_error", "GradientError")
    ),
    "conn": functools.partial(
        _compute_matting_metric, _load_mmeval_class("connectivity_error", "ConnectivityError")
    ),
}


def main() -> None:
    """Writes each metric's CPU seconds and per-image values as JSON."""
    cv2.setNumThreads(1)
    pairs, results = list(np.load(sys.argv[1]).values()), {}
    for name, function in _FUNCTIONS.items():
        results[name] = measure_each_call(function, pairs)
    Path(sys.argv[2]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
