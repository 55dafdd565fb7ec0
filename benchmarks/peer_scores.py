"""Scores a directory of maps with PySODMetrics. It runs in that environment, without saljax.

python peer_scores.py MAP_DIRECTORY MASK_DIRECTORY PROCESS_COUNT RESULT.json
"""

import json
import multiprocessing
import sys
import time
import warnings
from pathlib import Path

import cv2
from py_sod_metrics import MAE, Emeasure, Fmeasure, Smeasure, WeightedFmeasure

warnings.simplefilter("ignore")


def _compute_metrics(map_path: Path, mask_path: Path) -> list[float]:
    """Returns one image's metrics, in the order of saljax's `METRIC_NAMES`."""
    saliency, mask = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in (map_path, mask_path))
    results = {}
    for metric_class in (MAE, Fmeasure, WeightedFmeasure, Smeasure, Emeasure):
        metric = metric_class()
        metric.step(saliency, mask)
        results.update(metric.get_results())
    f_measures, e_measures = (
        [results[key]["curve"].max(), results[key]["curve"].mean(), results[key]["adp"]]
        for key in ("fm", "em")
    )
    values = results["mae"], *f_measures, results["wfm"], results["sm"], *e_measures
    return list(map(float, values))


def main() -> None:
    """Writes each image's metrics as JSON, with the seconds that reading and scoring took."""
    map_directory, mask_directory, process_count, result_path = sys.argv[1:]
    mask_paths = sorted(Path(mask_directory).iterdir())
    pairs = [(Path(map_directory, mask_path.name), mask_path) for mask_path in mask_paths]
    start_time = time.perf_counter()
    if int(process_count) == 1:
        rows = [_compute_metrics(*pair) for pair in pairs]
    else:
        with multiprocessing.Pool(int(process_count)) as pool:
            rows = pool.starmap(_compute_metrics, pairs, chunksize=4)
    seconds = time.perf_counter() - start_time
    Path(result_path).write_text(json.dumps({"seconds": seconds, "rows": rows}))


if __name__ == "__main__":
    main()
